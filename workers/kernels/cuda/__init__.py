"""The GPU's fast path: Triton kernels and their launches."""
