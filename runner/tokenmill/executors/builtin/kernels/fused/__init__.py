"""Triton kernels. Each function is documented at its counterpart in `plain`."""

import os

# The kernels were timed with fused multiply-adds. Triton 3.9 warns that they will no longer be its default.
os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")
