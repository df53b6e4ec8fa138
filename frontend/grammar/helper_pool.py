"""Compiles clients' grammars, and checks replies against them, in helper processes.

llguidance's limits do not cover everything: a long chain of references overflows its stack, which
kills the process, and some small inputs keep it busy for minutes or take gigabytes. What passes here
is safe for a worker, whose threads have more stack. A schema's validator has the same faults.
Only this module and `helper_process` read the pickles in the pipes.
"""

import os
import pickle
import select
import signal
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Generic, TypeVar

from kvrelay.core.grammars import GrammarError
from kvrelay.core.process.cancellation import WorkCancelled, stop_if_cancelled

Answer = TypeVar("Answer")

MAX_COMPILE_CPU_S = 5.0
MAX_CHECK_CPU_S = 1.0
MAX_PROCESSES = 4  # Each is started when the others are busy, so that a slow grammar does not hold up the next.
_POLL_MS = 50
_DEATHS = {
    -signal.SIGPROF: "it takes too long to {}",
    -signal.SIGSEGV: "it is nested too deeply",
    -signal.SIGBUS: "it is nested too deeply",
    -signal.SIGABRT: "it takes too much memory to {}",
}


class HelperPool(Generic[Answer]):
    """Safe to share between threads. The processes end when their input closes, so also when their parent dies."""

    def __init__(self, read_spellings: Callable[[], list[bytes]], work: str = "compile") -> None:
        self._read_spellings = read_spellings
        self._work = work  # For the message of a process that died of it.
        self._idle: list[subprocess.Popen[bytes]] = []
        self._slots = threading.Semaphore(MAX_PROCESSES)
        weakref.finalize(self, _end_all, self._idle)

    def run(self, pickled_constraint: bytes) -> Answer | GrammarError:
        """A constraint's `Compiled` or a `Sample`'s fault, or why there is none. Cancelling it kills its process."""
        with self._slots:
            stop_if_cancelled()
            try:
                return self._ask(pickled_constraint)
            except ChildProcessError:  # Something else killed it, perhaps while it was idle.
                return self._ask(pickled_constraint, fresh=True)

    def _ask(self, pickled_constraint: bytes, *, fresh: bool = False) -> Answer | GrammarError:
        process, greeting = None, b""
        with suppress(IndexError):
            process = None if fresh else self._idle.pop()
        if process is None:
            process, greeting = _start(), pickle.dumps((self._read_spellings(), MAX_COMPILE_CPU_S, MAX_CHECK_CPU_S))
        assert process.stdin and process.stdout
        try:
            process.stdin.write(greeting + pickled_constraint)
            process.stdin.flush()
            (answered := select.poll()).register(process.stdout, select.POLLIN)
            while not answered.poll(_POLL_MS):
                stop_if_cancelled()
            answer: Answer | GrammarError = pickle.load(process.stdout)
        except WorkCancelled:
            process.kill()
            _end_all([process])
            raise
        except (OSError, EOFError, pickle.UnpicklingError):
            _end_all([process])
            if cause := _DEATHS.get(process.returncode):
                return GrammarError(cause.format(self._work))
            raise ChildProcessError(f"The grammar compiler ended with status {process.returncode}.") from None
        self._idle.append(process)
        return answer


def _start() -> "subprocess.Popen[bytes]":
    return subprocess.Popen(
        [sys.executable, "-P", "-m", f"{__package__}.helper_process"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "RUST_BACKTRACE": "0"},
        start_new_session=True,  # Ctrl-C drains the server, and must not reach it.
    )


def _end_all(processes: list["subprocess.Popen[bytes]"]) -> None:
    for process in processes:
        with suppress(OSError), process:  # Closes the pipes, and waits.
            pass
