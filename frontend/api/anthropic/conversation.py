"""Anthropic's turns and blocks, as the conversation that every API shares."""

from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Any

from kvrelay.frontend.api.anthropic import blocks
from kvrelay.frontend.api.anthropic.signatures import reasoning_in
from kvrelay.frontend.api.anthropic.tools import Toolset
from kvrelay.frontend.chat_request import Message, reasoning_keys
from kvrelay.frontend.prompt.media import SentImage

_Block = blocks.Block | blocks.ToolReference


def to_messages(system: list[blocks.Text], turns: list[blocks.Turn], tools: Toolset) -> list[Message]:
    """Also updates `tools` with the tools that the turns load or remove."""
    messages: list[Message] = [{"role": "system", "content": text}] if (text := _content(system, tools)) else []
    last_user = max((at for at, turn in enumerate(turns) if turn.role == "user"), default=0)
    for at, turn in enumerate(turns):
        _name_images(turn.content, f"messages[{at}].content", may_be_new=at == last_user)
    shown = (turn for at, turn in enumerate(turns) if turn.clear_at == "never" or at >= last_user)
    # In this API, neighbours with one role are one turn.
    for role, run in groupby(shown, key=lambda turn: turn.role):
        content = [block for turn in run for block in turn.content]
        if role == "user":
            messages += _user(content, tools)
        elif role == "assistant":
            messages.append(_assistant(content, tools))
        elif text := _content(content, tools):
            messages.append({"role": role, "content": text})
    return messages


def _name_images(content: Iterable[_Block], param: str, *, may_be_new: bool) -> None:
    """Once neighbours are one turn, it can no longer be seen which of them the user has just sent."""
    for at, block in enumerate(content):
        match block:
            case blocks.Image():
                block.source.param, block.source.may_be_new = f"{param}[{at}]", may_be_new
            case blocks.ToolResult():
                _name_images(block.content, f"{param}[{at}].content", may_be_new=False)
            case blocks.Document():
                _name_images(block.source.content, f"{param}[{at}].source.content", may_be_new=may_be_new)


def _user(content: list[blocks.Block], tools: Toolset) -> Iterator[Message]:
    results = [block for block in content if isinstance(block, blocks.ToolResult)]
    for result in results:
        failed = result.is_error or result.status == "failed"
        message = {"role": "tool", "content": _content(result.content, tools, "Error: " if failed else "")}
        yield message | ({"tool_call_id": result.tool_use_id} if result.tool_use_id else {})
    if (said := _content(content, tools)) or not results:
        yield {"role": "user", "content": said}


def _assistant(content: list[blocks.Block], tools: Toolset) -> Message:
    message: Message = {"role": "assistant", "content": _content(content, tools)}
    thoughts = (b.thinking or reasoning_in(b.signature) for b in content if isinstance(b, blocks.Thinking))
    message |= reasoning_keys(_lines(thoughts))
    if calls := [block for block in content if isinstance(block, blocks.ToolUse)]:
        message["tool_calls"] = [
            ({"id": call.id} if call.id else {})
            | {"type": "function", "function": {"name": call.name, "arguments": call.input}}
            for call in calls
        ]
    return message


def _content(content: Iterable[_Block], tools: Toolset, prefix: str = "") -> str | list[dict[str, Any]]:
    """Its texts as lines, and as parts only if images stand among them."""
    parts: list[dict[str, Any]] = []
    lines: list[str] = []
    for piece in _pieces(content, tools):
        if isinstance(piece, SentImage):
            parts += [{"type": "text", "text": prefix + _lines(lines)}, piece.as_part()]
            prefix, lines = "", []
        else:
            lines.append(piece)
    rest = prefix + _lines(lines)
    return [part for part in (*parts, {"type": "text", "text": rest}) if part["text"]] if parts else rest


def _pieces(content: Iterable[_Block], tools: Toolset) -> Iterator[str | SentImage]:
    for block in content:
        if isinstance(block, blocks.Image):
            yield block.source
        elif isinstance(block, blocks.Document):
            yield from (block.title, block.context, block.source.data, *_pieces(block.source.content, tools))
        else:
            yield _text_of(block, tools)


def _text_of(block: _Block, tools: Toolset) -> str:
    match block:
        case blocks.Text():
            return block.text
        case blocks.Compaction():
            return block.content
        case blocks.SearchResult():
            return _lines([block.title, block.source, *(text.text for text in block.content)])
        case blocks.ToolReference():
            return tools.load(block.tool_name)
        case blocks.ToolChange(type="tool_removal"):
            return tools.remove(block.tool.name)
        case blocks.ToolChange():
            return tools.add(block.tool.definition) if block.tool.definition else tools.load(block.tool.name)
    return ""


def _lines(texts: Iterable[str]) -> str:
    return "\n".join(filter(None, texts))
