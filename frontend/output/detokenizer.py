"""Token ids to text, one token at a time.

Each token stands for fixed bytes, so decoding is a table look-up and an incremental UTF-8 decoder:
linear in the output, whatever the model writes.
"""

import codecs
from collections.abc import Set

from kvrelay.core.protocol.wire import Token
from kvrelay.core.tokenization.vocabulary import Vocabulary
from kvrelay.frontend.output.dummy_spaces import NO_DUMMY_SPACES, DummySpaces, UnspacedToken


class Detokenizer:
    """Holds a split character back until it is whole, or until `flush`."""

    def __init__(
        self, vocabulary: Vocabulary, skipped_ids: Set[int] = frozenset(), dummy_spaces: DummySpaces = NO_DUMMY_SPACES
    ) -> None:
        self._vocabulary = vocabulary
        self._skipped = skipped_ids
        self._spaced_after = dummy_spaces.after
        self._drops_space = dummy_spaces.first  # From the next token.
        self._held = b""

    def as_shown(self, token: Token) -> Token:
        """The token that is about to be pushed, for `shown_bytes`."""
        return UnspacedToken(token.id, token.logprob, token.top_logprobs) if self._drops_space else token

    def push(self, token_id: int) -> str:
        if token_id in self._skipped:
            return ""
        data = self._vocabulary.bytes_of(token_id)
        data = self._held + (data.removeprefix(b" ") if self._drops_space else data)
        self._drops_space = token_id in self._spaced_after
        text, used = codecs.utf_8_decode(data, "replace", False)
        self._held = data[used:]
        return text

    def flush(self) -> str:
        held, self._held = self._held, b""
        return held.decode(errors="replace")
