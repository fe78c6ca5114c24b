"""The output folder: who may write to it, how rows are committed, and how they are read back."""
