"""Takes a published checkpoint through the real loader, with no files of weights."""
