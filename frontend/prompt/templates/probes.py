"""Small conversations for finding out what a template can render."""

from typing import Any

from kvrelay.frontend.chat_request import Message

TOOL = {
    "type": "function",
    "function": {
        "name": "f",
        "description": "x",
        "parameters": {"type": "object", "properties": {"key": {"type": "string", "description": "x"}}},
    },
}


def sample(shape: str) -> tuple[list[Message], list[str]]:
    """The messages, and the marks that a whole rendering of them holds in order. A word of `shape` is one turn."""
    messages: list[Message] = []
    marks: list[str] = []
    unanswered: list[str] = []

    def mark() -> str:
        marks.append(f"MARK{len(marks)}")
        return marks[-1]

    def call(call_id: str, value: str) -> dict[str, Any]:
        unanswered.append(call_id)
        return {"id": call_id, "type": "function", "function": {"name": "f", "arguments": {"key": value}}}

    for word in shape.split():
        match word:
            case "empty":
                turn: Message = {"role": "assistant", "content": ""}
            case "call" | "call_with_long_id":
                turn = {"role": "assistant", "tool_calls": [call("1" * (9 if word == "call" else 29), "x")]}
            case "marked_call":
                turn = {"role": "assistant", "tool_calls": [call("1" * 9, mark())]}
            case "text_and_call":
                turn = {"role": "assistant", "content": mark(), "tool_calls": [call("1" * 9, mark())]}
            case "two_calls":
                turn = {"role": "assistant", "tool_calls": [call(digit * 9, mark()) for digit in "12"]}
            case "tool":
                turn = {"role": "tool", "content": mark(), "tool_call_id": unanswered.pop(0) if unanswered else "1" * 9}
            case role:
                turn = {"role": role, "content": mark()}
        messages.append(turn)
    return messages, marks


def in_order(marks: list[str], text: str) -> bool:
    places = [text.find(mark) for mark in marks]
    return -1 not in places and places == sorted(places)
