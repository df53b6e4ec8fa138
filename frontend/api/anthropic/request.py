"""POST /v1/messages and /v1/messages/count_tokens."""

from dataclasses import replace
from typing import Any, Literal

from pydantic import Field

from kvrelay.core.errors import InvalidRequestError
from kvrelay.core.tokenization.vocabulary import Vocabulary
from kvrelay.frontend.api.anthropic.blocks import Effort, TextContent, Turn
from kvrelay.frontend.api.anthropic.conversation import to_messages
from kvrelay.frontend.api.anthropic.encoder import MessagesEncoder
from kvrelay.frontend.api.anthropic.tools import Tool, ToolChoice, Toolset
from kvrelay.frontend.api.fields.bodies import Fields, GenerationBody, PromptBody
from kvrelay.frontend.api.fields.formats import FormatFields
from kvrelay.frontend.api.fields.reasoning import ReasoningFields
from kvrelay.frontend.api.fields.sampling import MAX_STOPS, SamplingFields, StopString, TokenLimit
from kvrelay.frontend.chat_request import MAX_MESSAGES, MAX_TOOLS, ChatRequest, Message, Options, OutputFormat
from kvrelay.frontend.generation.request import NO_LIMIT, ChildRequest, GenerationRequest


class _Thinking(Fields):
    path = "thinking."
    ignored = frozenset({"block_binding"})

    type: Literal["enabled", "adaptive", "disabled", "between_tools"]
    budget_tokens: int | None = Field(default=None, ge=NO_LIMIT)
    display: Literal["summarized", "omitted", "updates", "titles"] = "summarized"

    @property
    def effort(self) -> Effort | None:
        """The budget as a level, for the models that are trained on levels."""
        if self.budget_tokens is None or self.budget_tokens == NO_LIMIT:
            return None
        return "low" if self.budget_tokens < 4096 else "medium" if self.budget_tokens < 16384 else "high"


class _Format(Fields):
    path = "output_config.format."

    type: Literal["json_schema"]
    json_schema: dict[str, Any] = Field(alias="schema")

    def given_as(self, param: str) -> OutputFormat:
        return OutputFormat("json_schema", self.json_schema, param=param)


class _OutputConfig(Fields):
    path = "output_config."
    neutral = {"task_budget": ()}

    effort: Effort | None = None
    format: _Format | None = None


class _PromptFields(PromptBody, FormatFields, ReasoningFields):
    """All that shapes the prompt, so that counting and generating cannot differ."""

    ignored = PromptBody.ignored | {
        "speed", "inference_geo", "diagnostics", "billing_policy", "fallbacks", "fallback_credit_token",
        "server_timeout_minutes", "betas", "user_profile_id", "workspace_id",
        "mcp_servers", "container",  # They serve hosted tools.
    }  # fmt: skip

    messages: list[Turn] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    system: TextContent = []
    tools: list[Tool] = Field(default=[], max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: ToolChoice | None = None
    thinking: _Thinking | None = None
    output_config: _OutputConfig = _OutputConfig()
    output_format: _Format | None = None
    chat_template_kwargs: dict[str, Any] = {}

    @property
    def is_quick_to_preprocess(self) -> bool:
        return not (self.tools or self.output_config.format or self.output_format or self._has_format)

    def _request(self, options: Options) -> GenerationRequest:
        if sent := self.chat_template_kwargs.keys() & {"add_generation_prompt", "continue_final_message"}:
            raise InvalidRequestError(
                f"chat_template_kwargs may not set {min(sent)}. End the messages with the assistant's to continue it.",
                param="chat_template_kwargs",
            )
        own = {"output_format": self.output_format, "output_config.format": self.output_config.format}
        options.output_format = self._output_format(*(given.given_as(name) for name, given in own.items() if given))
        tools, choice, thinking = Toolset(self.tools), self.tool_choice, self.thinking
        messages = to_messages(self.system, self.messages, tools)
        continues = _ends_in_prefill(messages)
        efforts = (turn.output_config.effort for turn in reversed(self.messages) if turn.output_config)
        chat = ChatRequest(
            messages,
            options,
            tool_choice=choice.kind(self.tools) if choice else None,
            named_tool=choice.name if choice else "",
            parallel_tool_calls=not (choice and choice.disable_parallel_tool_use),
            template_kwargs=dict(self.chat_template_kwargs),
            add_generation_prompt=not continues,
            continue_final_message=continues,
            reasoning_effort=next(filter(None, efforts), self.output_config.effort),
            nearest_thinking=True,
        )
        tools.set_on(chat)
        self._set_reasoning(chat, thinking.budget_tokens if thinking else None)
        if thinking:
            chat.thinking = {"type": "disabled" if thinking.type == "between_tools" else thinking.type}
            chat.reasoning_effort = chat.reasoning_effort or thinking.effort
        return GenerationRequest([chat], options, add_special_tokens=self.add_special_tokens, prompt_field="messages")


class CountTokensBody(_PromptFields):
    # Clients count the very body that they are about to send.
    ignored = _PromptFields.ignored | {"max_tokens", "stream", "stop_sequences", *SamplingFields.model_fields}

    def to_request(self) -> GenerationRequest:
        return self._request(Options())


class MessagesBody(_PromptFields, GenerationBody, SamplingFields):
    max_tokens: TokenLimit
    stop_sequences: list[StopString] = Field(default=[], max_length=MAX_STOPS)

    def to_request(self) -> GenerationRequest:
        if NO_LIMIT < self.max_tokens < (self.min_tokens or 0):
            raise InvalidRequestError("min_tokens is more than max_tokens.", param="min_tokens")
        return replace(
            self._request(Options(self._sampling(), stream=self.stream)),
            max_tokens=self.max_tokens,
            clamps_max_tokens=True,  # Agents ask for more than many models' whole context.
            stop=[stop for stop in self.stop_sequences if stop],
            **self._request_fields(),
        )

    def encoder(
        self, request: GenerationRequest, child: ChildRequest, reply_id: str, model: str, vocabulary: Vocabulary
    ) -> MessagesEncoder:
        hides_thinking = self.thinking is not None and self.thinking.display == "omitted"
        return MessagesEncoder(reply_id, model, self.max_tokens, hides_thinking=hides_thinking)


def _ends_in_prefill(messages: list[Message]) -> bool:
    """Removes a final assistant turn that has nothing to continue."""
    if not messages or messages[-1]["role"] != "assistant" or messages[-1].get("tool_calls"):
        return False
    if not messages[-1]["content"]:
        messages.pop()
        return False
    return True
