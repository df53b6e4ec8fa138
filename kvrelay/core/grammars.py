"""What frontends and workers must agree on about grammars: the vocabulary, the limits and the errors.

Grammars match text. A special token is just its text, so a marker matches as one token or spelt out.
"""

import re
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Generic, NamedTuple, TypeVar

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

if TYPE_CHECKING:  # vLLM's environment runs this module too, and lacks our tokenizer's packages.
    from kvrelay.core.tokenizer import Tokenizer

K = TypeVar("K")
T = TypeVar("T")

# Room for a hundred tools in the tagged formats. The limits on one step stay, as they bound a mask's cost.
_LIMITS = LLParserLimits(verbose_errors=False, max_items_in_row=20_000, initial_lexer_fuel=20_000_000)
_SPECIAL = b"\xff"  # llguidance's prefix for a token that is not text. No UTF-8 holds this byte.
_MAX_CAUSE_CHARS = 300
# By llguidance's words, since its errors are plain strings.
_CAUSES = {"NoExtension": "no text can complete it", "recursion limit exceeded": "it is nested too deeply"}


class GrammarError(Exception):
    """A grammar cannot be compiled, or cannot be followed any further. The message is for the client."""


def text_tokenizer(spellings: Sequence[bytes]) -> LLTokenizer:
    """A token with no bytes is never allowed. Stop tokens differ by request, so EOS is an extra id past the last."""
    return LLTokenizer(TokenizerWrapper(_Spellings(spellings)))


def spellings_of(tokenizer: "Tokenizer") -> list[bytes]:
    return [tokenizer.vocabulary.bytes_of(token_id) for token_id in range(tokenizer.size)]


class Started(NamedTuple):
    matcher: LLMatcher
    first_bits: bytes  # Its mask for the first token. EOS is in it if the grammar matches the empty text.
    first_mask_s: float


def start_grammar(tokenizer: LLTokenizer, grammar: str) -> Started:
    """Compiles `grammar` and tries its first step. Both release the GIL."""
    matcher = LLMatcher(tokenizer, grammar, log_level=0, limits=_LIMITS)
    probe, began = matcher.deep_copy(), time.thread_time()
    first_bits = probe.compute_bitmask()
    if probe.is_error():
        raise GrammarError(cause_of(probe))
    return Started(matcher, first_bits, time.thread_time() - began)


def cause_of(matcher: LLMatcher) -> str:
    """llguidance's error, without its listing of the grammar."""
    error = matcher.get_error().replace("<non-verbose/>", "")
    if known := next((words for sign, words in _CAUSES.items() if sign in error), None):
        return known
    lines = [line.strip() for line in error.splitlines()]
    cause = " ".join(line for line in lines if line and not re.match(r"(\d+ *)?\||\^+$", line))
    cause = re.sub(r"^((at )?(\d+\(\d+\)|EOF): )+|; following special tokens.*", "", cause)
    half = _MAX_CAUSE_CHARS // 2  # The reason may come before a long quotation, or after it.
    return cause if len(cause) <= _MAX_CAUSE_CHARS else f"{cause[:half]} ... {cause[-half:]}"


class Recent(Generic[K, T]):
    """The values made for the last few grammars. Safe to share between threads."""

    def __init__(self, size: int, make: Callable[[K], T]) -> None:
        self._size = size
        self._make = make
        self._values: OrderedDict[K, T] = OrderedDict()
        self._lock = threading.Lock()

    def peek(self, grammar: K) -> T | None:
        with self._lock:
            if grammar in self._values:
                self._values.move_to_end(grammar)
            return self._values.get(grammar)

    def get(self, grammar: K) -> T:
        if (value := self.peek(grammar)) is None:
            value = self._make(grammar)  # Outside the lock, so that a slow grammar holds up no other.
            with self._lock:
                self._values[grammar] = value
                if len(self._values) > self._size:
                    self._values.popitem(last=False)
        return value


class _Spellings:
    """A vocabulary in the shape that llguidance reads."""

    bos_token_id = None

    def __init__(self, spellings: Sequence[bytes]) -> None:
        self.tokens = [b"" if data.startswith(_SPECIAL) else data for data in spellings] + [_SPECIAL + b"<end>"]
        self.eos_token_id = len(spellings)
        self._byte_ids = {data[0]: token_id for token_id, data in enumerate(self.tokens) if len(data) == 1}

    def __call__(self, text: bytes) -> list[int]:
        # llguidance tokenises only to force tokens, which our grammars turn off. A tokenizer's own
        # `encode` would be wrong in the middle of a text, where it may add a space.
        return [self._byte_ids[byte] for byte in text if byte in self._byte_ids]
