"""The real routers, engines, pools and hand-off, in virtual time and under seeded faults. Start at `run.py`."""
