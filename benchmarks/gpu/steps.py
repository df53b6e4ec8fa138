"""Runs a GPU command's steps, so that one run shows every fault.

A step is a generator of named parts, and has a process of its own. After a part that raises, the next one runs. After
one that hangs, kills the process or leaves CUDA unusable, the next one runs in a new process.
"""

import argparse
import multiprocessing
import os
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from itertools import islice
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import psutil

from kvrelay.benchmarks.gpu.setup import Setup
from kvrelay.benchmarks.harness.random_model import LLAMA_8B, TINY_LLAMA, write_checkpoint

Parts = Generator[tuple[str, Callable[[], object]], None, None]  # Each returns what is to be printed.
Step = Callable[[Setup], Parts]

_SILENCE_S = 240.0  # The longest that a part may take, or a step's work between two parts.
_EXIT_S = 20.0


@dataclass(frozen=True, slots=True)
class _Outcome:
    value: object = None
    error: str | None = None
    spoiled: bool = False  # CUDA's errors are sticky: the process can run nothing more.


class Steps:
    def __init__(self, setup: Setup, limit_s: float, silence_s: float = _SILENCE_S) -> None:
        self.setup = setup
        self.results: dict[tuple[str, str], Any] = {}  # By step and part.
        self.failures: list[str] = []
        self._deadline = time.monotonic() + limit_s
        self.silence_s = silence_s

    def run(self, name: str, step: Step, first: int = 0, stride: int = 1) -> None:
        """Prints a line for each of the parts `first`, `first + stride` and so on. Several threads may call it."""
        rest: int | None = first
        while rest is not None:
            if time.monotonic() >= self._deadline:
                return self._report(name, "", time.monotonic(), _Outcome(error="no time was left for it"))
            with _process(step, self.setup, rest, stride) as pipe:
                count = self._follow(name, pipe)
            rest = None if count is None else rest + count * stride
        return None

    def _follow(self, name: str, pipe: Connection) -> int | None:
        """Returns how many parts the process ran if a new process must run the rest, and otherwise None."""
        count, part, began = 0, "", time.monotonic()
        while True:
            match message := self._receive(pipe):
                case None:
                    return None
                case str():
                    count, part, began = count + 1, message, time.monotonic()
                case _Outcome():
                    self._report(name, part, began, message)
                    if message.spoiled:
                        return count if part else None  # A step that fails outside its parts would fail again.
                    part, began = "", time.monotonic()

    def _receive(self, pipe: Connection) -> str | _Outcome | None:
        seconds = max(0, min(self.silence_s, self._deadline - time.monotonic()))
        if not pipe.poll(seconds):
            return _Outcome(error=f"it did not end within {seconds:.0f} s", spoiled=True)
        try:
            message: str | _Outcome | None = pipe.recv()
        except EOFError:
            return _Outcome(error="its process died", spoiled=True)
        return message

    def _report(self, name: str, part: str, began: float, outcome: _Outcome) -> None:
        title = f"{name}: {part}" if part else name
        if outcome.error:
            self.failures.append(title)
        else:
            self.results[name, part] = outcome.value
        detail = outcome.error or outcome.value
        line = f"{'FAILED' if outcome.error else 'ok':6} {title} ({time.monotonic() - began:.0f} s)"
        print(f"{line}: {detail}\n" if detail else f"{line}\n", end="", flush=True)


@contextmanager
def _process(step: Step, setup: Setup, first: int, stride: int) -> Iterator[Connection]:
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe(duplex=False)
    process = context.Process(target=_work, args=(step, setup, first, stride, theirs))
    process.start()
    theirs.close()
    try:
        yield ours
    finally:
        with suppress(psutil.Error):
            root = psutil.Process(process.pid)
            left = [*root.children(recursive=True), root]
            for member in left:
                with suppress(psutil.Error):
                    member.kill()
        process.join(_EXIT_S)  # Only then is its GPU memory free.
        ours.close()


def _work(step: Step, setup: Setup, first: int, stride: int, pipe: Connection) -> None:
    """Sends each part's name and then its outcome, and None once the step has stopped what it started."""
    try:
        with closing(step(setup)) as parts:
            for name, part in islice(parts, first, None, stride):
                pipe.send(name)
                try:
                    pipe.send(_Outcome(part()))
                except Exception as error:
                    pipe.send(_failure(error, spoiled=_cuda_is_spoiled()))
    except Exception as error:
        pipe.send(_failure(error, spoiled=True))
    else:
        pipe.send(None)


def _failure(error: Exception, *, spoiled: bool) -> _Outcome:
    traceback.print_exception(error, limit=-6)  # The innermost frames, as the output of many faults must fit a screen.
    sys.stderr.flush()
    return _Outcome(error=f"{error!r:.300}", spoiled=spoiled)


def _cuda_is_spoiled() -> bool:
    if (torch := sys.modules.get("torch")) is None or not torch.cuda.is_initialized():
        return False
    try:
        torch.cuda.synchronize()
    except RuntimeError:
        return True
    return False


def parser_for(description: str | None, names: list[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    parser.add_argument("--rehearse", action="store_true")
    parser.add_argument("--limit-s", type=float, default=540, help="It gives up after so long.")
    parser.add_argument("serve_flags", nargs="*", metavar="-- FLAG", help="More flags for each `kvrelay serve`.")
    return parser


@contextmanager
def command(args: argparse.Namespace, *, needs_torch: bool = True) -> Iterator[Steps]:
    """Exits with 1 if anything failed. `needs_torch` says that this interpreter's torch must find the GPU."""
    os.environ |= {"TRITON_INTERPRET": str(int(args.rehearse)), "HF_HUB_OFFLINE": "1"}
    if args.rehearse:
        print("A rehearsal on the CPU. No GPU is checked, and no figure says anything about one.", flush=True)
    elif needs_torch:
        import torch

        if not torch.cuda.device_count():
            sys.exit("error: torch finds no GPU. Use --rehearse to try the script on the CPU.")
    device, dtype, config = ("cpu", "float16", TINY_LLAMA) if args.rehearse else ("cuda", "bfloat16", LLAMA_8B)
    with tempfile.TemporaryDirectory() as name:
        setup = Setup(device, dtype, config, write_checkpoint(Path(name), config), tuple(args.serve_flags))
        yield (steps := Steps(setup, args.limit_s))
    if steps.failures:
        sys.exit(f"{len(steps.failures)} failed: {'; '.join(steps.failures)}")
