"""The check of a finished reply, for what its grammar could not hold."""

import json
import pickle
import threading
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass

from kvrelay.core.errors import InvalidOutputError
from kvrelay.core.grammars import GrammarError
from kvrelay.frontend.chat_request import CUSTOM_ARGUMENT
from kvrelay.frontend.constraints import Expectation, Json, Sample
from kvrelay.frontend.grammar.helper_pool import HelperPool
from kvrelay.frontend.output.events import Call

_REMEMBERED_FAILURES = 64


class _Judges:
    """Helper processes apart from those that compile, so that a reply never waits for a new grammar.

    A schema or grammar whose last check killed its process is checked one reply at a time, so it holds up no other.
    """

    def __init__(self) -> None:
        self._processes = HelperPool[str](list, "check")  # They need no vocabulary.
        self._failures: dict[int, GrammarError] = {}  # By the hash of the expectation's pickle.
        self._lock = threading.Lock()
        self._retrying = threading.Lock()

    def fault_in(self, sample: Sample) -> str | GrammarError:
        key = hash(pickle.dumps(sample.expectation))
        with ExitStack() as stack:
            if failure := self._failures.get(key):
                if not self._retrying.acquire(blocking=False):
                    return failure
                stack.callback(self._retrying.release)
            fault = self._processes.run(pickle.dumps(sample))
        with self._lock:
            self._failures.pop(key, None)
            if isinstance(fault, GrammarError):
                self._failures[key] = fault
            if len(self._failures) > _REMEMBERED_FAILURES:
                del self._failures[next(iter(self._failures))]
        return fault


_JUDGES = _Judges()


@dataclass(frozen=True, slots=True)
class OutputCheck:
    """A `ReplyCheck`."""

    content: Json | None  # For a reply that makes no call.
    arguments: Mapping[str, Expectation]  # By tool. A regex or grammar is that of a custom tool's input.
    param: str = "response_format"  # The field that `content` came from.
    answer_in: Callable[[str], str] = str  # Takes out any reasoning that the content holds.

    @property
    def expectations(self) -> tuple[Expectation, ...]:
        return *([self.content] if self.content else []), *self.arguments.values()

    def __call__(self, content: str, calls: list[Call]) -> None:
        if self.content and not calls:
            _require(self.content, self.answer_in(content), "The model's reply", self.param)
        for call in calls:
            if expected := self.arguments.get(call.name or ""):
                subject = f"The model's call to {call.name!r}"
                text = call.arguments if isinstance(expected, Json) else _input_of(call.arguments)
                if text is None:
                    raise InvalidOutputError(f"{subject} has no text as its {CUSTOM_ARGUMENT!r}.", param="tools")
                _require(expected, text, subject, "tools")


def _require(expected: Expectation, text: str, subject: str, param: str) -> None:
    fault = _JUDGES.fault_in(Sample(expected, text))
    if isinstance(fault, GrammarError):
        fault = f"could not be checked against {param}: {fault}"
    if fault:
        raise InvalidOutputError(f"{subject} {fault}.", param=param)


def _input_of(arguments: str) -> str | None:
    try:
        text = json.loads(arguments)[CUSTOM_ARGUMENT]
    except (ValueError, LookupError, TypeError, RecursionError):
        return None
    return text if isinstance(text, str) else None
