"""Trace replay: the real router, scheduler and block pool in virtual time."""
