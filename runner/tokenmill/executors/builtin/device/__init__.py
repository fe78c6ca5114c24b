"""Runs steps on a GPU or the CPU."""
