"""Speculative decoding: where drafts come from, and how many of them each step verifies."""
