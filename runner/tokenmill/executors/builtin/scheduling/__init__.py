"""What runs in each step, decided in Python and NumPy with no tensors."""
