"""OpenAI's Responses API: a parser and an encoder."""
