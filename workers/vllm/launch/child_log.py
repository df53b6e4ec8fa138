"""Reads what vLLM prints: how far its start has come, what went wrong, and what an operator should see."""

import re
from collections import deque
from typing import NamedTuple

_LINE = re.compile(
    r"(?:\((?P<process>[\w-]+) pid=\d+\) )*(?:\[rank\d+\]: ?)?"
    r"(?:(?P<level>DEBUG|INFO|WARNING|ERROR|CRITICAL) \d\d-\d\d [\d:.]+ \[[^\]]*\] ?)?(?P<text>.*)"
)
_EXCEPTION = re.compile(r"(?:[A-Za-z_][\w.]*\.)?(?P<cause>(?:\w*(?:Error|Exception|Exit)|vLLM: error)(?:: .*)?)$")
# These only say that another process has failed.
_ECHOES = re.compile("initialization failed|See root cause|EngineDeadError|Executor failed|RuntimeError: cancelled")
_STAGES = {
    re.compile(r"Loading .*shards: +(\d+)%"): "reading the weights, {}%",
    re.compile("Starting to load model"): "reading the weights",
    re.compile(r"Dynamo bytecode|Compiling a graph|torch\.compile"): "compiling",
    re.compile(r"Capturing .*graphs.*?(\d+)%"): "capturing CUDA graphs, {}%",
    re.compile("(?i)warm(ing)? ?up|Model loading took"): "warming up",
}
_MAX_CAUSE_CHARS = 900


class Line(NamedTuple):
    level: str  # Empty if it did not come through vLLM's logger.
    text: str


class ChildLog:
    def __init__(self) -> None:
        self.stage = "starting"
        self._last: deque[str] = deque(maxlen=3)
        self._failures: dict[str, str] = {}  # By process, in the order in which they failed: its last exception.
        self._open: str | None = None  # The process whose exception's message may go on.

    def forget_failures(self) -> None:
        """Those so far were not fatal."""
        self._last.clear()
        self._failures.clear()
        self._open = None

    def take(self, printed: str) -> Line:
        parts = _LINE.match(printed.rstrip())
        assert parts is not None
        process, level, text = parts["process"] or "", parts["level"] or "", parts["text"]
        for pattern, stage in _STAGES.items() if len(text) < 300 else ():  # The longer ones list the whole config.
            if found := pattern.search(text):
                self.stage = stage.format(*found.groups())
                break
        is_news = level not in ("DEBUG", "INFO", "WARNING")
        if is_news and (raised := _EXCEPTION.match(text)):
            self._open = None if _ECHOES.search(text) else process
            if self._open is not None:
                self._failures[process] = raised["cause"]
        elif process == self._open:
            if is_news and text and not text.startswith(("Traceback", "During handling", "The above", "[", "/")):
                self._failures[process] = f"{self._failures[process]} {text.strip()}"[:_MAX_CAUSE_CHARS]
            else:
                self._open = None
        if text.strip() and not _ECHOES.search(text) and (level or not text.startswith((" ", "Traceback"))):
            self._last.append(text.strip())
        return Line(level, text)

    def cause(self) -> str:
        """The error of the first process that had one of its own, or else the last lines."""
        cause = next(iter(self._failures.values()), "") or " / ".join(line[:300] for line in list(self._last))
        return cause.removeprefix("vLLM: error: ")[:_MAX_CAUSE_CHARS]
