"""POST /v1/responses."""

from dataclasses import replace
from functools import cached_property
from typing import Annotated, Any, Literal, Self

import msgspec
from pydantic import Field, PlainValidator, model_validator

from kvrelay.core.errors import InvalidRequestError
from kvrelay.core.tokenization.vocabulary import Vocabulary
from kvrelay.frontend.api.fields.bodies import Fields, GenerationBody
from kvrelay.frontend.api.fields.formats import FormatFields
from kvrelay.frontend.api.fields.reasoning import Effort, ReasoningFields
from kvrelay.frontend.api.fields.sampling import SamplingFields, StopString, TokenLimit
from kvrelay.frontend.api.openai.chat import ChatBody
from kvrelay.frontend.api.openai.fields import MAX_LOGPROBS
from kvrelay.frontend.api.openai.responses.conversation import to_messages
from kvrelay.frontend.api.openai.responses.encoder import ResponsesEncoder
from kvrelay.frontend.api.openai.responses.items import (
    ConfigurationItem,
    Input,
    MessageItem,
    ReasoningItem,
    ToolsItem,
    name_item_images,
)
from kvrelay.frontend.api.openai.responses.tools import HostedTool, Tool, ToolChoiceField
from kvrelay.frontend.api.openai.responses.toolset import Toolset
from kvrelay.frontend.chat_request import MAX_TOOLS, ChatRequest, OutputFormat
from kvrelay.frontend.generation.request import NO_LIMIT, ChildRequest, GenerationRequest
from kvrelay.frontend.ignored_fields import note_ignored

_CHAT = ChatBody.model_fields
_NOT_AS_IN_CHAT = {"tools", "tool_choice", "reasoning", "reasoning_effort", *FormatFields.model_fields}
_REPEATED_SAMPLING = ("temperature", "top_p", "presence_penalty", "frequency_penalty")
_OPEN_EFFORTS = {"minimal": "low", "max": "xhigh"}  # The nearest that the Open Responses schema allows.
_WITH_LOGPROBS = "message.output_text.logprobs"


def _needs_storage(_: Any) -> None:
    raise ValueError("it is not supported, as this server stores nothing. Send the whole conversation as input")


def _needs_polling(background: Any) -> bool:
    if background is not False:
        raise ValueError("it is not supported, as this server stores no response to fetch later. Use stream instead")
    return False


_Stored = Annotated[None, PlainValidator(_needs_storage, json_schema_input_type=None)]


class Reasoning(Fields):
    path = "reasoning."
    neutral = {"mode": ("standard",), "experimental": ()}
    ignored = frozenset({"summary", "generate_summary"})

    effort: Effort | None = None
    context: Literal["auto", "current_turn", "all_turns"] | None = None


class TextFormat(Fields):
    path = "text.format."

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
        fields = {"name": self.name, "description": self.description, "schema": self.json_schema}
        return {"type": self.type, **fields, "strict": bool(self.strict)}

    def output_format(self) -> OutputFormat | None:
        if self.type == "text":
            return None
        wrapper = self.model_dump(by_alias=True, exclude={"type"}, exclude_none=True)
        return OutputFormat(
            self.type, self.json_schema, wrapper=wrapper if self.type == "json_schema" else None, param="text.format"
        )


class TextOptions(Fields):
    path = "text."
    ignored = frozenset({"verbosity"})

    format: TextFormat = TextFormat(type="text")


class CacheOptions(Fields):
    """Every prefix is cached without being asked. `prewarm` would ask for no output."""

    path = "prompt_cache_options."
    neutral = {"prewarm": (False,)}
    ignored = frozenset({"mode", "ttl", "comparison_response_id"})


class ResponsesBody(GenerationBody, SamplingFields, FormatFields, ReasoningFields):
    neutral = GenerationBody.neutral | {"context_management": ([],)}
    ignored = GenerationBody.ignored - {"context_management"} | {
        "access_programs", "storage_routing", "max_tool_calls", "image",
    }  # fmt: skip

    previous_response_id: _Stored = None
    conversation: _Stored = None
    prompt: _Stored = None
    background: Annotated[bool, PlainValidator(_needs_polling, json_schema_input_type=Literal[False])] = False

    input: Input
    instructions: str | None = None
    max_output_tokens: TokenLimit | None = None
    include: list[str] = Field(default=[], max_length=64)
    top_logprobs: int = Field(default=0, ge=0, le=MAX_LOGPROBS)
    text: TextOptions = TextOptions()
    reasoning: Reasoning = Reasoning()
    truncation: Literal["auto", "disabled"] = "disabled"  # Nothing is ever cut. The reply says so.
    metadata: dict[str, str] = {}
    client_metadata: Any = None
    prompt_cache_options: CacheOptions | None = None

    tools: list[Tool] = Field(default=[], max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: ToolChoiceField = None
    parallel_tool_calls: bool = True

    # Beyond OpenAI's, with chat's own checks.
    stop: Annotated[list[StopString], _CHAT["stop"]] = []
    thinking: Annotated[bool | dict[str, Any] | None, _CHAT["thinking"]] = None
    separate_reasoning: bool = True
    chat_template_kwargs: dict[str, Any] = {}
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False

    @property
    def is_quick_to_preprocess(self) -> bool:
        has_tools = self.tools or any(isinstance(item, ToolsItem) for item in self.input)
        return not has_tools and self.text.format.type == "text" and not self._has_format

    @property
    def repeated_bytes(self) -> int:
        return sum(len(value) for value in self._settings.values() if isinstance(value, msgspec.Raw))

    @cached_property
    def _toolset(self) -> Toolset:
        return Toolset(self.tools)

    def to_request(self) -> GenerationRequest:
        request = self._as_chat().to_request()
        chat = request.prompts[0]
        assert isinstance(chat, ChatRequest)
        chat.messages = self._messages()
        self._toolset.set_on(chat, self.tool_choice)
        chat.nearest_thinking = True  # Agents send the efforts of OpenAI's models, whichever is served.
        request.options.output_format = self._output_format(self.text.format.output_format())
        if self.truncation == "auto":
            note_ignored("truncation")
        if set(self.include) - {_WITH_LOGPROBS}:
            note_ignored("include")
        return replace(request, prompt_field="input", max_tokens_field="max_output_tokens")

    def own_name(self, param: str | None) -> str | None:
        return "input" if param and param.startswith("messages") else "top_logprobs" if param == "logprobs" else param

    def encoder(
        self, request: GenerationRequest, child: ChildRequest, reply_id: str, model: str, vocabulary: Vocabulary
    ) -> ResponsesEncoder:
        sampling = {name: getattr(child.params, name) for name in _REPEATED_SAMPLING}
        settings = {"model": model} | self._settings | sampling
        # Codex, known by `client_metadata`, compacts its history after a failure. After an incomplete reply it sends
        # the same request again, for ever.
        fails = child.fills_context and self.max_output_tokens is None and self.client_metadata is not None
        return ResponsesEncoder(reply_id, settings, self._toolset.callees, vocabulary, fails_when_cut_off=fails)

    def _as_chat(self) -> ChatBody:
        """The shared fields as a chat body, so that they mean the same. It has no conversation, tools or format."""
        shared = (self.model_fields_set & _CHAT.keys()) - _NOT_AS_IN_CHAT
        updates = (item.reasoning.effort for item in reversed(self.input) if isinstance(item, ConfigurationItem))
        return ChatBody.model_construct(
            messages=[],
            n=1,
            max_tokens=self.max_output_tokens,
            logprobs=_WITH_LOGPROBS in self.include or self.top_logprobs > 0,
            reasoning_effort=next(filter(None, updates), self.reasoning.effort or self.reasoning_effort),
            **{name: getattr(self, name) for name in shared},
        )

    def _messages(self) -> list[dict[str, Any]]:
        name_item_images(items := self.input)
        if self.reasoning.context == "current_turn":
            asked = [at for at, item in enumerate(items) if isinstance(item, MessageItem) and item.role == "user"]
            start = asked[-1] if asked else 0
            items = [item for at, item in enumerate(items) if at >= start or not isinstance(item, ReasoningItem)]
        messages = [{"role": "system", "content": self.instructions}] if self.instructions else []
        messages += to_messages(items, self._toolset)
        if not messages:
            raise InvalidRequestError("input is empty.", param="input")
        return messages

    @cached_property
    def _settings(self) -> dict[str, Any]:
        """What a response repeats of its request, as it took effect. What may be large is kept in its smallest form."""
        tools = [tool.described() for tool in self.tools if not isinstance(tool, HostedTool)]
        effort = self.reasoning.effort
        return {
            "instructions": _as_json(self.instructions),
            "metadata": _as_json(self.metadata),
            "max_output_tokens": None if self.max_output_tokens == NO_LIMIT else self.max_output_tokens,
            "top_logprobs": self.top_logprobs,
            "text": _as_json({"format": self.text.format.described()}),
            "reasoning": {"effort": _OPEN_EFFORTS.get(effort or "", effort), "summary": None},
            "tools": _as_json(tools),
            "tool_choice": _as_json(self.tool_choice.described() if self.tool_choice else "auto"),
            "parallel_tool_calls": self.parallel_tool_calls,
            "truncation": "disabled",
            "service_tier": "flex" if self.service_tier == "flex" else "default",
            **dict.fromkeys(("previous_response_id", "max_tool_calls", "safety_identifier", "prompt_cache_key")),
            "background": False,
            "store": False,
        }


def _as_json(value: Any) -> msgspec.Raw:
    return msgspec.Raw(msgspec.json.encode(value))
