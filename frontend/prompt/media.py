"""The parts of a conversation that are not text. What the model is not shown becomes a note.

A client sends them again in every later request, so to refuse one in history would end the conversation for good.
"""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from kvrelay.core.errors import InvalidRequestError
from kvrelay.frontend.chat_request import INSTRUCTORS, ChatRequest, Message, text_of
from kvrelay.frontend.ignored_fields import is_strict, note_ignored, note_unknown
from kvrelay.frontend.prompt.templates.image_tags import TAG

_KINDS = {
    "image": "image", "screenshot": "image", "audio": "audio", "video": "video", "file": "file", "document": "file",
    "upload": "file",
}  # fmt: skip
_MAX_SHOWN_CHARS = 4096  # Of a part of an unknown type. A longer one is likely to hold an encoded file.
_NOUNS = {"image": "An image", "audio": "Audio", "video": "A video", "file": "A file"}

# In place of an image.
TEXT_ONLY = "[An image was left out here, because this model reads only text.]"
UNREADABLE = "[An image was left out here, because it could not be read.]"
CROWDED_OUT = "[An image was left out here, to make room for later ones.]"


@dataclass(slots=True, eq=False)
class SentImage:
    """An image part, as the client sent it. Nothing of it is read until it is known to be needed."""

    listed_as: str  # Among the ignored fields.
    source: str = ""  # Base64, a data URL, or a URL.
    fault: str = ""  # Why it has no source.
    index: int = 0  # Among its message's parts.
    param: str = ""  # Its place in the body, such as `messages[2].content[1]`.
    ignored: list[str] = field(default_factory=list)  # Its fields that have no effect on an image that is shown.
    unknown: list[str] = field(default_factory=list)
    may_be_new: bool = True  # False where only its API can tell that the user has not just sent it.

    def as_part(self) -> dict[str, Any]:
        return {"type": "image", "text": TEXT_ONLY, "image": self}


def refusal(param: str, cause: str) -> InvalidRequestError:
    return InvalidRequestError(f"{param}: {cause}", param=param)


def kind_of(part_type: str) -> str | None:
    """The APIs' names for one kind differ only around a word: `image`, `image_url`, `input_image`."""
    return next((_KINDS[word] for word in part_type.split("_") if word in _KINDS), None)


def stand_in(part_type: str, path: str, part: Any = None) -> dict[str, Any]:
    """What a message holds in place of a part that no model is shown. `path` is where such parts stand."""
    if kind := kind_of(part_type):
        note_ignored(path + part_type)
        return {"type": "note", "text": f"[{_NOUNS[kind]} was left out here, because this model cannot read it.]"}
    if len(text := json.dumps(part, ensure_ascii=False)) <= _MAX_SHOWN_CHARS and not is_strict():
        return {"type": "text", "text": text}
    note_unknown(path + part_type)
    return {"type": "text", "text": "[A part was left out here, because this model cannot read it.]"}


def name_images(parts: Iterable[dict[str, Any]], param: str) -> None:
    """`param` is the place of the list that the parts were read from."""
    for image in (part["image"] for part in parts if part["type"] == "image"):
        image.param = f"{param}[{image.index}]"


def media_in(messages: Iterable[Message]) -> list[dict[str, Any]]:
    lists = (content for message in messages if isinstance(content := message.get("content"), list))
    return [part for parts in lists for part in parts if part["type"] != "text"]


def new_images(chat: ChatRequest) -> list[SentImage]:
    """Those that the user has just sent, and can send in another way if they are refused."""
    is_prefilled = chat.continue_final_message and chat.messages[-1]["role"] == "assistant"
    messages = chat.messages[:-1] if is_prefilled else chat.messages
    turns = [message for message in messages if message["role"] not in INSTRUCTORS][-2:]
    # Agents attach a tool's image in a user's message of their own, directly after the result.
    if not turns or turns[-1]["role"] != "user" or turns[0]["role"] == "tool":
        return []
    return [part["image"] for part in media_in(turns[-1:]) if "image" in part and part["image"].may_be_new]


def as_text(messages: list[Message], texts: Mapping[SentImage, str]) -> list[Message]:
    """With only text parts. `texts` has each image's tag or note."""

    def converted(message: Message) -> Message:
        own = [texts[part["image"]] if "image" in part else part["text"] for part in message["content"]]
        message = message | {"content": [{"type": "text", "text": text} for text in own]}
        return message if any(map(TAG.fullmatch, own)) else message | {"content": text_of(message)}

    return [converted(message) if media_in([message]) else message for message in messages]
