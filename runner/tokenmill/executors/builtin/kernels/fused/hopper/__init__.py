"""Kernels that only Hopper GPUs run, each in place of a slower way that every GPU has."""
