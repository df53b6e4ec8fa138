"""Anthropic's Messages API: a parser and an encoder."""
