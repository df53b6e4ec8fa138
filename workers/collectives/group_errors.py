"""The error for a lost rank. It has its own module so that an actor can catch it without importing torch."""

# A lost rank breaks the others' collectives too. Such an error waits this long for the first cause to come in.
CAUSE_WAIT_S = 1.0


class GroupBrokenError(RuntimeError):
    """A rank has failed or is lost. The others cannot go on without it."""
