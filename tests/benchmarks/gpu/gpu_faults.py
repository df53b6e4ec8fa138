"""Steps for `test_gpu_steps`. Their processes import this module, so it imports little."""

import os
import threading


def faulty(setup):
    yield "raises", lambda: 1 / 0
    yield "first", os.getpid
    yield "dies", lambda: os._exit(1)
    yield "second", os.getpid


def hanging(setup):
    yield "hangs", threading.Event().wait
    yield "later", os.getpid


def unstartable(setup):
    raise OSError("no server")
    yield
