"""Remembers the tokens of words, for the pipelines in which a word has the same ones wherever it stands.

`tokenizers` spends microseconds on each word that it has seen a thousand times, mostly to track its offsets.
"""

import json
import re
from array import array
from collections.abc import Callable
from itertools import pairwise
from typing import Any

# A cut falls between a visible ASCII character and a space. No match of these patterns spans one, none looks behind,
# and they look ahead only from white space. So each finds the same matches in the parts as in the whole.
_CUT = re.compile(r"(?<=[!-~]) ")
_WORD = re.compile(r".[^ ]*(?:(?<![!-~]) [^ ]*)*", re.DOTALL)  # From one cut to the next.
_PLAIN_WORD = re.compile(r" [^ ]*[!-~]")
PATTERNS = [
    rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?\p{{L}}+|\p{{N}}{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
    for digits in ("", "{1,3}")  # Qwen's and Llama 3's. That of `ByteLevel` itself is GPT-2's.
]
_SLICE_CHARS = 2**14  # Other threads run between slices.
_MAX_WORD_CHARS = 24


def splits_into_words(backend: Any) -> bool:
    """Whether a `tokenizers.Tokenizer` is of a kind that is known to. Any other is given its texts whole."""
    added = backend.get_added_tokens_decoder().values()
    if any(token.rstrip or token.single_word or re.search(r"[!-~] |^ ", token.content) for token in added):
        return False
    if backend.pre_tokenizer is None or type(backend.normalizer).__name__ not in ("NoneType", "NFC"):
        return False
    described = json.loads(backend.pre_tokenizer.__getstate__())
    match described.get("pretokenizers", [described]):
        case [*digits, {"type": "ByteLevel", "add_prefix_space": False, "use_regex": True}]:
            return all(step["type"] == "Digits" for step in digits)
        case [
            {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False},
            {"type": "ByteLevel", "add_prefix_space": False, "use_regex": False},
        ]:
            return pattern in PATTERNS
    return False


class WordCache:
    """Safe to share between threads: a table only grows, and a full one is replaced."""

    def __init__(
        self,
        encode: Callable[[list[str]], list[list[int]]],
        bytes_of: Callable[[int], bytes],
        max_words: int = 2**16,
    ) -> None:
        self._encode = encode
        self._bytes_of = bytes_of
        self._max_words = max_words
        self._known: dict[str, bytes] = {}  # Packed ids, which take little room and none of the collector's time.

    def encode(self, text: str) -> list[int]:
        ids, start = array("I"), 0
        while start < len(text):
            if cut := _CUT.search(text, start + _SLICE_CHARS, start + 2 * _SLICE_CHARS):
                end = cut.start()
            elif (end := len(text)) > start + 2 * _SLICE_CHARS:  # No words to speak of, and searching holds the GIL.
                return ids.tolist() + self._encode([text[start:]])[0]
            ids.frombytes(self._look_up(_WORD.findall(text, start, end)))
            start = end
        return ids.tolist()

    def _look_up(self, words: list[str]) -> bytes:
        if len(known := self._known) >= self._max_words:
            known = self._known = {}
        found: list[Any] = list(map(known.get, words))
        if places := [at for at, packed in enumerate(found) if packed is None]:
            fresh = self._learn({words[at] for at in places})
            for at in places:
                found[at] = fresh[words[at]]
            known.update({word: packed for word, packed in fresh.items() if len(word) <= _MAX_WORD_CHARS})
        return b"".join(found)

    def _learn(self, words: set[str]) -> dict[str, bytes]:
        """Each text costs the tokenizer as much as several words do, so the plain words go as one."""
        plain = list(filter(_PLAIN_WORD.fullmatch, words))
        others = list(words.difference(plain))
        joined, *rest = (array("I", ids) for ids in self._encode(["".join(plain), *others]))
        starts = [at for at, token in enumerate(joined) if self._bytes_of(token)[:1] == b" "]
        if len(starts) == len(plain):
            rest += [joined[start:end] for start, end in pairwise([*starts, len(joined)])]
        else:  # An added token has swallowed a space.
            rest += [array("I", ids) for ids in self._encode(plain)]
        return dict(zip(others + plain, map(bytes, rest), strict=True))
