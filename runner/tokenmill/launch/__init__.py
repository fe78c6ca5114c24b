"""Starts a job's ranks, or joins those that a launcher started."""
