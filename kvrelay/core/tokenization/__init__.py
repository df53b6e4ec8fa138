"""The parts of `core.tokenizer`: its files, its vocabulary, control tokens, slicing and the cache of turns."""
