"""vLLM's flags and arguments. Nothing here imports vLLM."""
