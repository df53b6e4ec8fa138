"""Turns settings models into flags, and reads a command line."""
