"""A GPU that computes nothing, and records what it was asked to do."""
