"""Keeps the simulated workers in this process from getting ahead of a test, however long its other threads stall."""

import threading
from contextlib import contextmanager
from unittest.mock import patch

from kvrelay.workers.sim.runner import SimRunner


@contextmanager
def held_after(tokens):
    """Until the block ends, no step begins for a request that has that many tokens."""
    released, forward = threading.Event(), SimRunner.forward

    def held(runner, step):
        if any(chunk.num_output >= tokens for chunk in step):
            released.wait()
        forward(runner, step)

    with patch.object(SimRunner, "forward", held):
        try:
            yield
        finally:
            released.set()


def held_stream(http, path, body, tokens=0):
    """The text of a stream whose worker waits, after that many tokens, until the client has had some of it."""
    with held_after(tokens):
        response = http.send(http.build_request("POST", path, json=body | {"stream": True}), stream=True)
        pieces = response.raise_for_status().iter_text()
        first = next(pieces)
    return first + "".join(pieces)
