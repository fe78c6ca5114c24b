"""Triton kernels. Each function is documented at its counterpart in `plain`."""
