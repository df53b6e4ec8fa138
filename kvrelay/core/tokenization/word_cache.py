"""Remembers the tokens of words, for the pipelines in which a word has the same ones wherever it stands.

`tokenizers` spends microseconds on each word that it has seen a thousand times, mostly to track its offsets.
"""

import json
import re
from array import array
from collections.abc import Callable, Iterable, Iterator
from itertools import accumulate, pairwise
from typing import Any

from kvrelay.core.process.cancellation import stop_if_cancelled

# In ASCII, a text may be cut before a space that follows a visible character, and wherever letters and digits end.
# No match of `PATTERNS` spans a cut, none looks behind, and they look ahead only from white space. So each finds the
# same matches in the parts as in the whole.
_SIGNS = r"!-/:-@\[-`{-~"
_GAP = rf"\t\n\r {_SIGNS}"
_SPACE_CUT = re.compile(r"(?<=[!-~]) ")
_LETTER_CUT = re.compile(rf"[A-Za-z0-9][{_GAP}]")
_WORD = re.compile(  # From one cut to a later one.
    rf" ?[{_SIGNS}]++(?= )|(?=.)[{_GAP}]*+[^{_GAP}]*+(?:(?<![A-Za-z0-9])[{_GAP}]++[^{_GAP}]*+)*+", re.DOTALL
)
_PLAIN_WORD = re.compile(rf"[{_GAP}]+[A-Za-z0-9]+")
PATTERNS = [
    rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?\p{{L}}+|\p{{N}}{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
    for digits in ("", "{1,3}")  # Qwen's and Llama 3's. That of `ByteLevel` itself is GPT-2's.
]
_SLICE_CHARS = 2**14  # Other threads run between slices.
_MAX_WORD_CHARS = 32


def splits_into_words(backend: Any) -> bool:
    """Whether a `tokenizers.Tokenizer` is of a kind that is known to. Any other is given its texts whole."""
    added = backend.get_added_tokens_decoder().values()
    if any(token.rstrip or token.single_word or re.search(r"[!-~] |^ ", token.content) for token in added):
        return False
    if backend.pre_tokenizer is None or type(backend.normalizer).__name__ not in ("NoneType", "NFC"):
        return False
    if backend.normalizer and any(token.normalized and _LETTER_CUT.search(token.content) for token in added):
        return False  # Its text may be there only once normalised.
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


def safe_cuts(backend: Any) -> re.Pattern[str]:
    """Where a long text may be cut, for a pipeline that `splits_into_words`."""
    described = json.loads(backend.pre_tokenizer.__getstate__())
    first = described.get("pretokenizers", [described])[0]
    by_digit = first.get("individual_digits") or first.get("pattern") == {"Regex": PATTERNS[0]}
    if by_digit and not any(re.search("[0-9]{2}", it.content) for it in backend.get_added_tokens_decoder().values()):
        return re.compile(_SPACE_CUT.pattern + "|(?<=[0-9])[0-9]")
    return _SPACE_CUT


def slices(text: str, cuts: re.Pattern[str]) -> Iterator[str]:
    """Parts that have the text's tokens between them. One is long only where the text has no cut."""
    start = 0
    for at in range(_SLICE_CHARS, len(text), _SLICE_CHARS):
        if cut := cuts.search(text, at, at + _SLICE_CHARS):
            yield text[start : cut.start()]
            start = cut.start()
    yield text[start:]


class WordCache:
    """Safe to share between threads: a table only grows, and a full one is replaced."""

    def __init__(
        self,
        encode: Callable[[list[str]], list[list[int]]],
        bytes_of: Callable[[int], bytes],
        added: Iterable[str],
        max_words: int = 2**16,
    ) -> None:
        self._uncuttable = re.compile("|".join(map(re.escape, filter(_LETTER_CUT.search, added))) or "(?!)")
        self._encode = encode
        self._bytes_of = bytes_of
        self._max_words = max_words
        self._known: dict[str, bytes] = {}  # Packed ids, which take little room and none of the collector's time.

    def encode(self, text: str) -> list[int]:
        ids, start = array("I"), 0
        while start < len(text):
            stop_if_cancelled()
            if cut := _SPACE_CUT.search(text, start + _SLICE_CHARS, start + 2 * _SLICE_CHARS):
                end = cut.start()
            elif (end := len(text)) > start + 2 * _SLICE_CHARS:  # No words to speak of, and searching holds the GIL.
                return ids.tolist() + self._encode([text[start:]])[0]
            ids.frombytes(self._look_up(self._split(text, start, end)))
            start = end
        return ids.tolist()

    def _split(self, text: str, start: int, end: int) -> list[str]:
        """An added token such as `<|im_start|>` stays whole, with the word before it and all up to the next space."""
        words: list[str] = []
        while token := self._uncuttable.search(text, start, end):
            *before, last = _WORD.findall(text, start, token.start()) or [""]
            start = cut.start() if (cut := _SPACE_CUT.search(text, token.end(), end)) else end
            words += [*before, text[token.start() - len(last) : start]]
        return words + _WORD.findall(text, start, end)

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
        text, others = "".join(plain), list(words.difference(plain))
        joined, *rest = (array("I", ids) for ids in self._encode([text, *others]))
        spelled = list(map(self._bytes_of, joined))
        token_at = {offset: index for index, offset in enumerate(accumulate(map(len, spelled), initial=0))}
        bounds = list(map(token_at.get, accumulate(map(len, plain), initial=0)))
        if None not in bounds and all(spelled) and b"".join(spelled) == text.encode():
            rest += [joined[start:end] for start, end in pairwise(bounds)]
        else:  # An added token has swallowed a space, or has come about between two words.
            rest += [array("I", ids) for ids in self._encode(plain)]
        return dict(zip(others + plain, map(bytes, rest), strict=True))
