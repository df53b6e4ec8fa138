"""A prefill or decode worker. Start at `engine/`, its logic. `loop/` gives that I/O, and `execution/` runs steps."""
