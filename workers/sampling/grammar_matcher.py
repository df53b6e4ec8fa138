"""Grammar matchers on llguidance. A matcher is rebuilt from the output so far, so none moves between workers."""

import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from math import inf
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
from llguidance import LLExecutor, LLMatcher, LLTokenizer

from kvrelay.core.grammars import GrammarError, Recent, Started, cause_of, start_grammar, text_tokenizer
from kvrelay.core.process.tracebacks import without_messages
from kvrelay.core.protocol.token_masks import allows
from kvrelay.core.protocol.wire import Request
from kvrelay.workers.engine.sequence import Sequence
from kvrelay.workers.engine.step import DRAFT_MASKS_S, STOP, Finish
from kvrelay.workers.sampling.forced_text import ForcedText
from kvrelay.workers.sampling.ordered_threads import Job, OrderedThreads

logger = logging.getLogger(__name__)

_CACHED_GRAMMARS = 64
_THREADS = 4  # In each pool, so that a slow grammar does not hold up the next one.
_REPLAY_SLICE_S = 0.05  # A replay that takes longer goes on in the background, and lets others in between.
_GIL_S = 0.001  # How long a replay may hold the GIL.
_SMOOTHING = 0.25  # The last mask's weight in a matcher's `seconds`. Even cheap grammars have an occasional slow mask.
_STOPPED_SHORT = Finish("error", "The grammar can go on only with one of the request's stop tokens.", is_invalid=True)


class _AfterDraft(NamedTuple):
    """A `GrammarState`."""

    accepting: bool
    allowed: npt.NDArray[np.uint8] | Finish

    def mask(self) -> npt.NDArray[np.uint8] | Finish:
        return self.allowed


class LLGuidanceMatcher:
    """A `GrammarMatcher` on llguidance. The engine, the runner and the mask threads take turns with it."""

    def __init__(self, matcher: LLMatcher, num_text_tokens: int, vocab_size: int, stop_ids: frozenset[int]) -> None:
        self._matcher = matcher
        self._num_text_tokens = num_text_tokens
        self._vocab_size = vocab_size
        self._stop_ids = stop_ids
        self.tokens: list[int] = []  # Those that it has taken.
        self.seconds = 0.0
        self.bits: bytes | None = None  # The matcher's mask for the next token, if that has been worked out.
        self.forced_text: ForcedText | None = None  # Only where drafts are wanted.
        self._along: tuple[tuple[int, ...], list[_AfterDraft]] = ((), [])  # The last answer of `along`.
        self._taken_ahead: list[Finish | None] = []  # The answer to the next `advance`, if that has been done.
        self._was_stopped = matcher.is_stopped()  # After its last token. Working out a mask may stop it too.
        self._lock = threading.Lock()  # A mask that was late for its step is still being worked out.

    @property
    def accepting(self) -> bool:
        return self._matcher.is_accepting()

    @property
    def complete(self) -> bool:
        return self._was_stopped and self.accepting

    @property
    def forced(self) -> tuple[int, ...]:
        return self.forced_text.tokens if self.forced_text else ()

    def mask(self) -> npt.NDArray[np.uint8] | Finish:
        bits = np.frombuffer(self.bits or self._matcher.compute_bitmask(), np.uint8)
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
        if not mask.any():
            return STOP if self.accepting else _STOPPED_SHORT
        for token in stop_ids if self.accepting else ():
            mask[token >> 3] |= 1 << (token & 7)
        return mask

    def prepare_mask(self, drafts: tuple[int, ...] = (), looks_ahead: bool = True) -> None:
        """Does the costly part of `mask` and of `along` in advance, without the GIL. It may also find `forced` text."""
        with self._lock:
            began, is_new = time.thread_time(), self.bits is None and not self._was_stopped
            if is_new:
                self.bits = self._matcher.compute_bitmask()
            if looks_ahead and self.forced_text and self.bits and not self._matcher.is_error():
                self.forced_text.extend(self._matcher, self.bits)
            if masks := is_new + len(self.along(drafts)):
                self.seconds += ((time.thread_time() - began) / masks - self.seconds) * _SMOOTHING

    def along(self, drafts: tuple[int, ...]) -> list[_AfterDraft]:
        if drafts and drafts != self._along[0]:
            self._along = drafts, self._walk(drafts)
        return self._along[1] if drafts else []

    def advance(self, token: int) -> Finish | None:
        return self._taken_ahead.pop() if self._taken_ahead else self.take(token, LLMatcher.consume_token)

    def advance_ahead(self, token: int, consume: Callable[[LLMatcher, int], bool]) -> None:
        """Does the work of the `advance` that will follow."""
        self._taken_ahead.append(self.take(token, consume))

    def take(self, token: int, consume: Callable[[LLMatcher, int], bool]) -> Finish | None:
        if token >= self._num_text_tokens:
            return _failure(f"token {token} has no text")
        self.tokens.append(token)
        is_taken, self._along = consume(self._matcher, token), ((), [])
        if self.forced_text:
            self.forced_text.take(token)
        self.bits, self._was_stopped = None, self._matcher.is_stopped()
        return None if is_taken else _failure(cause_of(self._matcher))

    def roll_back(self, count: int) -> None:
        """Takes back its last tokens. If the grammar does not let it, the next mask is an error."""
        self._matcher.rollback(count)
        del self.tokens[-count:]
        self.bits, self._was_stopped = None, self._matcher.is_stopped()

    def allows(self, tokens: list[int]) -> bool:
        """Whether these tokens can come next as text."""
        is_text = all(token < self._num_text_tokens and token not in self._stop_ids for token in tokens)
        return is_text and not self._matcher.is_stopped() and self._matcher.validate_tokens(tokens) == len(tokens)

    def fork(self) -> "LLGuidanceMatcher":
        return LLGuidanceMatcher(self._matcher.deep_copy(), self._num_text_tokens, self._vocab_size, self._stop_ids)

    def _walk(self, drafts: tuple[int, ...]) -> list[_AfterDraft]:
        """On a copy, since not every grammar can be rolled back. It stops at a token that would end the output."""
        mask, states, until = self.mask(), list[_AfterDraft](), time.thread_time() + DRAFT_MASKS_S
        fork = None
        for token in drafts:
            if isinstance(mask, Finish) or token in self._stop_ids or not allows(mask.tobytes(), token):
                break
            fork = fork or self.fork()
            if fork.advance(token) or fork.complete:
                break
            mask = fork.mask()
            states.append(_AfterDraft(fork.accepting, mask))
            if time.thread_time() > until:
                break
        return states


class MatcherFactory:
    """Compiles grammars and advances their matchers, on its own threads. The first grammar loads the vocabulary."""

    def __init__(self, read_spellings: Callable[[], list[bytes]], vocab_size: int, *, drafts: bool = False) -> None:
        """With `drafts`, its matchers look for the text that their grammars force."""
        self._read_spellings = read_spellings
        self._drafts = drafts
        self._vocab_size = vocab_size
        self._tokenizer: LLTokenizer | None = None
        self._lock = threading.Lock()
        self._compiled = Recent(_CACHED_GRAMMARS, self._compile)
        self._per_thread = threading.local()
        self._compilers = OrderedThreads(_THREADS, "grammar")
        # A grammar that is already compiled never queues behind those that are not.
        self._replayers = OrderedThreads(_THREADS, "replay")
        self._background = OrderedThreads(_THREADS, "slow grammar", background=True)
        self.step_threads = ThreadPoolExecutor(4 * _THREADS, "masks")  # The spare ones finish the masks that were late.

    def submit(self, sequence: Sequence) -> Future[LLGuidanceMatcher | Finish]:
        """`make`, on another thread. Cancelling the future also stops a replay."""
        request, future = sequence.request, Future[LLGuidanceMatcher | Finish]()

        def start() -> LLGuidanceMatcher | Finish | None:
            matcher = self._start(request, timed=True)
            return matcher if isinstance(matcher, Finish) else self._replay(matcher, request, future)

        compiled = self._compiled.peek(request.params.grammar or "") is not None
        (self._replayers if compiled else self._compilers).submit(
            Job(sequence.key, request.client_request, future, start)
        )
        return future

    def advance(self, sequence: Sequence, token: int | None) -> Future[LLGuidanceMatcher | Finish]:
        """Has its matcher take the token ahead of `GrammarMatcher.advance`, and work out the next mask."""
        matcher, future = sequence.matcher, Future[LLGuidanceMatcher | Finish]()
        assert isinstance(matcher, LLGuidanceMatcher)

        def work() -> LLGuidanceMatcher:
            if token is not None:
                matcher.advance_ahead(token, self._consume)
            matcher.prepare_mask(looks_ahead=False)
            return matcher

        self._work_in_background(sequence.request, matcher.seconds, future, work)
        return future

    def make(self, request: Request) -> LLGuidanceMatcher | Finish:
        """The matcher after `request.output`, or the error that ends the request."""
        if isinstance(matcher := self._start(request, timed=False), Finish):
            return matcher
        return next(filter(None, map(matcher.advance, request.output)), matcher)

    def close(self) -> None:
        for threads in (self._compilers, self._replayers, self._background):
            threads.close()
        self.step_threads.shutdown()

    def _start(self, request: Request, *, timed: bool) -> LLGuidanceMatcher | Finish:
        params = request.params
        assert params.grammar is not None
        try:
            compiled, first_bits, first_mask_s = self._compiled.get(params.grammar)
        except GrammarError as error:
            return _failure(str(error))
        except Exception as bug:  # A checkpoint's tokenizer may raise anything, and other requests do not need it.
            logger.error("A grammar was not prepared.\n%s", without_messages(bug), extra={"request_id": request.id})
            return _failure("the worker could not prepare it, and its log says why")
        num_text_tokens = min(self._text_tokenizer().eos_token, self._vocab_size)
        matcher = LLGuidanceMatcher(compiled.deep_copy(), num_text_tokens, self._vocab_size, params.stop_token_ids)
        matcher.bits, matcher.seconds = first_bits, first_mask_s * _SMOOTHING if timed else 0.0
        matcher.forced_text = ForcedText(self._spelling) if self._drafts else None
        return matcher

    def _replay(
        self, matcher: LLGuidanceMatcher, request: Request, future: Future[LLGuidanceMatcher | Finish]
    ) -> LLGuidanceMatcher | Finish | None:
        """Feeds `request.output` to the matcher. None: that is slow, and goes on in the background."""
        began, let_go_at = time.monotonic(), -inf
        while len(matcher.tokens) < len(request.output):
            if (now := time.monotonic()) - began > _REPLAY_SLICE_S:
                self._work_in_background(request, now - began, future, partial(self._replay, matcher, request, future))
                return None
            # Letting go of the GIL costs as much as dozens of cheap tokens. After a slow token, it is always due.
            let_go_at = now if (is_due := now - let_go_at > _GIL_S) else let_go_at
            consume = self._consume if is_due else LLMatcher.consume_token
            if failure := matcher.take(request.output[len(matcher.tokens)], consume):
                return failure
            matcher.seconds += (time.monotonic() - now - matcher.seconds) * _SMOOTHING
        return matcher

    def _work_in_background(
        self, request: Request, seconds: float, future: Future[LLGuidanceMatcher | Finish], work: Callable[[], object]
    ) -> None:
        # Ordered by expected end. These jobs recur for every token, so in service order the oldest would starve others.
        self._background.submit(Job((time.monotonic() + seconds,), request.client_request, future, work))

    def _consume(self, matcher: LLMatcher, token: int) -> bool:
        """`consume_token` holds the GIL. So does the executor's form of it, unless it is given a second matcher."""
        own = self._per_thread
        if not hasattr(own, "executor"):  # Its thread inherits this one's priority.
            own.executor = LLExecutor(1)
            own.second = LLMatcher(self._text_tokenizer(), 'start: ""', log_level=0)
        return bool(own.executor.consume_token_par([(matcher, token), (own.second, token)])[0])

    def _spelling(self, token: int) -> bytes:
        tokenizer = self._text_tokenizer()
        return tokenizer.decode_bytes([token]) if token < min(tokenizer.eos_token, self._vocab_size) else b""

    def _compile(self, grammar: str) -> Started:
        return start_grammar(self._text_tokenizer(), grammar)

    def _text_tokenizer(self) -> LLTokenizer:
        with self._lock:
            if self._tokenizer is None:
                self._tokenizer = text_tokenizer(self._read_spellings())
            return self._tokenizer


def _failure(cause: str) -> Finish:
    return Finish("error", f"The output's grammar could not be followed: {cause.rstrip('.')}.")
