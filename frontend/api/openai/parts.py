"""The parts of a message's content, in chat and in Responses. Gateways and SDKs mix the two APIs' names for them."""

from typing import Any

from kvrelay.frontend.api.fields.bodies import Replayed
from kvrelay.frontend.api.fields.image_parts import is_image, read_image_part
from kvrelay.frontend.ignored_fields import note_ignored, note_unknown
from kvrelay.frontend.prompt.media import stand_in

_TEXT = ("text", "input_text", "output_text", "refusal")
_KEYS = Replayed.bookkeeping | {"text", "signature", "closed"}
_REASONING = ("reasoning", "thinking", "reasoning_text", "summary_text")


def read_parts(content: Any, path: str, *, takes_images: bool = True) -> list[dict[str, Any]]:
    """Each has a `type` (text, reasoning, image or note) and a `text`. `path` is where such parts stand."""
    if not isinstance(content, str | list):
        raise ValueError("it must be a string or a list of parts")
    sent = enumerate(content if isinstance(content, list) else [content])
    parts = (_read_part(part, path, index, takes_images) for index, part in sent)
    return [part for part in parts if part["text"]]


def _read_part(part: Any, path: str, index: int, takes_images: bool) -> dict[str, Any]:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    if not isinstance(part, dict) or not isinstance(kind := part.get("type") or _implied_type(part), str):
        raise ValueError("each part must be an object with a type")
    if kind == "redacted_thinking":
        note_ignored(path + kind)
        return {"type": "text", "text": ""}
    if kind not in _TEXT and kind not in _REASONING:
        if takes_images and is_image(part, kind):
            return read_image_part(part, kind, path, index).as_part()
        return stand_in(kind, path, part)
    for key in sorted(part.keys() - _KEYS - {kind}):
        if part[key] is not None:
            (note_ignored if key in Replayed.ignored else note_unknown)(path + key)
    text = part.get(kind) or part.get("text") or ""
    if kind in _REASONING and isinstance(text, list):  # Mistral's.
        text = "".join(inner["text"] for inner in read_parts(text, path, takes_images=False))
    if not isinstance(text, str):
        raise ValueError(f"a {kind} part's text must be a string")
    return {"type": "text" if kind in _TEXT else "reasoning", "text": text}


def _implied_type(part: dict[str, Any]) -> str | None:
    return next((key for key in ("text", "image_url", "input_audio") if key in part), None)


def without_reasoning(parts: list[dict[str, Any]]) -> tuple[list[dict[str, Any]], str]:
    """The other parts, and the reasoning."""
    reasoning = "\n".join(part["text"] for part in parts if part["type"] == "reasoning")
    return [part for part in parts if part["type"] != "reasoning"], reasoning
