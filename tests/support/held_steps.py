"""Keeps the simulated workers in this process from getting ahead of a test, however long its other threads stall."""

import threading
from contextlib import contextmanager
from unittest.mock import patch

from kvrelay.workers.sim.runner import SimRunner


@contextmanager
def held_after(tokens, workers=None):
    """Until the block ends, a request that begins in it gets only that many tokens, from those workers or from any.

    An earlier request may still run, as one does whose cancel is on its way. To hold that would keep the others out.
    """
    released, forward, begun = threading.Event(), SimRunner.forward, set()

    def held(runner, step):
        if workers is None or any(worker._runner is runner for worker in workers):
            begun.update(chunk.request.id for chunk in step if not chunk.num_output)
            if any(chunk.request.id in begun and chunk.num_output >= tokens for chunk in step):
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
