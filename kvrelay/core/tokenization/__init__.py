"""The parts of `core.tokenizer`: its files, its vocabulary, control tokens and the cache of turns."""
