"""Token ids to text, one token at a time.

Each token stands for fixed bytes, so decoding is a table look-up and an incremental UTF-8 decoder:
linear in the output, whatever the model writes.
"""

import codecs
import json
import re
from typing import Any

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


def _byte_level_alphabet() -> dict[str, int]:
    """Byte-level BPE writes a printable byte as itself, and the others as U+0100 onwards."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = [byte for byte in range(256) if byte not in printable]
    return {chr(byte): byte for byte in printable} | {chr(256 + n): byte for n, byte in enumerate(others)}


_ALPHABET = _byte_level_alphabet()


class Vocabulary:
    """The bytes of each token, as it reads when it follows other text."""

    def __init__(self, backend: Any) -> None:
        self._backend = backend
        self._decoder = backend.decoder
        steps = json.loads(self._decoder.__getstate__()) if self._decoder else {}
        kinds = {step.get("type") for step in [steps, *steps.get("decoders", ())]}
        self._byte_level, self._byte_fallback = "ByteLevel" in kinds, "ByteFallback" in kinds
        self._cache: dict[int, bytes] = {}
        self.special_ids = {i for i, token in backend.get_added_tokens_decoder().items() if token.special}

    def bytes_of(self, token_id: int) -> bytes:
        """Empty for an id that the tokenizer does not know, as a model's padded vocabulary has."""
        if (data := self._cache.get(token_id)) is None:
            token = self._backend.id_to_token(token_id)
            data = self._cache[token_id] = b"" if token is None else self._spell(token)
        return data

    def _spell(self, token: str) -> bytes:
        if self._byte_level and all(char in _ALPHABET for char in token):
            return bytes(_ALPHABET[char] for char in token)
        if self._byte_fallback and (match := _BYTE_TOKEN.fullmatch(token)):
            return bytes.fromhex(match[1])
        if self._decoder is None:
            return f" {token}".encode()  # `tokenizers` then joins tokens with spaces.
        # Decoders treat the first and the last token specially, so it is decoded between two others.
        tail = len(self._decoder.decode(["a", "a"])) - 1
        return str(self._decoder.decode(["a", token, "a"]))[1:-tail].encode()


class Detokenizer:
    """Holds a split character back until it is whole, or until `flush`."""

    def __init__(self, vocabulary: Vocabulary, *, skip_special_tokens: bool = True) -> None:
        self._vocabulary = vocabulary
        self._skipped = vocabulary.special_ids if skip_special_tokens else set()
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def push(self, token_id: int) -> str:
        return "" if token_id in self._skipped else self._utf8.decode(self._vocabulary.bytes_of(token_id))

    def flush(self) -> str:
        return self._utf8.decode(b"", final=True)
