"""Starts vLLM on each of a worker's nodes, watches it, and ends it."""
