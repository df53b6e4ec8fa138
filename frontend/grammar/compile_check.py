"""Refuses a grammar that a worker could not follow. Each new one is compiled in a helper process first."""

import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache, partial

from kvrelay.core.errors import InvalidRequestError
from kvrelay.core.grammars import GrammarError, Recent, spellings_of
from kvrelay.core.protocol.token_masks import allows_other_than, intersection
from kvrelay.core.protocol.wire import SamplingParams
from kvrelay.core.tokenizer import Tokenizer
from kvrelay.frontend.constraints import Compiled, Constraint
from kvrelay.frontend.grammar.helper_pool import HelperPool
from kvrelay.frontend.grammar.lark_syntax import MAX_GRAMMAR_BYTES, too_large

_CACHED_GRAMMARS = 64
_may_wait = ContextVar("may_wait", default=True)


@dataclass(frozen=True, slots=True)
class GrammarCheck:
    checker: object  # Each model has its own, since a grammar depends on the tokenizer.
    pickled_constraint: bytes
    run: Callable[[], Compiled | GrammarError]


class GrammarPendingError(Exception):
    """A grammar has not been checked yet. Run `check` on a thread that may wait, and then start again."""

    def __init__(self, check: GrammarCheck) -> None:
        self.check = check


@contextmanager
def without_waiting() -> Iterator[None]:
    """Inside, a grammar that has not been checked raises `GrammarPendingError`."""
    token = _may_wait.set(False)
    try:
        yield
    finally:
        _may_wait.reset(token)


def cannot_enforce(param: str, cause: GrammarError) -> InvalidRequestError:
    return InvalidRequestError(f"Cannot enforce {param}: {str(cause).rstrip('.')}.", param=param)


def check_first_token(compiled: Compiled, params: SamplingParams, param: str) -> None:
    """Refuses a reply that could not begin. A later dead end depends on the model's choices, so a worker finds it."""
    if (first := compiled.first_tokens) is None:
        return
    if not allows_other_than(first, params.stop_token_ids):
        raise cannot_enforce(param, GrammarError("no token can begin it, other than the request's stop tokens"))
    own = params.first_token_mask or params.token_mask
    if own and not allows_other_than(intersection(first, own), params.stop_token_ids):
        cause = "the tokens that can begin it are suppressed, or are not in allowed_token_ids"
        raise cannot_enforce(param, GrammarError(cause))


class GrammarChecker:
    """Safe to share between threads. Nothing is read or started before the first grammar."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._verdicts = Recent(_CACHED_GRAMMARS, HelperPool[Compiled](cache(partial(spellings_of, tokenizer))).run)

    def compile(self, constraint: Constraint, param: str) -> Compiled:
        """Blocks, so call it off the event loop. `param` is the request's field that the constraint came from."""
        if isinstance(verdict := self._judge(constraint), GrammarError):
            raise cannot_enforce(param, verdict)
        return verdict

    def _judge(self, constraint: Constraint) -> Compiled | GrammarError:
        try:
            pickled = pickle.dumps(constraint)
        except RecursionError:
            return GrammarError("it is nested too deeply")
        if len(pickled) > 2 * MAX_GRAMMAR_BYTES:
            return too_large(MAX_GRAMMAR_BYTES)
        if _may_wait.get():
            return self._verdicts.get(pickled)
        if verdict := self._verdicts.peek(pickled):
            return verdict
        raise GrammarPendingError(GrammarCheck(self, pickled, partial(self._verdicts.get, pickled)))
