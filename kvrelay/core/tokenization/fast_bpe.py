"""Encodes with `fastokens`, which gives the ids of `tokenizers` several times as fast on byte-level BPE."""

import os
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import fastokens

_SAMPLE = "It's 2048 o'clock,  isn't it?\r\n\n\tdef f(x):  # 潮水 e\u0301 ✓ "


def fast_encoder(backend: Any) -> Callable[[str], list[int] | None] | None:
    """None for a `tokenizers.Tokenizer` that it cannot stand in for. The encoder returns None for a text it refuses."""
    os.environ.setdefault("FASTOKENS_BPE_THREADS", "1")  # As with `tokenizers`, one request takes one core.
    try:
        fast = fastokens.Tokenizer.from_json_str(backend.to_str())
    except ValueError:
        return None

    def encode(text: str) -> list[int] | None:
        with suppress(ValueError):  # Its regex engine runs out of stack on a million blanks in a row.
            ids: list[int] = fast.encode(text, add_special_tokens=False).ids
            return ids
        return None

    sample = _SAMPLE + " a ".join(token.content for token in backend.get_added_tokens_decoder().values())
    return encode if encode(sample) == backend.encode(sample, add_special_tokens=False).ids else None
