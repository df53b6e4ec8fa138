"""POST /v1/responses."""

from dataclasses import replace
from functools import cached_property
from typing import Annotated, Any, Literal, Self

import msgspec
from pydantic import Field, PlainValidator, model_validator

from kvrelay.core.errors import InvalidRequestError
from kvrelay.core.vocabulary import Vocabulary
from kvrelay.frontend.bodies import Fields, GenerationBody
from kvrelay.frontend.chat_request import MAX_TOOLS, ChatRequest, OutputFormat
from kvrelay.frontend.openai.chat import ChatBody
from kvrelay.frontend.openai.fields import MAX_LOGPROBS
from kvrelay.frontend.openai.responses.encoder import ResponsesEncoder
from kvrelay.frontend.openai.responses.items import Input, MessageItem, ReasoningItem, ToolsItem, to_messages
from kvrelay.frontend.openai.responses.tools import HostedTool, Namespace, Tool, ToolChoiceField, Toolset
from kvrelay.frontend.request import GenerationRequest
from kvrelay.frontend.sampling_fields import SamplingFields, StopString

_CHAT = ChatBody.model_fields
_WITH_LOGPROBS = "message.output_text.logprobs"


def _needs_storage(_: Any) -> None:
    raise ValueError("it is not supported, as this server stores nothing. Send the whole conversation as input")


def _needs_polling(_: Any) -> None:
    raise ValueError("it is not supported, as this server stores no response to fetch later. Use stream instead")


_Stored = Annotated[None, PlainValidator(_needs_storage, json_schema_input_type=None)]


class Reasoning(Fields):
    neutral = {"mode": ("standard",)}
    ignored = frozenset({"summary", "generate_summary"})

    effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    context: Literal["auto", "current_turn", "all_turns"] | None = None


class TextFormat(Fields):
    type: Literal["text", "json_object", "json_schema"]
    name: str = "response"
    description: str | None = None
    json_schema: dict[str, Any] | None = Field(default=None, alias="schema")
    strict: bool | None = None

    @model_validator(mode="after")
    def _check_schema(self) -> Self:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError("a schema is needed with the type 'json_schema', and only with it")
        return self

    def described(self) -> dict[str, Any]:
        if self.json_schema is None:
            return {"type": self.type}
        given = {"name": self.name, "description": self.description, "schema": self.json_schema, "strict": self.strict}
        return {"type": self.type} | {name: value for name, value in given.items() if value is not None}

    def output_format(self) -> OutputFormat | None:
        if self.type == "text":
            return None
        wrapper = {name: value for name, value in self.described().items() if name != "type"}
        return OutputFormat(self.type, self.json_schema, wrapper=wrapper or None, param="text.format")


class TextOptions(Fields):
    ignored = frozenset({"verbosity"})

    format: TextFormat = TextFormat(type="text")


class CacheOptions(Fields):
    """Every prefix is cached without being asked. `prewarm` would ask for no output."""

    neutral = {"prewarm": (False,)}
    ignored = frozenset({"mode", "ttl", "comparison_response_id"})


class ResponsesBody(GenerationBody, SamplingFields):
    neutral = {"background": (False,), "context_management": ([],)}
    ignored = frozenset({
        "user", "safety_identifier", "client_metadata", "service_tier", "access_programs", "storage_routing",
        "stream_options", "prompt_cache_key", "prompt_cache_retention", "max_tool_calls", "image",
    })  # fmt: skip

    previous_response_id: _Stored = None
    conversation: _Stored = None
    prompt: _Stored = None
    background: Annotated[bool, PlainValidator(_needs_polling, json_schema_input_type=Literal[False])] = False
    store: bool = False  # True is the API's default, so it cannot be refused. The reply says false.

    input: Input
    instructions: str | None = None
    max_output_tokens: int | None = Field(default=None, ge=1)
    include: list[str] = Field(default=[], max_length=64)
    top_logprobs: int = Field(default=0, ge=0, le=MAX_LOGPROBS)
    text: TextOptions = TextOptions()
    reasoning: Reasoning = Reasoning()
    truncation: Literal["auto", "disabled"] = "disabled"  # Nothing is ever cut. The reply says so.
    metadata: dict[str, str] = {}
    prompt_cache_options: CacheOptions | None = None

    tools: list[Tool] = Field(default=[], max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: ToolChoiceField = None
    parallel_tool_calls: bool = True

    # Beyond OpenAI's, with chat's own checks.
    presence_penalty: Annotated[float | None, _CHAT["presence_penalty"]] = None
    frequency_penalty: Annotated[float | None, _CHAT["frequency_penalty"]] = None
    stop: Annotated[list[StopString], _CHAT["stop"]] = []
    thinking: Annotated[bool | dict[str, Any] | None, _CHAT["thinking"]] = None
    separate_reasoning: bool = True
    chat_template_kwargs: dict[str, Any] = {}
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False

    @property
    def is_quick_to_plan(self) -> bool:
        has_tools = self.tools or any(isinstance(item, ToolsItem) for item in self.input)
        return not has_tools and self.text.format.type == "text"

    @property
    def repeated_bytes(self) -> int:
        return sum(len(value) for value in self._settings.values() if isinstance(value, msgspec.Raw))

    @cached_property
    def _toolset(self) -> Toolset:
        return Toolset(self.tools, (tool for item in self.input if isinstance(item, ToolsItem) for tool in item.tools))

    def to_request(self) -> GenerationRequest:
        request = self._as_chat().to_request()
        chat = request.prompts[0]
        assert isinstance(chat, ChatRequest)
        chat.messages = self._messages()
        chat.tools, chat.tool_choice, chat.named_tool = self._toolset.choose(self.tool_choice)
        chat.nearest_thinking = True  # Agents send the efforts of OpenAI's models, whichever is served.
        request.options.output_format = self.text.format.output_format()
        return replace(request, prompt_field="input", max_tokens_field="max_output_tokens")

    def own_name(self, param: str | None) -> str | None:
        return "input" if param and param.startswith("messages") else "top_logprobs" if param == "logprobs" else param

    def encoder(
        self, request: GenerationRequest, reply_id: str, model: str, vocabulary: Vocabulary
    ) -> ResponsesEncoder:
        settings = {"model": model} | self._settings
        return ResponsesEncoder(reply_id, settings, self._toolset.callees, vocabulary)

    def _as_chat(self) -> ChatBody:
        """Everything but the conversation, the tools and the format, so that it means what it does in chat."""
        shared = (ResponsesBody.model_fields.keys() & _CHAT.keys()) - {"tools", "tool_choice"}
        return ChatBody.model_construct(
            messages=[],
            max_tokens=self.max_output_tokens,
            logprobs=_WITH_LOGPROBS in self.include or self.top_logprobs > 0,
            reasoning_effort=self.reasoning.effort,
            **{name: getattr(self, name) for name in shared},
        )

    def _messages(self) -> list[dict[str, Any]]:
        items = self.input
        if self.reasoning.context == "current_turn":
            asked = [at for at, item in enumerate(items) if isinstance(item, MessageItem) and item.role == "user"]
            start = asked[-1] if asked else 0
            items = [item for at, item in enumerate(items) if at >= start or not isinstance(item, ReasoningItem)]
        messages = ([{"role": "system", "content": self.instructions}] if self.instructions else []) + to_messages(
            items
        )
        if not messages:
            raise InvalidRequestError("input is empty.", param="input")
        return messages

    @cached_property
    def _settings(self) -> dict[str, Any]:
        """What a response repeats of its request, as it took effect. What may be large is kept in its smallest form."""
        tools = [
            tool.described() if isinstance(tool, Namespace) else tool.model_dump(exclude_none=True)
            for tool in self.tools
            if not isinstance(tool, HostedTool)
        ]
        return {
            "instructions": _as_json(self.instructions),
            "metadata": _as_json(self.metadata),
            "max_output_tokens": self.max_output_tokens,
            "temperature": self.temperature,
            "top_p": self.top_p,
            "top_logprobs": self.top_logprobs,
            "text": _as_json({"format": self.text.format.described()}),
            "reasoning": {"effort": self.reasoning.effort, "summary": None},
            "tools": _as_json(tools),
            "tool_choice": _as_json(self.tool_choice.described() if self.tool_choice else "auto"),
            "parallel_tool_calls": self.parallel_tool_calls,
            "truncation": "disabled",
            "previous_response_id": None,
            "background": False,
            "store": False,
        }


def _as_json(value: Any) -> msgspec.Raw:
    return msgspec.Raw(msgspec.json.encode(value))
