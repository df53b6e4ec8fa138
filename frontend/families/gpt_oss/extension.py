"""Fits OpenAI's conversations to Harmony, and puts constraints in the right channel."""

import json
from typing import Any

from kvrelay.core.config import ServeConfig
from kvrelay.frontend.chat_request import ChatRequest, Message, text_of
from kvrelay.frontend.constraints import Constraint, Series, Until, optional
from kvrelay.frontend.extensions import Placement, ServingExtension
from kvrelay.frontend.families.gpt_oss.reasoning import HARMONY


class _GptOss(ServingExtension):
    name = "gpt_oss"
    model_types = ("gpt_oss",)
    reasoning_parsers = (HARMONY.name,)
    stop_tokens = ("<|return|>", "<|call|>")

    def preprocess(self, request: ChatRequest, config: ServeConfig) -> None:
        request.messages = list(map(_with_thinking, request.messages))

    def dump_tools(self, request: ChatRequest) -> list[dict[str, Any]]:
        return [tool | {"function": _printable(tool["function"])} for tool in super().dump_tools(request)]

    def place_constraint(self, placement: Placement) -> Constraint | None:
        if placement.kind == "text_or_calls":
            return None
        others = tuple(marker for marker in HARMONY.other_markers if marker != HARMONY.end)
        body = Series(Until(HARMONY.end, forbidden=others), "<|start|>assistant")
        analysis = body if placement.state.inside else optional(Series(HARMONY.start, body))
        return Series(analysis, "" if placement.kind == "calls" else "<|channel|>final<|message|>", placement.content)


def _printable(function: dict[str, Any]) -> dict[str, Any]:
    """The template adds a description, and a default among choices, to its text, and fails unless they are strings."""
    function = function | {"description": function.get("description") or ""}
    properties = (function.get("parameters") or {}).get("properties")
    if not isinstance(properties, dict):
        return function
    defaults = {
        name: schema | {"default": json.dumps(schema["default"])}
        for name, schema in properties.items()
        if isinstance(schema, dict)
        and (schema.get("enum") or schema.get("oneOf"))
        and not isinstance(schema.get("default", ""), str)
    }
    return function | {"parameters": function["parameters"] | {"properties": properties | defaults}}


def _with_thinking(message: Message) -> Message:
    """The template reads `thinking`, and refuses it beside a call's content."""
    if "reasoning_content" in message and not (message.get("tool_calls") and text_of(message)):
        return message | {"thinking": message["reasoning_content"]}
    return message


EXTENSION = _GptOss()
