"""Keeps each image at its own place in the prompt, however the messages are joined, moved or rewritten.

Until the prompt is tokenised, an image is a *tag* in its message's text, which holds its number. A template that takes
image parts gets one before each tag. What it writes for that part, its *marker*, is taken out again, so the tag alone
says where the image stands.
"""

import re
import secrets
from collections.abc import Callable
from functools import cache
from typing import Any

from kvrelay.frontend.chat_request import ImageMarker, Message

# Signs that JSON, trimming and a change of case leave alone. They are random, so no client's text holds them.
_SIGNS = "~" + "".join(secrets.choice("$*+=@^") for _ in range(20))
TAG = re.compile(f"({re.escape(_SIGNS)}[0-9]+~)")

_Parts = list[dict[str, Any]]
_IMAGE = {"type": "image"}


def image_tag(number: int) -> str:
    return f"{_SIGNS}{number}~"


def _text(text: str) -> dict[str, Any]:
    return {"type": "text", "text": text}


class ImageParts:
    """How one template shows images. `render` gives the prompt for a message with that role and content, or ""."""

    def __init__(self, render: Callable[[str, _Parts], str], usual: ImageMarker) -> None:
        self._render = render
        written = render("user", [_text("BEFORE"), _IMAGE, _text("AFTER")]).partition("BEFORE")[2].partition("AFTER")[0]
        self.marker = written if written.count(usual.placeholder) == 1 else usual.text
        self._takes_parts = cache(self._takes_parts_in)

    def fit(self, message: Message) -> Message:
        """With an image part before each tag, if the template reads those in this role."""
        content = message.get("content") or ""
        parts = content if isinstance(content, list) else [_text(content)]
        if not any(_SIGNS in part.get("text", "") for part in parts) or not self._takes_parts(message["role"]):
            return message
        return message | {"content": [new for part in parts for new in _with_image_parts(part)]}

    def without_markers(self, prompt: str) -> str:
        return prompt.replace(self.marker + _SIGNS, _SIGNS)

    def _takes_parts_in(self, role: str) -> bool:
        """Whether it writes the marker directly before a tag, and writes nothing else in another way for the tag."""
        tag = image_tag(0)
        for before, after in (([_text("x")], []), ([], [_text("x")])):
            tagged = self._render(role, [*before, _IMAGE, _text(tag), *after])
            if self.marker + tag not in tagged or tagged.replace(tag, "") != self._render(
                role, [*before, _IMAGE, *after]
            ):
                return False
        return True


def _with_image_parts(part: dict[str, Any]) -> _Parts:
    if _SIGNS not in part.get("text", ""):
        return [part]
    pieces = enumerate(TAG.split(part["text"]))
    return [new for at, text in pieces if text for new in ([_IMAGE, _text(text)] if at % 2 else [_text(text)])]
