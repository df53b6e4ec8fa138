"""A simulated worker for each engine."""
