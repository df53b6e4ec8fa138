"""OpenAI's chat and text completions: a parser and an encoder each."""
