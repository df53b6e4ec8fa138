"""The shapes of a chat request's messages and tools."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, PlainValidator, WrapValidator, model_validator
from pydantic_core.core_schema import ValidatorFunctionWrapHandler

from kvrelay.frontend.bodies import Fields
from kvrelay.frontend.chat_request import TOOL_NAME

# The beginnings of the types of tools that a provider runs itself.
_HOSTED_TOOLS = (
    "web_search", "web_fetch", "file_search", "code_interpreter", "code_execution", "image_generation", "computer",
    "mcp", "tool_search", "browser_search", "builtin_function",
)  # fmt: skip
_TOOL_HINTS = frozenset({"cache_control", "prompt_cache_breakpoint", "defer_loading", "eager_input_streaming"})


class _TextPart(BaseModel):
    """For the schema only."""

    type: Literal["text"]
    text: str


def _text_content(content: Any) -> str | list[dict[str, str]]:
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise ValueError("it must be a string or a list of parts")
    parts = []
    for part in content:
        kind = part.get("type") if isinstance(part, dict) else None
        if kind not in ("text", "refusal"):
            raise ValueError(f"only parts of type 'text' are supported, not {str(kind)[:50]!r}")
        if not isinstance(text := part.get(kind), str | None):
            raise ValueError(f"a {kind} part needs a string under {kind!r}")
        if text:
            parts.append({"type": "text", "text": text})
    return parts or ""


class _Replayed(Fields):
    """Clients send back what a provider or an SDK gave them, with its bookkeeping, which no model would read."""

    model_config = ConfigDict(extra="ignore")


class _CalledFunction(_Replayed):
    name: str
    arguments: Any = None


class _ToolCall(_Replayed):
    id: str | None = None
    type: Literal["function"] = "function"
    function: _CalledFunction


class Message(_Replayed):
    neutral = {"tool_calls": ([],)}

    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Annotated[
        str | list[dict[str, str]] | None,
        PlainValidator(_text_content, json_schema_input_type=str | list[_TextPart] | None),
    ] = None
    refusal: str | None = None
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[_ToolCall] | None = Field(default=None, fail_fast=True)
    function_call: _CalledFunction | None = None
    tool_call_id: str | None = None
    tool: str | None = None  # A result's tool, where it has no id.
    tools: Any = None  # For the serving extension to check.

    @model_validator(mode="before")
    @classmethod
    def _refuse_what_would_matter(cls, data: Any) -> Any:
        if isinstance(data, dict):
            for name in ("audio", "images"):
                if data.get(name):
                    raise ValueError(f"{name} is not supported, only text")
            for name in ("prefix", "partial"):
                if data.get(name):
                    raise ValueError(f"{name} is not supported: set continue_final_message")
        return data

    @model_validator(mode="after")
    def _check_role(self) -> Self:
        if (self.tool_calls or self.function_call) and self.role != "assistant":
            raise ValueError("only an assistant message may have tool_calls")
        return self

    def to_dict(self) -> dict[str, Any]:
        message = {name: value for name, value in self if value is not None}
        if self.role == "function":
            message["role"] = "tool"
        if (refusal := message.pop("refusal", None)) and not self.content:
            message["content"] = refusal
        legacy = message.pop("function_call", None)
        if calls := self.tool_calls or (legacy and [_ToolCall(function=legacy)]):
            message["tool_calls"] = [call.model_dump(exclude_none=True) for call in calls]
        if reasoning := self.reasoning_content or self.reasoning:  # Templates read one name or the other.
            message |= {"reasoning_content": reasoning, "reasoning": reasoning}
        return message


class _Function(Fields):
    ignored = _TOOL_HINTS

    name: str = Field(max_length=256, pattern=TOOL_NAME)
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class _Tool(Fields):
    ignored = _TOOL_HINTS

    type: Literal["function"]
    function: _Function


def is_hosted(tool: Any) -> bool:
    """Whether it is a tool that the provider would run, and so one that this server cannot."""
    return isinstance(tool, dict) and isinstance(kind := tool.get("type"), str) and kind.startswith(_HOSTED_TOOLS)


def _as_sent(value: Any, check: ValidatorFunctionWrapHandler) -> Any:
    if is_hosted(value):
        return value
    check(value)
    return _without_hints(value) | {"function": _without_hints(value["function"])}


def _without_hints(fields: dict[str, Any]) -> dict[str, Any]:
    """A cache marker moves from one request to the next, and would take the prompt's prefix with it."""
    return {name: value for name, value in fields.items() if name not in _TOOL_HINTS}


# Checked, but kept as the client wrote it: its JSON goes into the prompt, key order and all.
ToolDefinition = Annotated[_Tool, WrapValidator(_as_sent)]
