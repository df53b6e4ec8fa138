"""What the benchmarks share: one HTTP client, the servers that they start, and the floor (the least possible time)."""
