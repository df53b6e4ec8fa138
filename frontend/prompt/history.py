"""Checks and clean-ups of a conversation's history that apply to every API and every model."""

import re
from itertools import groupby

from kvrelay.core.errors import InvalidRequestError
from kvrelay.frontend.chat_request import INSTRUCTORS, MAX_MESSAGES, MAX_TOOLS, Message, reasoning_keys, text_of
from kvrelay.frontend.output.events import Delta
from kvrelay.frontend.parsing.reasoning import ReasoningParser, ReasoningState

# It ends with its last field and not with the line, since gateways join it to the prompt with anything or nothing.
_BILLING = re.compile(r"\s*x-anthropic-billing-header:(?:[ \t]*[\w.-]+=[^;\s]*;?)*+\s*", re.IGNORECASE)


def check_size(messages: list[Message]) -> None:
    if len(messages) > MAX_MESSAGES:
        raise InvalidRequestError(
            f"The conversation has {len(messages)} messages and tool results, and the limit is {MAX_MESSAGES}.",
            param="messages",
        )
    if any(len(message.get("tool_calls", ())) > MAX_TOOLS for message in messages):
        raise InvalidRequestError(f"A message has more than {MAX_TOOLS} tool calls.", param="messages")


def without_billing_line(messages: list[Message]) -> list[Message]:
    """Claude Code begins its system prompt with a line that differs in every request, so no prefix would match."""
    kept = []
    for message in messages:
        if message["role"] in INSTRUCTORS and (line := _BILLING.match(text := text_of(message))):
            if rest := text[line.end() :]:
                kept.append(message | {"content": rest})
        else:
            kept.append(message)
    return kept


def with_results_beside_calls(messages: list[Message]) -> list[Message]:
    """An instruction that came between calls and their results follows the results, as no model expects it there."""
    ordered: list[Message] = []
    for _, run in groupby(messages, key=lambda message: message["role"] in ("user", "assistant")):
        follows_calls = bool(ordered and ordered[-1].get("tool_calls"))
        ordered += sorted(run, key=lambda message: follows_calls and message["role"] != "tool")
    return ordered


def with_reasoning_separated(
    messages: list[Message], parser: ReasoningParser | None, *, may_start_inside: bool
) -> list[Message]:
    """Splits a reply that was returned with markup that a template could not take back: that of its channels, or a
    closer whose opener was in the prompt.
    """
    if parser is None or not (may_start_inside or _has_channels(parser)):
        return messages
    return [_separated(it, parser, may_start_inside) if it["role"] == "assistant" else it for it in messages]


def _has_channels(parser: ReasoningParser) -> bool:
    return parser.splitter.always_runs and bool(parser.other_markers)


def _separated(message: Message, parser: ReasoningParser, may_start_inside: bool) -> Message:
    text = text_of(message)
    if _has_channels(parser):
        is_closed = may_start_inside and (parser.end in text or text.endswith(parser.markers))
        is_unseparated = is_closed or text.lstrip().startswith(parser.markers)
    else:
        is_unseparated = parser.end in text and parser.start not in text
    if "reasoning_content" in message or not is_unseparated:
        return message
    # If the prompt opened the reasoning, its closer is the first marker.
    inside = parser.end in text and not any(marker in text.partition(parser.end)[0] for marker in parser.markers)
    splitter = parser.splitter(parser, ReasoningState(on=True, inside=inside), with_tools=False)
    reply = Delta(0, [*splitter.push(text), *splitter.finish()], [])
    return message | {"content": reply.text} | reasoning_keys(reply.reasoning)
