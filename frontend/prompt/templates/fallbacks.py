"""Ever plainer forms of a request, for a template that fails on what the messages or the tools hold.

A client cannot mend its history, so a refusal would end the conversation for good.
"""

from collections.abc import Iterator
from typing import Any

from kvrelay.frontend.chat_request import Message
from kvrelay.frontend.parsing.plain_calls import PLAIN_JSON
from kvrelay.frontend.prompt.templates.hidden_text import masked_markers
from kvrelay.frontend.prompt.templates.results import with_calls_as_text, with_result_as_text
from kvrelay.frontend.prompt.templates.tools.fitting import described_only

_TEXTS = ("content", "reasoning_content", "reasoning")


def attempts(
    messages: list[Message], tools: list[dict[str, Any]]
) -> Iterator[tuple[list[Message], list[dict[str, Any]]]]:
    yield messages, tools
    messages = list(map(_masked, messages))
    yield messages, tools
    as_text = [with_result_as_text(with_calls_as_text(message, PLAIN_JSON)) for message in messages]
    yield as_text, tools
    if tools:
        tools = list(map(described_only, tools))
        yield messages, tools
        yield as_text, tools


def _masked(message: Message) -> Message:
    return message | {name: masked_markers(message[name]) for name in _TEXTS if name in message}
