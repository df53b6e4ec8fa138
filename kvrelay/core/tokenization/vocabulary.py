"""The bytes that each token stands for, as it reads when it follows other text."""

import re
from collections.abc import Callable

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


def _byte_level_alphabet() -> dict[str, int]:
    """Byte-level BPE writes a printable byte as itself, and the others as U+0100 onwards."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = [byte for byte in range(256) if byte not in printable]
    return {chr(byte): byte for byte in printable} | {chr(256 + n): byte for n, byte in enumerate(others)}


_ALPHABET = _byte_level_alphabet()


class Vocabulary:
    def __init__(
        self,
        token_of: Callable[[int], str | None],
        join: Callable[[list[str]], str],
        added: dict[int, str],
        special_ids: set[int],
    ) -> None:
        """`join` is the tokenizer's way from tokens to text. `added` tokens stand for their own text."""
        self.added = added
        self.special_ids = special_ids
        self._token_of = token_of
        self._join = join
        self._byte_level = self._joins(["a", "\u0120b"], "a b")
        self._byte_fallback = self._joins(["a", "<0x41>"], "aA")
        self._cache: dict[int, bytes] = {}

    def bytes_of(self, token_id: int) -> bytes:
        """Empty for an id that the tokenizer does not know, as a model's padded vocabulary has."""
        if (data := self._cache.get(token_id)) is None:
            data = self._cache[token_id] = self._spell(token_id)
        return data

    def _spell(self, token_id: int) -> bytes:
        if self._byte_level and token_id in self.added:
            return self.added[token_id].encode()
        if (token := self._token_of(token_id)) is None:
            return b""
        if self._byte_level and all(char in _ALPHABET for char in token):
            return bytes(_ALPHABET[char] for char in token)
        if self._byte_fallback and (match := _BYTE_TOKEN.fullmatch(token)):
            return bytes.fromhex(match[1])
        if token_id in self.special_ids:
            return token.encode()
        # Decoders treat the first and the last token specially, so it is decoded between two others.
        tail = len(self._join(["a", "a"])) - 1
        return self._join(["a", token, "a"])[1:-tail].encode()

    def _joins(self, tokens: list[str], text: str) -> bool:
        try:
            return self._join(tokens) == text
        except (KeyError, ValueError):  # A tokenizer in Python may refuse tokens that it does not have.
            return False
