"""Rank 0's coordinator: it reads and plans rows, dispatches them, and watches the ranks."""
