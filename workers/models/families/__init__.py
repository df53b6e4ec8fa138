"""A module for each native family, which says what its layers are and where their weights lie."""
