"""Shapes and options that between them take every branch of a fast path, to check it against the reference."""
