"""The items of a request's `input`, and the chat messages that they make."""

from collections.abc import Iterable
from itertools import groupby
from typing import Annotated, Any, Literal, TypeAlias

from pydantic import BeforeValidator, ConfigDict, Field, PlainValidator, model_validator
from pydantic_core import from_json

from kvrelay.frontend.bodies import Fields
from kvrelay.frontend.chat_request import MAX_MESSAGES, MAX_TOOLS, Message
from kvrelay.frontend.openai.responses.tools import CUSTOM_ARGUMENT, Tool, flat_name, is_hosted

_MAX_ITEMS = 3 * MAX_MESSAGES  # A turn may be three items: reasoning, text and a call.
_TEXT_PARTS = ("input_text", "output_text", "text", "reasoning_text", "summary_text")


class _Replayed(Fields):
    """Clients send back what any server gave them, with ids, statuses and bookkeeping of their own."""

    model_config = ConfigDict(extra="ignore")


class TextPart(_Replayed):
    """Only describes the schema. `_texts` reads the parts."""

    type: Literal["input_text", "output_text", "text", "reasoning_text", "summary_text", "refusal"] = "input_text"
    text: str = ""
    refusal: str = ""


def _texts(content: Any) -> list[str]:
    if not isinstance(content, str | list):
        raise ValueError("it must be a string or a list of parts")
    texts = [content] if isinstance(content, str) else map(_text, content)
    return [text for text in texts if text]


def _text(part: Any) -> str | None:
    if not isinstance(part, dict):
        raise ValueError("each part must be an object")
    kind = part.get("type") or ("text" if "text" in part else None)
    if kind != "refusal" and kind not in _TEXT_PARTS:
        raise ValueError(f"only text parts are supported, not {str(kind)[:50]!r}")
    if not isinstance(text := part.get("refusal" if kind == "refusal" else "text"), str | None):
        raise ValueError("a part's text must be a string")
    return text


Texts = Annotated[list[str], PlainValidator(_texts, json_schema_input_type=str | list[TextPart])]


class MessageItem(_Replayed):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: Texts = Field(default_factory=list)

    @model_validator(mode="before")
    @classmethod
    def _refuse_chat_calls(cls, data: Any) -> Any:
        if isinstance(data, dict) and data.get("tool_calls"):
            raise ValueError("in this API a call is an item of type 'function_call', not a message's tool_calls")
        return data


class ReasoningItem(_Replayed):
    type: Literal["reasoning"]
    content: Texts = Field(default_factory=list)
    summary: Texts = Field(default_factory=list)


class CallItem(_Replayed):
    type: Literal["function_call", "custom_tool_call"]
    name: str
    namespace: str | None = None
    call_id: str | None = None
    id: str | None = None
    arguments: str = ""
    input: str = ""

    def to_call(self) -> dict[str, Any]:
        arguments = {CUSTOM_ARGUMENT: self.input} if self.type == "custom_tool_call" else _decoded(self.arguments)
        function = {"name": flat_name(self.namespace, self.name), "arguments": arguments}
        named = {"id": call_id} if (call_id := self.call_id or self.id) else {}
        return named | {"type": "function", "function": function}


def _decoded(arguments: str) -> dict[str, Any]:
    """An agent replays a call that the model botched or left unfinished. Refusing it would end the session for good."""
    try:
        decoded = from_json(arguments, allow_inf_nan=False) if arguments.strip() else {}
    except ValueError:
        decoded = None
    return decoded if isinstance(decoded, dict) else {"arguments": arguments}


class OutputItem(_Replayed):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    output: Texts = Field(default_factory=list)

    def to_message(self) -> Message:
        message = {"role": "tool", "content": _content(self.output)}
        if self.call_id:
            return message | {"tool_call_id": self.call_id}
        return message | {"tool": flat_name(self.namespace, self.name)} if self.name else message


class ToolsItem(_Replayed):
    """Tools that were loaded during the conversation."""

    type: Literal["additional_tools", "tool_search_output"]
    tools: list[Tool] = Field(default=[], max_length=MAX_TOOLS, fail_fast=True)


class HostedItem(_Replayed):
    """A hosted tool's call or result, which is left out as the tool is."""

    type: str


_AnyItem: TypeAlias = MessageItem | ReasoningItem | CallItem | OutputItem | ToolsItem | HostedItem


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
        case "item_reference" | "compaction":
            raise ValueError(f"{kind} is not supported, as this server stores nothing. Send the items themselves")
    if is_hosted(kind) or kind in ("program", "program_output"):
        return HostedItem(type=kind)
    raise ValueError(f"an item of type {str(kind)[:50]!r} is not supported")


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


def to_messages(items: Iterable[Item]) -> list[Message]:
    """The reasoning, text and calls of one reply are separate items, and become one assistant message."""
    messages: list[Message] = []
    spoken = (item for item in items if not isinstance(item, ToolsItem | HostedItem))
    for from_model, run in groupby(spoken, _is_from_model):
        if from_model:
            messages += _assistant_turn(list(run))
            continue
        for item in run:
            if isinstance(item, OutputItem):
                messages.append(item.to_message())
            elif isinstance(item, MessageItem) and (item.content or item.role == "user"):
                messages.append({"role": item.role, "content": _content(item.content)})
    return messages


def _is_from_model(item: Item) -> bool:
    return item.role == "assistant" if isinstance(item, MessageItem) else not isinstance(item, OutputItem)


def _assistant_turn(items: list[Item]) -> list[Message]:
    """One message, or none if the items hold nothing that the model could read."""
    texts = [text for item in items if isinstance(item, MessageItem) for text in item.content]
    thoughts = [text for item in items if isinstance(item, ReasoningItem) for text in item.content or item.summary]
    calls = [item.to_call() for item in items if isinstance(item, CallItem)]
    message: Message = {"role": "assistant", "content": _content(texts)}
    if thoughts:  # Templates read one name or the other.
        message |= dict.fromkeys(("reasoning_content", "reasoning"), "\n".join(thoughts))
    if calls:
        message["tool_calls"] = calls
    return [message] if texts or thoughts or calls else []


def _content(texts: list[str]) -> str | list[dict[str, str]]:
    return "".join(texts) if len(texts) < 2 else [{"type": "text", "text": text} for text in texts]
