"""The shapes of a chat request's messages and tools."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    Field,
    PlainValidator,
    ValidationInfo,
    WrapValidator,
    field_validator,
    model_validator,
)
from pydantic_core.core_schema import ValidatorFunctionWrapHandler

from kvrelay.frontend.api.fields.bodies import Fields, Replayed
from kvrelay.frontend.api.fields.image_parts import read_image_part
from kvrelay.frontend.api.fields.tool_results import result_content
from kvrelay.frontend.api.openai.parts import read_parts, without_reasoning
from kvrelay.frontend.chat_request import CUSTOM_ARGUMENT, TOOL_NAME, reasoning_keys
from kvrelay.frontend.prompt.media import name_images, stand_in
from kvrelay.frontend.prompt.tool_access import is_hosted_type

_TOOL_HINTS = frozenset({"cache_control", "prompt_cache_breakpoint", "defer_loading", "eager_input_streaming"})
_KEPT = ("role", "content", "name", "tool_call_id", "tool", "tools")  # As they were sent.


class _TextPart(BaseModel):
    """For the schema only."""

    type: Literal["text"]
    text: str


class _ImageUrl(BaseModel):
    url: str = Field(description="A data URL, base64, or a URL on one of --allowed-media-domains.")


class _ImagePart(BaseModel):
    """For the schema only."""

    type: Literal["image_url"]
    image_url: _ImageUrl


def _content(content: Any) -> str | list[dict[str, Any]]:
    return content if isinstance(content, str) else read_parts(content, "messages[].content[].")


_CallId = Annotated[str, BeforeValidator(lambda value: str(value) if type(value) is int else value)]


class _CalledFunction(Replayed):
    path = "messages[].tool_calls[].function."

    name: str = ""
    arguments: Any = None


class _CalledCustom(Replayed):
    path = "messages[].tool_calls[].custom."

    name: str = ""
    input: str = ""


class _ToolCall(Replayed):
    path = "messages[].tool_calls[]."

    id: _CallId | None = None
    function: _CalledFunction = _CalledFunction()
    custom: _CalledCustom | None = None

    def to_dict(self) -> dict[str, Any]:
        function = self.function.model_dump(exclude_none=True)
        if self.custom:
            function = {"name": self.custom.name, "arguments": {CUSTOM_ARGUMENT: self.custom.input}}
        return ({} if self.id is None else {"id": self.id}) | {"type": "function", "function": function}


class Message(Replayed):
    path = "messages[]."

    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Annotated[
        str | list[dict[str, Any]] | None,
        PlainValidator(_content, json_schema_input_type=str | list[_TextPart | _ImagePart] | None),
    ] = None
    refusal: str | None = None
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[_ToolCall] | None = Field(default=None, fail_fast=True)
    function_call: _CalledFunction | None = None
    tool_call_id: _CallId | None = None
    tool: str | None = None  # A result's tool, where it has no id.
    tools: Any = None  # For the serving extension to check.
    audio: Any = None  # OpenAI's, of a spoken reply.
    images: Any = None  # Ollama's.
    # DeepSeek's and Moonshot's ways to have the last message continued.
    prefix: bool | None = None
    partial: bool | None = None

    @field_validator("content", mode="before")
    @classmethod
    def _read_result(cls, content: Any, info: ValidationInfo) -> Any:
        return result_content(content) if info.data.get("role") in ("tool", "function") else content

    @model_validator(mode="after")
    def _check_role(self) -> Self:
        if (self.tool_calls or self.function_call) and self.role != "assistant":
            raise ValueError("only an assistant message may have tool_calls")
        return self

    def to_dict(self, index: int) -> dict[str, Any]:
        message = {name: value for name in _KEPT if (value := getattr(self, name)) is not None}
        if self.role == "function":
            message["role"] = "tool"
        content, reasoning = self.content, self.reasoning_content or self.reasoning
        if isinstance(content, list):
            name_images(content, f"messages[{index}].content")
        if self.audio or self.images:
            parts = content if isinstance(content, list) else [{"type": "text", "text": content}] if content else []
            content = [*parts, *self._attached(index)]
        if isinstance(content, list):
            content, thoughts = without_reasoning(content)
            reasoning = reasoning or thoughts
        if content is not None or self.refusal:
            message["content"] = content or self.refusal or ""
        if calls := self.tool_calls or (self.function_call and [_ToolCall(function=self.function_call)]):
            message["tool_calls"] = [call.to_dict() for call in calls]
        return message | reasoning_keys(reasoning or "")

    def _attached(self, index: int) -> list[dict[str, Any]]:
        images = self.images or []
        if not (isinstance(images, list) and all(isinstance(image, str | dict) for image in images)):
            images = [images]
        shaped = (image if isinstance(image, dict) else {"image": image} for image in images)
        parts = [read_image_part(image, "image", self.path, at).as_part() for at, image in enumerate(shaped)]
        name_images(parts, f"messages[{index}].images")
        return [*parts, stand_in("audio", self.path)] if self.audio else parts


class _Function(Fields):
    path = "tools[].function."
    ignored = _TOOL_HINTS

    name: str = Field(max_length=256, pattern=TOOL_NAME)
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class _Tool(Fields):
    path = "tools[]."
    ignored = _TOOL_HINTS

    type: Literal["function"] = "function"
    function: _Function


def is_hosted(tool: Any) -> bool:
    """Whether it is a tool that the provider would run, and so one that this server cannot."""
    return isinstance(tool, dict) and is_hosted_type(tool.get("type"))


def _as_sent(value: Any, check: ValidatorFunctionWrapHandler) -> Any:
    if is_hosted(value):
        return value
    check(value)
    function = _declared_in(_Function, value["function"])
    return _declared_in(_Tool, value) | {"type": "function", "function": function}


def _declared_in(model: type[Fields], fields: dict[str, Any]) -> dict[str, Any]:
    """Other fields stay out of the prompt. A cache marker moves between requests, and would change the prefix."""
    return {name: value for name, value in fields.items() if name in model.__pydantic_fields__}


# Checked, but kept as the client wrote it: its JSON goes into the prompt, key order and all.
ToolDefinition = Annotated[_Tool, WrapValidator(_as_sent)]
