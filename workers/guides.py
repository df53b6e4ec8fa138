"""Holds requests to their grammars. A guide is rebuilt from the output so far, so none moves between workers."""

import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import numpy.typing as npt
from llguidance import LLMatcher, LLTokenizer

from kvrelay.core.grammars import GrammarError, Recent, cause_of, start_matcher, text_tokenizer
from kvrelay.core.tracebacks import without_messages
from kvrelay.core.wire import Request
from kvrelay.workers.step import STOP, Ending

logger = logging.getLogger(__name__)

_CACHED_GRAMMARS = 64
_THREADS = 4  # So that a slow grammar does not hold up the next one.


class MatcherGuide:
    """A `Guide` on llguidance. The engine and the runner take turns with it."""

    def __init__(self, matcher: LLMatcher, num_text_tokens: int, vocab_size: int, stop_ids: frozenset[int]) -> None:
        self._matcher = matcher
        self._num_text_tokens = num_text_tokens
        self._vocab_size = vocab_size
        self._stop_ids = stop_ids
        self.tokens: list[int] = []  # Those that it has taken.

    @property
    def accepting(self) -> bool:
        return self._matcher.is_accepting()

    @property
    def complete(self) -> bool:
        return self._matcher.is_stopped() and self.accepting

    def mask(self) -> npt.NDArray[np.uint8] | Ending:
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        if self._matcher.is_error():
            return _failure(cause_of(self._matcher))
        mask = np.zeros(-(-self._vocab_size // 8), np.uint8)
        whole, rest = divmod(self._num_text_tokens, 8)
        mask[:whole] = bits[:whole]
        if rest:
            mask[whole] = bits[whole] & ((1 << rest) - 1)
        if not (mask.any() or self.accepting):
            return _failure("no token could continue the text")
        stop_ids = [token for token in self._stop_ids if token < self._vocab_size]
        for token in stop_ids:
            mask[token >> 3] &= 0xFF ^ (1 << (token & 7))
        if not mask.any():  # The text is whole, or it would go on with a token that the request stops at.
            return STOP
        for token in stop_ids if self.accepting else ():
            mask[token >> 3] |= 1 << (token & 7)
        return mask

    def advance(self, token: int) -> Ending | None:
        if token >= self._num_text_tokens:
            return _failure(f"token {token} has no text")
        self.tokens.append(token)
        return None if self._matcher.consume_token(token) else _failure(cause_of(self._matcher))

    def allows(self, tokens: list[int]) -> bool:
        """Whether these tokens can come next as text."""
        is_text = all(token < self._num_text_tokens and token not in self._stop_ids for token in tokens)
        return is_text and not self._matcher.is_stopped() and self._matcher.validate_tokens(tokens) == len(tokens)

    def fork(self) -> "MatcherGuide":
        return MatcherGuide(self._matcher.deep_copy(), self._num_text_tokens, self._vocab_size, self._stop_ids)


class GuideMaker:
    """Compiles grammars on threads of its own. The vocabulary is read when the first one comes."""

    def __init__(self, read_spellings: Callable[[], list[bytes]], vocab_size: int) -> None:
        self._read_spellings = read_spellings
        self._vocab_size = vocab_size
        self._tokenizer: LLTokenizer | None = None
        self._lock = threading.Lock()
        self._compiled = Recent(_CACHED_GRAMMARS, self._compile)
        self._threads = ThreadPoolExecutor(_THREADS, "grammar")
        # A grammar that is already compiled never queues behind those that are not.
        self._replay_thread = ThreadPoolExecutor(1, "replay")

    def submit(self, request: Request) -> Future[MatcherGuide | Ending]:
        compiled = self._compiled.peek(request.params.grammar or "") is not None
        return (self._replay_thread if compiled else self._threads).submit(self.make, request)

    def make(self, request: Request) -> MatcherGuide | Ending:
        """The guide after `request.output`, or the error that ends the request."""
        params = request.params
        assert params.grammar is not None
        try:
            matcher = self._compiled.get(params.grammar).deep_copy()
        except GrammarError as error:
            return _failure(str(error))
        except Exception as bug:  # A checkpoint's tokenizer may raise anything, and other requests do not need it.
            logger.error("A grammar was not prepared.\n%s", without_messages(bug), extra={"request_id": request.id})
            return _failure("the worker could not prepare it, and its log says why")
        num_text_tokens = min(self._text_tokenizer().eos_token, self._vocab_size)
        guide = MatcherGuide(matcher, num_text_tokens, self._vocab_size, params.stop_token_ids)
        for token in request.output:  # One at a time, as a long call would hold the GIL.
            if failure := guide.advance(token):
                return failure
        return guide

    def close(self) -> None:
        for threads in (self._threads, self._replay_thread):
            threads.shutdown(cancel_futures=True)

    def _compile(self, grammar: str) -> LLMatcher:
        return start_matcher(self._text_tokenizer(), grammar)

    def _text_tokenizer(self) -> LLTokenizer:
        with self._lock:
            if self._tokenizer is None:
                self._tokenizer = text_tokenizer(self._read_spellings())
            return self._tokenizer


def _failure(cause: str) -> Ending:
    return Ending("error", f"The output's grammar could not be followed: {cause.rstrip('.')}.")
