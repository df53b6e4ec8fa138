"""Progress, results, signals and safe text in a terminal."""
