"""A model as files: where it is and what it says of itself. Nothing here imports torch."""
