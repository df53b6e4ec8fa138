"""The shapes of a chat request's messages and tools."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, PlainValidator, WrapValidator, model_validator
from pydantic_core.core_schema import ValidatorFunctionWrapHandler

from kvrelay.frontend.bodies import Fields


def _text_content(content: Any) -> str | list[dict[str, str]]:
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise ValueError("it must be a string or a list of parts")
    for part in content:
        kind = part.get("type") if isinstance(part, dict) else None
        if kind != "text":
            raise ValueError(f"only parts of type 'text' are supported, not {str(kind)[:50]!r}")
        if not isinstance(part.get("text"), str):
            raise ValueError("a text part needs a string under 'text'")
    return [{"type": "text", "text": part["text"]} for part in content]


class _CalledFunction(Fields):
    ignored = frozenset({"parsed_arguments"})

    name: str
    arguments: Any = None


class _ToolCall(Fields):
    ignored = frozenset({"index"})

    id: str | None = None
    type: Literal["function"] = "function"
    function: _CalledFunction


class Message(Fields):
    neutral = {"tool_calls": ([],)}
    ignored = frozenset({"annotations", "parsed"})

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[str | list[dict[str, str]] | None, PlainValidator(_text_content)] = None
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[_ToolCall] | None = Field(default=None, fail_fast=True)
    tool_call_id: str | None = None
    tool: str | None = None  # A result's tool, where it has no id.
    tools: Any = None  # For the serving extension to check.

    @model_validator(mode="after")
    def _check_role(self) -> Self:
        if self.tool_calls and self.role != "assistant":
            raise ValueError("only an assistant message may have tool_calls")
        if self.content is None and self.role != "assistant" and self.tools is None:
            raise ValueError(f"a {self.role} message needs content")
        return self

    def to_dict(self) -> dict[str, Any]:
        message = {name: value for name, value in self if value is not None}
        if self.tool_calls:
            message["tool_calls"] = [call.model_dump(exclude_none=True) for call in self.tool_calls]
        if reasoning := self.reasoning_content or self.reasoning:  # Templates read one name or the other.
            message |= {"reasoning_content": reasoning, "reasoning": reasoning}
        return message


class _Function(Fields):
    name: str = Field(max_length=256, pattern=r"^[A-Za-z0-9_.-]+$")
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class _Tool(Fields):
    type: Literal["function"]
    function: _Function


def _as_sent(value: Any, check: ValidatorFunctionWrapHandler) -> Any:
    check(value)
    return value


# Checked, but kept as the client wrote it: its JSON goes into the prompt, key order and all.
ToolDefinition = Annotated[_Tool, WrapValidator(_as_sent)]
