"""Chooses workers for a request, and follows it across them."""
