"""Runs the CUDA path at real model sizes with no GPU. `__main__` says what it checks."""
