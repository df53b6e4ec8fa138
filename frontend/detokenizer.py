"""Token ids to text, one token at a time.

Each token stands for fixed bytes, so decoding is a table look-up and an incremental UTF-8 decoder:
linear in the output, whatever the model writes.
"""

import codecs
from collections.abc import Set

from kvrelay.core.vocabulary import Vocabulary


class Detokenizer:
    """Holds a split character back until it is whole, or until `flush`."""

    def __init__(self, vocabulary: Vocabulary, skipped_ids: Set[int] = frozenset()) -> None:
        self._vocabulary = vocabulary
        self._skipped = skipped_ids
        self._held = b""

    def push(self, token_id: int) -> str:
        if token_id in self._skipped:
            return ""
        data = self._held + self._vocabulary.bytes_of(token_id)
        text, used = codecs.utf_8_decode(data, "replace", False)
        self._held = data[used:]
        return text

    def flush(self) -> str:
        held, self._held = self._held, b""
        return held.decode(errors="replace")
