"""Tries clients' grammars, and checks replies against them, in processes of their own. Run as a module, this is one.

llguidance's limits do not cover everything: a long chain of references overflows its stack, which
kills the process, and some small inputs keep it busy for minutes or take gigabytes. What passes here
is safe for a worker, whose threads have more stack. A schema's validator has the same faults.
Only this module's two ends read the pickles in the pipes.
"""

import os
import pickle
import resource
import select
import signal
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass

import psutil

from kvrelay.core.grammars import GrammarError, start_matcher, text_tokenizer
from kvrelay.core.process.cancellation import WorkCancelled, stop_if_cancelled
from kvrelay.frontend.constraints import Checked, Constraint, Expectation, Sample

MAX_COMPILE_CPU_S = 5.0
MAX_CHECK_CPU_S = 1.0
MAX_COMPILE_BYTES = 2**28  # Beyond what a process needs for the vocabulary. Only Linux enforces it.

MAX_PROCESSES = 4  # Each is started when the others are busy, so that a slow grammar does not hold up the next.
_STACK_BYTES = 2**20
_POLL_MS = 50
_DEATHS = {
    -signal.SIGPROF: "it takes too long to {}",
    -signal.SIGSEGV: "it is nested too deeply",
    -signal.SIGBUS: "it is nested too deeply",
    -signal.SIGABRT: "it takes too much memory to {}",
}
_may_wait = ContextVar("may_wait", default=True)


@dataclass(frozen=True, slots=True)
class GrammarCheck:
    checker: object  # Each model has its own, since a grammar depends on the tokenizer.
    pickled_constraint: bytes
    run: Callable[[], str | GrammarError]


class GrammarPendingError(Exception):
    """A grammar has not been tried yet. Run `trial` on a thread that may wait, and then start again."""

    def __init__(self, trial: GrammarCheck) -> None:
        self.trial = trial


@contextmanager
def without_waiting() -> Iterator[None]:
    """Inside, a grammar that has not been tried raises `GrammarPendingError`."""
    token = _may_wait.set(False)
    try:
        yield
    finally:
        _may_wait.reset(token)


def wait_for_check(trial: GrammarCheck) -> str | GrammarError:
    if not _may_wait.get():
        raise GrammarPendingError(trial)
    return trial.run()


class HelperPool:
    """Safe to share between threads. The processes end when their input closes, so also when their parent dies."""

    def __init__(self, read_spellings: Callable[[], list[bytes]], work: str = "compile") -> None:
        self._read_spellings = read_spellings
        self._work = work  # For the message of a process that died of it.
        self._idle: list[subprocess.Popen[bytes]] = []
        self._slots = threading.Semaphore(MAX_PROCESSES)
        weakref.finalize(self, _end_all, self._idle)

    def run(self, pickled_constraint: bytes) -> str | GrammarError:
        """A constraint's grammar or a `Sample`'s answer, or why there is none. Cancelling it kills its process."""
        with self._slots:
            stop_if_cancelled()
            try:
                return self._ask(pickled_constraint)
            except ChildProcessError:  # Something else killed it, perhaps while it was idle.
                return self._ask(pickled_constraint, fresh=True)

    def _ask(self, pickled_constraint: bytes, *, fresh: bool = False) -> str | GrammarError:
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
            answer: str | GrammarError = pickle.load(process.stdout)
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
        [sys.executable, "-P", "-m", __name__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "RUST_BACKTRACE": "0"},
        start_new_session=True,  # Ctrl-C drains the server, and must not reach it.
    )


def _end_all(processes: list["subprocess.Popen[bytes]"]) -> None:
    for process in processes:
        with suppress(OSError), process:  # Closes the pipes, and waits.
            pass


def _limit_memory() -> None:
    if sys.platform == "linux":
        soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
        wanted = psutil.Process().memory_info().data + MAX_COMPILE_BYTES
        resource.setrlimit(
            resource.RLIMIT_DATA, (wanted if soft == resource.RLIM_INFINITY else min(soft, wanted), hard)
        )


def _serve(
    compile_constraint: Callable[[Constraint], str], judge: Callable[[Expectation], Callable[[str], str]]
) -> None:
    with suppress(EOFError, BrokenPipeError):
        spellings, compile_s, check_s = pickle.load(sys.stdin.buffer)
        tokenizer = text_tokenizer(spellings)
        _limit_memory()
        while True:
            job = pickle.load(sys.stdin.buffer)
            signal.setitimer(signal.ITIMER_PROF, compile_s)  # Its signal kills.
            answer: str | GrammarError
            try:
                if isinstance(job, Sample):
                    find_fault = judge(job.expectation)
                    signal.setitimer(signal.ITIMER_PROF, check_s)
                    answer = find_fault(job.text)
                else:
                    start_matcher(tokenizer, answer := compile_constraint(job))
                    for expectation in job.expectations if isinstance(job, Checked) else ():
                        judge(expectation)
            except GrammarError as error:
                answer = error
            except MemoryError:
                os.abort()  # As llguidance does.
            signal.setitimer(signal.ITIMER_PROF, 0)
            pickle.dump(answer, sys.stdout.buffer)
            sys.stdout.buffer.flush()


if __name__ == "__main__":
    from kvrelay.frontend.grammar.compiler import to_grammar
    from kvrelay.frontend.grammar.validation import judge

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    threading.stack_size(_STACK_BYTES)
    (thread := threading.Thread(target=_serve, args=[to_grammar, judge])).start()
    thread.join()
