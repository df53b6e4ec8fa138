"""The items of a request's `input`, as the conversation that every API shares."""

from collections.abc import Iterable
from itertools import groupby
from typing import Any

from kvrelay.frontend.api.openai.parts import without_reasoning
from kvrelay.frontend.api.openai.responses.items import (
    CallItem,
    Item,
    LeftOutItem,
    MessageItem,
    OutputItem,
    ReasoningItem,
    ToolsItem,
)
from kvrelay.frontend.api.openai.responses.toolset import Toolset, flat_name
from kvrelay.frontend.chat_request import CUSTOM_ARGUMENT, Message, reasoning_keys


def to_messages(items: Iterable[Item], tools: Toolset) -> list[Message]:
    """The reasoning, text and calls of one reply become one message. Tools that items load are added to `tools`."""
    messages: list[Message] = []
    has_begun = False
    for from_model, run in groupby((item for item in items if not isinstance(item, LeftOutItem)), _is_from_model):
        if from_model:
            messages += _assistant_turn(list(run))
            has_begun = True
            continue
        for item in run:
            if isinstance(item, OutputItem):
                tool = flat_name(item.namespace, item.name or "")
                messages.append(_result(_content(item.output), item.call_id, tool))
            elif isinstance(item, ToolsItem):
                notice = tools.load(item.tools, at_start=not has_begun)
                if item.is_result:
                    messages.append(_result(notice or "No further tools were found.", item.call_id, "tool_search"))
                elif notice:
                    messages.append({"role": "system", "content": notice})
            elif isinstance(item, MessageItem) and (item.content or item.role == "user"):
                messages.append({"role": item.role, "content": _content(item.content)})
    return messages


def _is_from_model(item: Item) -> bool:
    return item.role == "assistant" if isinstance(item, MessageItem) else isinstance(item, ReasoningItem | CallItem)


def _assistant_turn(items: list[Item]) -> list[Message]:
    """One message, or none if the items hold nothing that the model could read."""
    parts, inline = without_reasoning([part for it in items if isinstance(it, MessageItem) for part in it.content])
    thoughts = [part["text"] for it in items if isinstance(it, ReasoningItem) for part in it.content or it.summary]
    calls = [_call(item) for item in items if isinstance(item, CallItem)]
    reasoning = "\n".join(thoughts) or inline
    message = {"role": "assistant", "content": _content(parts), **reasoning_keys(reasoning)}
    if calls:
        message["tool_calls"] = calls
    return [message] if parts or reasoning or calls else []


def _call(item: CallItem) -> dict[str, Any]:
    arguments = {CUSTOM_ARGUMENT: item.input} if item.type == "custom_tool_call" else item.arguments
    named = {"id": call_id} if (call_id := item.call_id or item.id) else {}
    function = {"name": flat_name(item.namespace, item.name), "arguments": arguments}
    return named | {"type": "function", "function": function}


def _result(content: str | list[dict[str, Any]], call_id: str | None, tool: str) -> Message:
    paired = {"tool_call_id": call_id} if call_id else {"tool": tool} if tool else {}
    return {"role": "tool", "content": content} | paired


def _content(parts: list[dict[str, Any]]) -> str | list[dict[str, Any]]:
    return parts if parts[1:] or any(part["type"] != "text" for part in parts) else "".join(it["text"] for it in parts)
