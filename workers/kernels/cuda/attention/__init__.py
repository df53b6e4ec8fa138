"""Attention over the paged pool: its kernels, how their work is divided, and other libraries' kernels."""
