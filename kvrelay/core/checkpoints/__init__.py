"""A model's files: finding them, and the facts in them that need no torch."""
