"""Finds the prefixes of a chat's prompt that later prompts are likely to begin with.

A model with windows or recurrent state can resume only where a worker has kept its state, so the frontend marks two
places. Another conversation shares the system prompt and the tools. A next turn shares all before the generation
prompt, as many templates write a finished reply in another way than it was begun.

Both are found with no knowledge of the template: the prompt is compared with that of a *probe*, which has the same
instructions and settings, and one short message in place of the conversation.
"""

from collections.abc import Iterable
from copy import deepcopy
from dataclasses import replace
from itertools import takewhile
from operator import eq

from kvrelay.frontend.chat_request import INSTRUCTORS, ChatRequest

_UNLIKELY_TEXT = "¤"


def probe_for(request: ChatRequest) -> ChatRequest:
    """Call it before the request is rendered, which changes it."""
    instructions = takewhile(lambda message: message["role"] in INSTRUCTORS, request.messages)
    messages = [*instructions, {"role": "user", "content": _UNLIKELY_TEXT}]
    return deepcopy(replace(request, messages=messages, continue_final_message=False))


def resume_marks(prompt: list[int], probe: list[int]) -> list[int]:
    return [_common_length(prompt, probe), len(prompt) - _common_length(reversed(prompt), reversed(probe))]


def _common_length(first: Iterable[int], second: Iterable[int]) -> int:
    return sum(takewhile(bool, map(eq, first, second)))
