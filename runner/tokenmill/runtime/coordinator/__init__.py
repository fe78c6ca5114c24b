"""Rank 0's second job: it reads and plans rows, dispatches them, and watches the ranks."""
