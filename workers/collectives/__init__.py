"""Sums and gathers across the ranks of a tensor-parallel worker."""
