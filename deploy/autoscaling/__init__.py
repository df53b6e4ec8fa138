"""The planner, which chooses the pools' sizes. It has no I/O, so trace replay runs it too."""
