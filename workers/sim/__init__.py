"""The simulated engine: the real worker, with a timing model in place of the LLM. It never imports torch."""
