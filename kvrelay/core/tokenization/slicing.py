"""Cuts a long text into slices whose tokens, joined, are those of the whole text.

The tokenizer cannot be interrupted, and needs memory in proportion to its input. Between slices, work can be cancelled.
"""

import json
import re
from collections.abc import Iterator
from typing import Any

_SLICE_CHARS = 2**14
# A text may be cut before a space that follows a visible ASCII character. No match of `PATTERNS` spans such a cut, none
# looks behind, and they look ahead only from white space. So each finds the same matches in the slices as in the whole.
_SPACE_CUT = r"(?<=[!-~]) "
_DIGIT_CUT = r"(?<=[0-9])[0-9]"  # Also safe where each digit is a token.
PATTERNS = [
    rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?\p{{L}}+|\p{{N}}{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
    for digits in ("", "{1,3}")  # Qwen's and Llama 3's. That of `ByteLevel` itself is GPT-2's.
]


def safe_cuts(backend: Any) -> re.Pattern[str] | None:
    """Where a `tokenizers.Tokenizer` allows a cut. None for a pipeline that is not known, which gets texts whole."""
    added = backend.get_added_tokens_decoder().values()
    if any(token.rstrip or token.single_word or re.search(r"[!-~] |^ ", token.content) for token in added):
        return None
    if backend.pre_tokenizer is None or type(backend.normalizer).__name__ not in ("NoneType", "NFC"):
        return None
    described = json.loads(backend.pre_tokenizer.__getstate__())
    *splits, last = described.get("pretokenizers") or [described]
    if last["type"] != "ByteLevel" or last["add_prefix_space"]:
        return None
    match splits, last["use_regex"]:
        case _, True if all(step["type"] == "Digits" for step in splits):
            by_digit = any(step["individual_digits"] for step in splits[:1])
        case [{"pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}], False if pattern in PATTERNS:
            by_digit = pattern == PATTERNS[0]
        case _:
            return None
    by_digit = by_digit and not any(re.search("[0-9]{2}", token.content) for token in added)
    return re.compile(f"{_SPACE_CUT}|{_DIGIT_CUT}" if by_digit else _SPACE_CUT)


def slices(text: str, cuts: re.Pattern[str] | None) -> Iterator[str]:
    """A slice is long only where the text has no place for a cut."""
    start = 0
    for at in range(_SLICE_CHARS, len(text), _SLICE_CHARS):
        if cuts and (cut := cuts.search(text, at, at + _SLICE_CHARS)):
            yield text[start : cut.start()]
            start = cut.start()
    yield text[start:]
