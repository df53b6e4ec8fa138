"""Triton kernels for the products with weights: packed matmuls, activations and mixtures of experts."""
