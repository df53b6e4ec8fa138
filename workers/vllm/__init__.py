"""vLLM as the engine: each worker runs it in a child process, behind an adapter that speaks our wire protocol."""
