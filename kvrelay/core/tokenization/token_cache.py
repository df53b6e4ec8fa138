"""Remembers the tokens of conversations, so that a new turn does not pay for the earlier ones.

`tokenizers` cuts a text at its added tokens before anything else reads it, and no token spans such a cut. So a text
that is cut just before one has the same tokens in pieces as it has whole.
"""

import re
import threading
from array import array
from collections import OrderedDict
from collections.abc import Callable, Collection
from hashlib import blake2b
from typing import Any

_MARKER = re.compile(r"<[^<>]{1,48}>|\[[^\[\]]{1,48}\]")
_ENTRY_BYTES = 256  # Besides its tokens.


def safe_markers(added: Collection[Any]) -> frozenset[str]:
    """The added tokens that are matched wherever their text stands, and take nothing from the text before them."""
    early = [token for token in added if not token.normalized]  # The others are sought between these.
    greedy = tuple(token.content for token in early if token.lstrip or token.single_word)
    tails = {token.content[start:] for token in early for start in range(1, len(token.content))}
    # A token that begins before a marker could cover some or all of it, and one that begins with it could replace it.
    hiding = "\0".join([*greedy, *(token.content[1:] for token in early)])
    return frozenset(
        text
        for text in (token.content for token in early)
        if _MARKER.fullmatch(text) and text not in hiding and tails.isdisjoint(text[:n] for n in range(1, len(text)))
    )


class TokenCache:
    """Safe to share between threads. It drops the pieces that were used least recently, and holds no text.

    Like a block hash, a piece's hash covers the salt and all that came before it. So the time that a prompt takes
    tells only of earlier prompts that had the same salt and the same beginning.
    """

    def __init__(
        self,
        encode: Callable[[list[str], str], list[list[int]]],  # Of texts, given their salt.
        markers: frozenset[str],
        budget_bytes: int = 2**25,
        piece_chars: int = 512,
    ) -> None:
        self._encode = encode
        self._markers = markers
        self._room = budget_bytes
        self._piece_chars = piece_chars
        self._known: OrderedDict[bytes, array[int]] = OrderedDict()
        self._lock = threading.Lock()

    def encode(self, text: str, salt: str, check: Callable[[list[str], int], None] | None = None) -> list[int]:
        """`check` may refuse the pieces that must be tokenised. It also gets the number of tokens before them."""
        pieces = self._cut(text)
        hashes, digest = [], blake2b(salt.encode(), digest_size=16, person=b"salt").digest()
        for piece in pieces[:-1]:  # The last is the one that a next turn makes longer.
            hashes.append(digest := blake2b(digest + piece.encode(), digest_size=16).digest())
        found = []
        with self._lock:
            for digest in hashes:
                if (known := self._known.get(digest)) is None:
                    break
                found.append(known)
        if check:
            check(pieces[len(found) :], sum(map(len, found)))
        fresh = self._encode(pieces[len(found) :], salt)
        self._keep(hashes, [*found, *(array("I", ids) for ids in fresh[:-1])])
        whole: list[int] = []
        for ids in (*found, *fresh):
            whole += ids
        return whole

    def _cut(self, text: str) -> list[str]:
        """A cut depends on nothing after its marker, so a longer conversation has the same ones."""
        pieces, start, at = [], 0, self._piece_chars
        while self._markers and (match := _MARKER.search(text, at)):
            at = match.end()
            if match[0] in self._markers:
                pieces.append(text[start : match.start()])
                start, at = match.start(), match.start() + self._piece_chars
        return [*pieces, text[start:]]

    def _keep(self, hashes: list[bytes], pieces: list["array[int]"]) -> None:
        with self._lock:
            # Backwards, so that a conversation loses its end first: a piece is no use without those before it.
            for digest, ids in zip(reversed(hashes), reversed(pieces), strict=True):
                if digest not in self._known:
                    self._known[digest] = ids
                    self._room -= _size(ids)
                self._known.move_to_end(digest)
            while self._room < 0:
                self._room += _size(self._known.popitem(last=False)[1])


def _size(ids: "array[int]") -> int:
    return _ENTRY_BYTES + len(ids) * ids.itemsize
