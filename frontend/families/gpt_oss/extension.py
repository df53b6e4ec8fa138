"""Fits OpenAI's conversations to Harmony, and puts constraints in the right channel."""

from typing import Any

from kvrelay.core.config import ServeConfig
from kvrelay.frontend.chat_request import ChatRequest, Message, text_of
from kvrelay.frontend.constraints import Constraint, Series, Until, optional
from kvrelay.frontend.extensions import Placement, ServingExtension
from kvrelay.frontend.families.gpt_oss.reasoning import HARMONY

_INSTRUCTORS = ("system", "developer")


class _GptOss(ServingExtension):
    name = "gpt_oss"
    model_types = ("gpt_oss",)
    reasoning_parsers = (HARMONY.name,)
    stop_tokens = ("<|return|>", "<|call|>")

    def preprocess(self, request: ChatRequest, config: ServeConfig) -> None:
        # The template reads instructions only from the first message, and drops any others.
        instructions = [text_of(m) for m in request.messages if m["role"] in _INSTRUCTORS and "tools" not in m]
        turns = [_with_thinking(m) for m in request.messages if m["role"] not in _INSTRUCTORS or "tools" in m]
        first = [{"role": "system", "content": "\n\n".join(instructions)}] if instructions else []
        request.messages = first + _one_call_a_turn(turns)

    def dump_tools(self, request: ChatRequest) -> list[dict[str, Any]]:
        """The template cannot do without a description."""
        return [
            tool | {"function": tool["function"] | {"description": tool["function"].get("description") or ""}}
            for tool in super().dump_tools(request)
        ]

    def place_constraint(self, placement: Placement) -> Constraint | None:
        if placement.kind == "text_or_calls":
            return None
        others = tuple(marker for marker in HARMONY.other_markers if marker != HARMONY.end)
        body = Series(Until(HARMONY.end, forbidden=others), "<|start|>assistant")
        analysis = body if placement.state.inside else optional(Series(HARMONY.start, body))
        return Series(analysis, "" if placement.kind == "calls" else "<|channel|>final<|message|>", placement.content)


def _with_thinking(message: Message) -> Message:
    """The template reads `thinking`, and refuses it beside a call's content."""
    if "reasoning_content" in message and not (message.get("tool_calls") and text_of(message)):
        return message | {"thinking": message["reasoning_content"]}
    return message


def _one_call_a_turn(messages: list[Message]) -> list[Message]:
    """Harmony has no parallel calls, and its template drops all but the first. Each gets a turn, then its result."""
    turns: list[Message] = []
    index = 0
    while index < len(messages):
        message, index = messages[index], index + 1
        if len(calls := message.get("tool_calls", ())) <= 1:
            turns.append(message)
            continue
        results = []
        while index < len(messages) and messages[index]["role"] == "tool":
            results.append(messages[index])
            index += 1
        order = {call.get("id"): at for at, call in enumerate(calls)}
        results.sort(key=lambda result: order.get(result.get("tool_call_id"), len(calls)))
        for at, call in enumerate(calls):
            turns += [(message if at == 0 else {"role": "assistant"}) | {"tool_calls": [call]}, *results[at : at + 1]]
        turns += results[len(calls) :]
    return turns


EXTENSION = _GptOss()
