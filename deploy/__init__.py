"""Runs the cluster on Ray. No other package imports Ray."""
