"""Keeps a simulated worker's streams from ending before a test has acted on them."""

import threading
from contextlib import contextmanager
from unittest import mock

from kvrelay.workers.sim.runner import SimRunner


@contextmanager
def steps_held(workers, after_tokens):
    """A worker's model stands still once one of its streams has that many tokens. Its loop goes on answering."""
    released, sample, runners = threading.Event(), SimRunner.sample, [worker._runner for worker in workers]

    def held(runner, step, histories):
        if runner in runners and any(chunk.num_output >= after_tokens for chunk in step):
            released.wait()
        return sample(runner, step, histories)

    with mock.patch.object(SimRunner, "sample", held):
        try:
            yield
        finally:
            released.set()
