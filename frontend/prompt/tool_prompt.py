"""Tells a model of its tools in the conversation, where its template would not."""

import json
from collections.abc import Iterable
from typing import Any

from kvrelay.frontend.chat_request import INSTRUCTORS, Message, text_of
from kvrelay.frontend.parsing.tools import CallStart, Tool, ToolFormat

_TOOLS = "# Tools\n\nYou can call these tools. Each has a name, a purpose, and a JSON schema of its arguments."
_CALLS = "To call a tool, write the call in this form. Its result comes in the next message."
_EXAMPLE = Tool("tool_name", {"type": "object", "properties": {"argument_name": {"type": "string"}}})


def with_tool_prompt(
    messages: list[Message], tools: list[dict[str, Any]], tool_format: ToolFormat | None
) -> list[Message]:
    text = f"{_TOOLS}\n<tools>\n{_listed(tools)}\n</tools>"
    if example := tool_format and _example(tool_format):
        text += f"\n\n{_CALLS}\n{example}"
    if messages and messages[0]["role"] in INSTRUCTORS:
        return [messages[0] | {"content": "\n\n".join(filter(None, [text_of(messages[0]), text]))}, *messages[1:]]
    return [{"role": "system", "content": text}, *messages]


def loading_notice(tools: Iterable[dict[str, Any]]) -> str:
    """Shows deferred tools in the message that loads them."""
    return f"You can now call these tools too:\n{listed}" if (listed := _listed(tools)) else ""


def _listed(tools: Iterable[dict[str, Any]]) -> str:
    return "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)


def _example(tool_format: ToolFormat) -> str | None:
    """None for a format whose `write_call` is not what its parser reads."""
    written = tool_format.write_call(_EXAMPLE.name, {"argument_name": "value"})
    parser = tool_format.parser([_EXAMPLE])
    return written if CallStart(_EXAMPLE.name) in parser.push(written) + parser.finish() else None
