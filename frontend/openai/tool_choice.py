"""A chat request's `tool_choice`, and the tools that it leaves."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import BaseModel, PlainValidator

from kvrelay.core.errors import InvalidRequestError
from kvrelay.frontend.chat_request import ChoiceKind
from kvrelay.frontend.openai.messages import is_hosted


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
        case {"type": "allowed_tools", "allowed_tools": {"mode": "auto" | "required" as mode, "tools": [*tools]}}:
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


def choose_tools(
    declared: list[dict[str, Any]], choice: _Choice | None
) -> tuple[list[dict[str, Any]], ChoiceKind | None, str]:
    """The tools for the prompt, the kind of choice, and the named tool."""
    tools = [tool for tool in declared if not is_hosted(tool)]
    if choice is None:
        return tools, None, ""
    if choice.kind == "required" and declared and not tools:
        raise InvalidRequestError(
            "tool_choice forces a hosted tool, which this server cannot run.", param="tool_choice"
        )
    if choice.allowed is not None:
        if unknown := choice.allowed - {tool["function"]["name"] for tool in tools}:
            raise InvalidRequestError(
                f"tool_choice allows {min(unknown)[:100]!r}, which is not in tools.", param="tool_choice"
            )
        tools = [tool for tool in tools if tool["function"]["name"] in choice.allowed]
    return tools, choice.kind, choice.name
