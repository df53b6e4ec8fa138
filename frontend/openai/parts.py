"""The parts of a message's content, in chat and in Responses. Gateways and SDKs mix the two APIs' names for them."""

from typing import Any

from kvrelay.frontend.ignored import note_ignored
from kvrelay.frontend.media import stand_in

_TEXT = ("text", "input_text", "output_text", "refusal")
_REASONING = ("reasoning", "thinking", "reasoning_text", "summary_text")


def read_part(part: Any, path: str) -> dict[str, str]:
    """Its `type` (text, reasoning or a kind of media) and its `text`. `path` is where such parts stand."""
    if isinstance(part, str):
        return {"type": "text", "text": part}
    if not isinstance(part, dict) or not isinstance(kind := part.get("type") or next(iter(part), "text"), str):
        raise ValueError("each part must be an object with a type")
    if "text" in part and not part.get("type"):
        kind = "text"
    if kind == "redacted_thinking":
        note_ignored(path + kind)
        return {"type": "text", "text": ""}
    if kind not in _TEXT and kind not in _REASONING:
        return stand_in(kind, path)
    text = part.get(kind) or part.get("text") or ""
    if kind in _REASONING and isinstance(text, list):  # Mistral's.
        text = "".join(read_part(inner, path)["text"] for inner in text)
    if not isinstance(text, str):
        raise ValueError(f"a {kind} part's text must be a string")
    return {"type": "text" if kind in _TEXT else "reasoning", "text": text}


def without_reasoning(parts: list[dict[str, str]]) -> tuple[list[dict[str, str]], str]:
    """The other parts, and the reasoning."""
    reasoning = "\n".join(part["text"] for part in parts if part["type"] == "reasoning")
    return [part for part in parts if part["type"] != "reasoning"], reasoning
