"""The memory, the files and the threads behind the host and disk tiers, whose books are in `engine/tiers/`."""
