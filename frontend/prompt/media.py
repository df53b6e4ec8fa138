"""Replaces images, audio and files by notes. A client sends them again in every later request, so to refuse
one in history would end the conversation for good.
"""

import json
from typing import Any

from kvrelay.core.errors import InvalidRequestError
from kvrelay.frontend.chat_request import INSTRUCTORS, Message, text_of
from kvrelay.frontend.ignored_fields import is_strict, note_ignored, note_unknown

_KINDS = {
    "image": "image", "screenshot": "image", "audio": "audio", "video": "video", "file": "file", "document": "file",
    "upload": "file",
}  # fmt: skip
_MAX_SHOWN_CHARS = 4096  # Of a part of an unknown type. A longer one is likely to hold an encoded file.
_NOUNS = {"image": "An image", "audio": "Audio", "video": "A video", "file": "A file"}


def _kind_of(part_type: str) -> str | None:
    """The APIs' names for one kind differ only around a word: `image`, `image_url`, `input_image`."""
    return next((_KINDS[word] for word in part_type.split("_") if word in _KINDS), None)


def stand_in(part_type: str, path: str, part: Any = None) -> dict[str, str]:
    """What a message holds in place of a part that is not text. `path` is where such parts stand."""
    if kind := _kind_of(part_type):
        note_ignored(path + part_type)
        return {"type": kind, "text": f"[{_NOUNS[kind]} was left out here, because this model reads only text.]"}
    if len(text := json.dumps(part, ensure_ascii=False)) <= _MAX_SHOWN_CHARS and not is_strict():
        return {"type": "text", "text": text}
    note_unknown(path + part_type)
    return {"type": "text", "text": "[A part was left out here, because this model reads only text.]"}


def result_content(content: Any) -> Any:
    """A tool's result that its client made neither text nor parts is shown as JSON."""
    is_parts = isinstance(content, list) and all(isinstance(part, dict) and "type" in part for part in content)
    return content if is_parts or isinstance(content, str | None) else json.dumps(content, ensure_ascii=False)


def as_notes(messages: list[Message], model: str) -> list[Message]:
    """Refuses only an image that the user has just sent, in words after which Claude Code goes on without it."""
    turns = [message for message in messages if message["role"] not in INSTRUCTORS][-2:]
    # Agents attach a tool's image in a user's message of their own, directly after the result.
    is_users = [turn["role"] for turn in turns] != ["tool", "user"] and turns and turns[-1]["role"] == "user"
    if is_users and "image" in _kinds_in(turns[-1]):
        raise InvalidRequestError(f"{model} does not support image input.", param="messages")
    return [message | {"content": text_of(message)} if _kinds_in(message) else message for message in messages]


def _kinds_in(message: Message) -> list[str]:
    content = message.get("content")
    return [part["type"] for part in content if part["type"] != "text"] if isinstance(content, list) else []
