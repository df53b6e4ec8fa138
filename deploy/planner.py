"""Chooses the pools' sizes from what the workers measure."""
