"""Faults against a real cluster: `make chaos`, and the time that a stream takes to resume."""
