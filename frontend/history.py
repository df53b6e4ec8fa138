"""What is done to every conversation, whichever API brought it and whichever model will read it."""

import re
from itertools import groupby

from kvrelay.core.errors import InvalidRequestError
from kvrelay.frontend.chat_request import INSTRUCTORS, MAX_MESSAGES, MAX_TOOLS, Message, text_of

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
