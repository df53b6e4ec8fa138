"""Anthropic's turns and blocks, as the conversation that every API shares."""

from collections.abc import Iterable, Iterator
from itertools import groupby

from kvrelay.frontend.api.anthropic import blocks
from kvrelay.frontend.api.anthropic.signatures import reasoning_in
from kvrelay.frontend.api.anthropic.tools import Toolset
from kvrelay.frontend.chat_request import Message, reasoning_keys


def to_messages(system: list[blocks.Text], turns: list[blocks.Turn], tools: Toolset) -> list[Message]:
    """Also updates `tools` with the tools that the turns load or remove."""
    messages: list[Message] = [{"role": "system", "content": text}] if (text := _text(system, tools)) else []
    last_user = max((at for at, turn in enumerate(turns) if turn.role == "user"), default=0)
    shown = (turn for at, turn in enumerate(turns) if turn.clear_at == "never" or at >= last_user)
    # In this API, neighbours with one role are one turn.
    for role, run in groupby(shown, key=lambda turn: turn.role):
        neighbours = list(run)
        content = [block for turn in neighbours for block in turn.content]
        if role == "user":
            has_image = any(isinstance(block, blocks.Image) for block in neighbours[-1].content)
            messages += _user(content, tools, "image" if has_image else None)
        elif role == "assistant":
            messages.append(_assistant(content, tools))
        elif text := _text(content, tools):
            messages.append({"role": role, "content": text})
    return messages


def _user(content: list[blocks.Block], tools: Toolset, media: str | None) -> Iterator[Message]:
    """`media` is the kind of media in the last of the merged turns, if it has any."""
    results = [block for block in content if isinstance(block, blocks.ToolResult)]
    for result in results:
        failed = result.is_error or result.status == "failed"
        message = {"role": "tool", "content": ("Error: " if failed else "") + _text(result.content, tools)}
        yield message | ({"tool_call_id": result.tool_use_id} if result.tool_use_id else {})
    if (text := _text(content, tools)) or not results:
        yield {"role": "user", "content": [{"type": media, "text": text}] if media else text}


def _assistant(content: list[blocks.Block], tools: Toolset) -> Message:
    message: Message = {"role": "assistant", "content": _text(content, tools)}
    thoughts = (b.thinking or reasoning_in(b.signature) for b in content if isinstance(b, blocks.Thinking))
    message |= reasoning_keys(_lines(thoughts))
    if calls := [block for block in content if isinstance(block, blocks.ToolUse)]:
        message["tool_calls"] = [
            ({"id": call.id} if call.id else {})
            | {"type": "function", "function": {"name": call.name, "arguments": call.input}}
            for call in calls
        ]
    return message


def _text(content: Iterable[blocks.Block | blocks.ToolReference], tools: Toolset) -> str:
    return _lines(_text_of(block, tools) for block in content)


def _text_of(block: blocks.Block | blocks.ToolReference, tools: Toolset) -> str:
    match block:
        case blocks.Text() | blocks.Image():
            return block.text
        case blocks.Compaction():
            return block.content
        case blocks.Document():
            return _lines([block.title, block.context, block.source.data, _text(block.source.content, tools)])
        case blocks.SearchResult():
            return _lines([block.title, block.source, _text(block.content, tools)])
        case blocks.ToolReference():
            return tools.load(block.tool_name)
        case blocks.ToolChange(type="tool_removal"):
            return tools.remove(block.tool.name)
        case blocks.ToolChange():
            return tools.add(block.tool.definition) if block.tool.definition else tools.load(block.tool.name)
    return ""


def _lines(texts: Iterable[str]) -> str:
    return "\n".join(filter(None, texts))
