"""Anthropic's turns and blocks, as the conversation that every API shares."""

from collections.abc import Iterable, Iterator
from itertools import groupby

from kvrelay.frontend.anthropic import blocks
from kvrelay.frontend.anthropic.signatures import reasoning_in
from kvrelay.frontend.chat_request import Message


def to_messages(system: list[blocks.Text], turns: list[blocks.Turn]) -> list[Message]:
    messages: list[Message] = [{"role": "system", "content": text}] if (text := _text(system)) else []
    last_user = max((at for at, turn in enumerate(turns) if turn.role == "user"), default=0)
    shown = (turn for at, turn in enumerate(turns) if turn.clear_at == "never" or at >= last_user)
    # In this API, neighbours with one role are one turn.
    for role, run in groupby(shown, key=lambda turn: turn.role):
        content = [block for turn in run for block in turn.content]
        if role == "user":
            messages += _user(content)
        elif role == "assistant":
            messages.append(_assistant(content))
        elif text := _text(content):
            messages.append({"role": role, "content": text})
    return messages


def _user(content: list[blocks.Block]) -> Iterator[Message]:
    results = [block for block in content if isinstance(block, blocks.ToolResult)]
    for result in results:
        failed = result.is_error or result.status == "failed"
        message = {"role": "tool", "content": ("Error: " if failed else "") + _text(result.content)}
        yield message | ({"tool_call_id": result.tool_use_id} if result.tool_use_id else {})
    if (text := _text(content)) or not results:
        yield {"role": "user", "content": text}


def _assistant(content: list[blocks.Block]) -> Message:
    message: Message = {"role": "assistant", "content": _text(content)}
    thoughts = (b.thinking or reasoning_in(b.signature) for b in content if isinstance(b, blocks.Thinking))
    if reasoning := _lines(thoughts):
        message |= {"reasoning_content": reasoning, "reasoning": reasoning}
    if calls := [block for block in content if isinstance(block, blocks.ToolUse)]:
        message["tool_calls"] = [
            ({"id": call.id} if call.id else {})
            | {"type": "function", "function": {"name": call.name, "arguments": call.input}}
            for call in calls
        ]
    return message


def _text(content: Iterable[blocks.Block | blocks.ToolReference]) -> str:
    return _lines(map(_text_of, content))


def _text_of(block: blocks.Block | blocks.ToolReference) -> str:
    match block:
        case blocks.Text():
            return block.text
        case blocks.Compaction():
            return block.content
        case blocks.Document():
            return _lines([block.title, block.context, block.source.data, _text(block.source.content)])
        case blocks.SearchResult():
            return _lines([block.title, block.source, _text(block.content)])
        case blocks.ToolReference():
            return f"The tool {block.tool_name} is available."
    return ""


def _lines(texts: Iterable[str]) -> str:
    return "\n".join(filter(None, texts))
