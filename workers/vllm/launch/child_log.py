"""Reads what vLLM prints: how far its start has come, what went wrong, and what an operator should see."""

import re
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from math import inf
from typing import NamedTuple

_LINE = re.compile(
    r"(?:\((?P<process>[\w-]+) pid=\d+\) )*(?:\[rank\d+\]: ?)?"
    r"(?:(?P<level>DEBUG|INFO|WARNING|ERROR|CRITICAL) \d\d-\d\d [\d:.]+ \[(?P<source>[^\]]*)\] ?)?(?P<text>.*)"
)
_EXCEPTION = re.compile(r"(?:[A-Za-z_][\w.]*\.)?(?P<cause>(?:\w*(?:Error|Exception|Exit)|vLLM: error)(?:: .*)?)$")
_NATIVE_CRASH = re.compile(r" *(?:what\(\): +|Fatal Python error: )(?P<cause>.+)")
_FRAME = re.compile(r' +File ".*", line \d+, in (?P<function>.+)')
_AFTER_MESSAGE = ("Traceback", "During handling", "The above", "Process ", "[", "/")
# What pydantic puts around a message, and vLLM's list of some hundred architectures.
_CLUTTER = re.compile(
    r"^ValidationError: \d+ validation errors? for \w+ |Value error, | \[type=.*?input_type=\w+\]"
    r"| For further information visit \S+| Supported architectures: .*"
)
# These only say that another process has failed.
_ECHOES = re.compile(
    "(WorkerProc|Engine core) initialization failed|See root cause|EngineDeadError|Executor failed"
    "|RuntimeError: cancelled|gloo.*Connection (closed|reset) by peer"
)
_SILENT_DEATH = "one of its processes died without an error, which usually means that memory ran out"
_STAGES = {
    re.compile(r"Loading .*shards: +(\d+)%"): "reading the weights, {}%",
    re.compile("Starting to load model"): "reading the weights",
    re.compile(r"Dynamo bytecode|Compiling a graph|torch\.compile"): "compiling",
    re.compile(r"Capturing .*graphs.*?(\d+)%"): "capturing CUDA graphs, {}%",
    re.compile("(?i)warm(ing)? ?up|Model loading took|Loading weights took"): "warming up",
}
_MAX_CAUSE_CHARS = 900
_FATAL_WITHIN_S = 60  # A vLLM that serves also prints errors that it gets over, such as that of a failed load.
_NEWS_WITHIN_S = 5  # We hear late that it serves, and by then it may have printed the error that it dies of.


class Line(NamedTuple):
    level: str  # Empty if it did not come through vLLM's logger.
    text: str


@dataclass(slots=True)
class _Failure:
    cause: str
    at: float
    source: str | None  # The line of vLLM that logs it, as long as its message may go on.


class ChildLog:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self.stage = "starting"
        self._clock = clock
        self._served_from, self._memory_s = -inf, inf
        self._last: deque[str] = deque(maxlen=3)
        self._failures: dict[str, _Failure] = {}  # By process, in the order in which they failed: its last exception.
        self._function = ""  # Of the last frame of a traceback.
        self._has_echo = False

    def mark_serving(self) -> None:
        """The failures that its start has outlived were not fatal. Nor are later ones that it outlives."""
        self._served_from, self._memory_s = self._clock() - _NEWS_WITHIN_S, _FATAL_WITHIN_S

    def take(self, printed: str) -> Line:
        parts = _LINE.match(printed.rstrip())
        assert parts is not None
        process, level, text = parts["process"] or "", parts["level"] or "", parts["text"]
        # The longer lines list the whole config, and warnings name the stages that are turned off.
        for pattern, stage in _STAGES.items() if len(text) < 300 and level in ("", "INFO") else ():
            if found := pattern.search(text):
                self.stage = stage.format(*found.groups())
                break
        if level not in ("DEBUG", "INFO", "WARNING"):
            self._take_error(process, parts["source"] or "", text)
        if text.strip() and not text.startswith((" ", "Traceback")):
            self._last.append(text.strip())
        return Line(level, text)

    def cause(self) -> str:
        """The error of the first process that had one of its own, or else the last lines."""
        if failure := next(iter(self._recent_failures().values()), None):
            return _CLUTTER.sub("", failure.cause).removeprefix("vLLM: error: ")[:_MAX_CAUSE_CHARS]
        return _SILENT_DEATH if self._has_echo else " / ".join(line[:300] for line in list(self._last))

    def _take_error(self, process: str, source: str, text: str) -> None:
        failure = self._failures.get(process)
        if failure and (source != failure.source or not text or text.startswith(_AFTER_MESSAGE)):
            failure.source = None
        if frame := _FRAME.match(text):
            self._function = frame["function"]
        elif (raised := _EXCEPTION.match(text)) and _ECHOES.search(text):
            self._has_echo = True
        elif raised:
            place = "" if ":" in text or not self._function else f" in {self._function}"  # It has no message.
            self._add(process, raised["cause"] + place, source)
        elif crash := _NATIVE_CRASH.match(text):
            self._add(process, crash["cause"], None)
        elif failure and failure.source is not None:
            failure.cause = f"{failure.cause} {text.strip()}"[: 4 * _MAX_CAUSE_CHARS]

    def _add(self, process: str, cause: str, source: str | None) -> None:
        self._failures = self._recent_failures() | {process: _Failure(cause, self._clock(), source)}

    def _recent_failures(self) -> dict[str, _Failure]:
        earliest = max(self._served_from, self._clock() - self._memory_s)
        return {process: it for process, it in self._failures.copy().items() if it.at > earliest}
