"""Gets text past a template that would skip or refuse it, by a character that is taken out of the prompt again."""

from typing import Any

# A lone surrogate, which no request can hold. Taking it out therefore never joins two parts of a client's text.
MASK = "\udfff"


def masked_markers(value: Any) -> Any:
    """A copy of a message's content, in which a template finds no markers."""
    if isinstance(value, str):
        return value.replace("<", "<" + MASK).replace("[", "[" + MASK)
    if isinstance(value, list):
        return [{name: masked_markers(text) for name, text in part.items()} for part in value]
    return value


def unmasked(text: str) -> str:
    return text.replace(MASK, "")
