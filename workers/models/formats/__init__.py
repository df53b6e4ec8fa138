"""Weight formats: what a checkpoint declares, and the reading of each format into `Packed`."""
