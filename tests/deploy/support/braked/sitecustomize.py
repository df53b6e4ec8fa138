"""The workers' side of `Brake`. Every process of the server runs this, and only a worker imports what it patches."""

import os
import sys
import time
from importlib.machinery import PathFinder
from math import inf
from pathlib import Path

STEP_S = 2
FILE = Path(os.environ["BRAKE_FILE"])


def position():
    try:
        return int(FILE.read_text())
    except FileNotFoundError:
        return inf


def hold(step):
    until, end = time.monotonic() + STEP_S, max(chunk.end for chunk in step)
    while end > position() and time.monotonic() < until:
        time.sleep(0.01)


def patch(loop_type):
    forward = loop_type.forward

    def braked(loop, step):
        loop._model_thread.submit(hold, step)
        forward(loop, step)

    loop_type.forward = braked


class Finder:
    @staticmethod
    def find_spec(name, path=None, target=None):
        if name != "kvrelay.workers.loop.worker_loop":
            return None
        spec = PathFinder.find_spec(name, path)
        run = spec.loader.exec_module

        def run_and_patch(module):
            run(module)
            patch(module.WorkerLoop)

        spec.loader.exec_module = run_and_patch
        return spec


sys.meta_path.insert(0, Finder)
