"""A chat request's `tool_choice`, and the tools that it leaves."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import BaseModel, PlainValidator

from kvrelay.frontend.api.openai.messages import is_hosted
from kvrelay.frontend.chat_request import ChatRequest, ChoiceKind


@dataclass(frozen=True, slots=True)
class _Choice:
    kind: ChoiceKind
    name: str = ""
    allowed: frozenset[str] | None = None


def _parse(value: Any) -> _Choice:
    match value:
        case "none" | "auto" | "required":
            return _Choice(value)
        case {"type": "function", "function": {"name": str(name)}}:
            return _Choice("named", name)
        case {
            "type": "allowed_tools",
            "allowed_tools": {"mode": "none" | "auto" | "required" as mode, "tools": [*tools]},
        }:
            return _Choice(mode, allowed=frozenset(_name_of(tool) for tool in tools if not is_hosted(tool)))
    if is_hosted(value):
        raise ValueError(f"it forces the hosted tool {value['type'][:50]!r}, which this server cannot run")
    raise ValueError("it must be 'none', 'auto', 'required', a function or allowed_tools")


def _name_of(tool: Any) -> str:
    match tool:
        case {"type": "function", "function": {"name": str(name)}}:
            return name
    raise ValueError("each allowed tool must be {'type': 'function', 'function': {'name': ...}}")


# These four are for the schema only.


class _Name(BaseModel):
    name: str


class _NamedChoice(BaseModel):
    type: Literal["function"]
    function: _Name


class _Allowed(BaseModel):
    mode: Literal["auto", "required"]
    tools: list[_NamedChoice]


class _AllowedChoice(BaseModel):
    type: Literal["allowed_tools"]
    allowed_tools: _Allowed


ToolChoice = Annotated[
    _Choice | None,
    PlainValidator(_parse, json_schema_input_type=Literal["none", "auto", "required"] | _NamedChoice | _AllowedChoice),
]


def set_tools(chat: ChatRequest, declared: list[dict[str, Any]], choice: _Choice | None) -> None:
    chat.tools = [tool for tool in declared if not is_hosted(tool)]
    chat.hosted_tools = [tool["type"] for tool in declared if is_hosted(tool)]
    if choice is not None:
        chat.tool_choice, chat.named_tool, chat.allowed_tools = choice.kind, choice.name, choice.allowed
