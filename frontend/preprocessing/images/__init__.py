"""A conversation's images: which are shown, their files, and their tokens."""
