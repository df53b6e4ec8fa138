"""The HTTP APIs, and everything that turns text into tokens and back. Never imports torch."""
