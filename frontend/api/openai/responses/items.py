"""The shapes of the items in a request's `input`."""

import json
from typing import Annotated, Any, Literal, TypeAlias

from pydantic import BeforeValidator, Field, PlainValidator, model_validator

from kvrelay.frontend.api.fields.bodies import Replayed
from kvrelay.frontend.api.fields.image_parts import read_image_part
from kvrelay.frontend.api.fields.reasoning import Effort
from kvrelay.frontend.api.fields.tool_results import result_content
from kvrelay.frontend.api.openai.parts import read_parts
from kvrelay.frontend.api.openai.responses.builtin_tools import BUILT_IN
from kvrelay.frontend.api.openai.responses.tools import Tool
from kvrelay.frontend.chat_request import MAX_MESSAGES, MAX_TOOLS
from kvrelay.frontend.ignored_fields import note_ignored, note_unknown
from kvrelay.frontend.prompt.media import name_images
from kvrelay.frontend.prompt.tool_access import is_hosted_type

_MAX_ITEMS = 3 * MAX_MESSAGES  # A turn may be three items: reasoning, text and a call.
_PARTS_PATH = "input[].content[]."
_BUILT_IN_CALLS = tuple(f"{name}_call" for name in BUILT_IN)
_BUILT_IN_OUTPUTS = ("shell_call_output", "local_shell_call_output", "apply_patch_call_output")
# What only its provider can read, or asks nothing of a model.
_LEFT_OUT = ("compaction", "program", "program_output", "current_time_reminder", "reasoning_deadline")


class _Replayed(Replayed):
    path = "input[]."


class TextPart(_Replayed):
    """Only describes the schema. `read_parts` reads the parts."""

    type: Literal["input_text", "output_text", "text", "reasoning_text", "summary_text", "refusal"] = "input_text"
    text: str = ""
    refusal: str = ""


class ImagePart(_Replayed):
    """Only describes the schema."""

    type: Literal["input_image"]
    image_url: str = Field(description="A data URL, base64, or a URL on one of --allowed-media-domains.")


def _parts(content: Any) -> list[dict[str, Any]]:
    return read_parts(content, _PARTS_PATH)


def _texts(content: Any) -> list[dict[str, Any]]:
    return read_parts(content, _PARTS_PATH, takes_images=False)


Parts = Annotated[list[dict[str, Any]], PlainValidator(_parts, json_schema_input_type=str | list[TextPart | ImagePart])]
_Texts = Annotated[list[dict[str, Any]], PlainValidator(_texts, json_schema_input_type=str | list[TextPart])]


class MessageItem(_Replayed):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: Parts = Field(default_factory=list)

    @model_validator(mode="before")
    @classmethod
    def _refuse_chat_calls(cls, data: Any) -> Any:
        if isinstance(data, dict) and data.get("tool_calls"):
            raise ValueError("in this API a call is an item of type 'function_call', not a message's tool_calls")
        return data


class ReasoningItem(_Replayed):
    ignored = Replayed.ignored | {"encrypted_content"}

    type: Literal["reasoning"]
    content: _Texts = Field(default_factory=list)
    summary: _Texts = Field(default_factory=list)


class CallItem(_Replayed):
    type: Literal["function_call", "custom_tool_call"]
    name: str = ""
    namespace: str | None = None
    call_id: str | None = None
    id: str | None = None
    arguments: Any = None
    input: str = ""


class OutputItem(_Replayed):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    output: Annotated[Parts, BeforeValidator(result_content)] = Field(default_factory=list)


class ToolsItem(_Replayed):
    """Tools that were loaded during the conversation."""

    bookkeeping = Replayed.bookkeeping | {"role"}

    type: Literal["additional_tools", "tool_search_output"]
    call_id: str | None = None
    execution: str | None = None
    tools: list[Tool] = Field(default=[], max_length=MAX_TOOLS, fail_fast=True)

    @property
    def is_result(self) -> bool:
        """Whether it answers a call that the client ran."""
        return self.type == "tool_search_output" and _searched_on_client(self.execution, self.call_id)


class LeftOutItem(_Replayed):
    """One that the model does not see, such as a hosted tool's call or result."""

    type: str


class _ReasoningUpdate(Replayed):
    path = "input[].reasoning."

    effort: Effort | None = None


class ConfigurationItem(LeftOutItem):
    """It sets the effort from there on."""

    reasoning: _ReasoningUpdate = _ReasoningUpdate()


_AnyItem: TypeAlias = MessageItem | ReasoningItem | CallItem | OutputItem | ToolsItem | LeftOutItem


def _searched_on_client(execution: Any, call_id: Any) -> bool:
    return execution == "client" if execution else bool(call_id)


def _built_in_call(name: str, item: dict[str, Any]) -> CallItem:
    tool, arguments = BUILT_IN[name], item.get(BUILT_IN[name].field)
    if isinstance(arguments, dict) and tool.blank:  # As the model wrote them, so that its tokens are found in cache.
        idle = {key for key in tool.blank.keys() - tool.required if arguments.get(key) == tool.blank[key]}
        arguments = {key: value for key, value in arguments.items() if value is not None and key not in idle}
    ids = {key: item.get(key) for key in ("id", "call_id")}
    return CallItem.model_validate(ids | {"type": "function_call", "name": name, "arguments": arguments})


def _built_in_output(item: dict[str, Any]) -> OutputItem:
    output = item.get("output") or item.get("status") or ""
    text = output if isinstance(output, str) else json.dumps(output, ensure_ascii=False)
    text = f"Error: {text}" if item.get("status") == "failed" else text
    call_id = item.get("call_id") or item.get("id")
    return OutputItem.model_validate({"type": "function_call_output", "call_id": call_id, "output": text})


def _screenshot(output: dict[str, Any]) -> MessageItem:
    """The computer's call is left out, so what it returned is shown in a user's message, as agents attach images."""
    image = read_image_part(output, "computer_call_output", _Replayed.path)
    image.may_be_new = False
    return MessageItem.model_construct(role="user", content=[image.as_part()])


def name_item_images(items: list[_AnyItem]) -> None:
    for index, item in enumerate(items):
        if isinstance(item, OutputItem):
            name_images(item.output, f"input[{index}].output")
        elif isinstance(item, MessageItem):
            name_images(item.content, f"input[{index}].content")


def _item(value: Any) -> _AnyItem:
    """Chooses by hand, because a union would put its branches' names into an error's `param`."""
    if not isinstance(value, dict):
        raise ValueError("it must be an object")
    match kind := value.get("type") or _implied_type(value):
        case "message":
            return MessageItem.model_validate(value)
        case "reasoning":
            return ReasoningItem.model_validate(value | {"type": kind})
        case "function_call" | "custom_tool_call":
            return CallItem.model_validate(value | {"type": kind})
        case "function_call_output" | "custom_tool_call_output":
            return OutputItem.model_validate(value | {"type": kind})
        case "additional_tools" | "tool_search_output":
            return ToolsItem.model_validate(value)
        case "tool_search_call" if not _searched_on_client(value.get("execution"), value.get("call_id")):
            pass
        case _ if kind in _BUILT_IN_CALLS:
            return _built_in_call(kind.removesuffix("_call"), value)
        case _ if kind in _BUILT_IN_OUTPUTS:
            return _built_in_output(value)
        case "computer_call_output" if isinstance(value.get("output"), dict):
            return _screenshot(value["output"])
        case "item_reference" if not str(value.get("id")).startswith("rs_"):  # Only reasoning can be done without.
            raise ValueError(
                "item_reference is not supported, as this server stores nothing. Set store: false, "
                "so that your client sends the items themselves"
            )
        case "configuration_update":
            return ConfigurationItem.model_validate(value)
        case "compaction_trigger":
            raise ValueError(f"an item of type {kind!r} is not supported")
    if not isinstance(kind, str):
        raise ValueError("its type must be a string")
    is_known = is_hosted_type(kind) or kind in (*_LEFT_OUT, "item_reference")
    (note_ignored if is_known else note_unknown)(_Replayed.path + kind)
    return LeftOutItem(type=kind)


def _implied_type(item: dict[str, Any]) -> str:
    telling = {
        "role": "message",
        "content": "message" if "summary" not in item else "reasoning",
        "summary": "reasoning",
        "encrypted_content": "reasoning",
        "arguments": "function_call",
        "input": "custom_tool_call",
        "output": "function_call_output",
        "id": "item_reference",
    }
    return next((kind for key, kind in telling.items() if item.get(key) is not None), "message")


def _as_items(value: Any) -> Any:
    if not isinstance(value, str | list):
        raise ValueError("it must be a string or a list of items")
    if isinstance(value, str):
        return [{"role": "user", "content": value}] if value else []
    return value


Item = Annotated[_AnyItem, PlainValidator(_item, json_schema_input_type=_AnyItem)]
Input = Annotated[
    list[Item],
    Field(max_length=_MAX_ITEMS, fail_fast=True),
    BeforeValidator(_as_items, json_schema_input_type=str | list[Item]),
]
