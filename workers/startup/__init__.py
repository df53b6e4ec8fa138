"""Brings a worker and its further ranks up."""
