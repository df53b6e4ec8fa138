"""The simulated engine: the real worker, with a timing model in place of the network. It never imports torch."""
