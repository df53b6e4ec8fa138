"""The logic between our wire protocol and one of vLLM's schedulers. It has no I/O."""
