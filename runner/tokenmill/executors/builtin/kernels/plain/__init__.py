"""Each Triton kernel's counterpart in torch."""
