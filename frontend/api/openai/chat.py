"""POST /v1/chat/completions."""

from dataclasses import replace
from itertools import groupby
from typing import Annotated, Any, cast

from pydantic import Field, PlainValidator

from kvrelay.core.errors import InvalidRequestError
from kvrelay.core.tokenization.vocabulary import Vocabulary
from kvrelay.frontend.api.fields.bodies import Fields
from kvrelay.frontend.api.fields.reasoning import Effort, ReasoningFields
from kvrelay.frontend.api.openai.encoder import OpenAIEncoder, logprob_entries
from kvrelay.frontend.api.openai.fields import MAX_LOGPROBS, OpenAIBody
from kvrelay.frontend.api.openai.messages import Message, ToolDefinition
from kvrelay.frontend.api.openai.prediction import PredictedContent
from kvrelay.frontend.api.openai.tool_choice import ToolChoice, set_tools
from kvrelay.frontend.chat_request import MAX_MESSAGES, MAX_TOOLS, ChatRequest
from kvrelay.frontend.generation.request import NO_LIMIT, ChildRequest, GenerationRequest
from kvrelay.frontend.output.events import Call, Delta, Part, Usage
from kvrelay.frontend.parsing.reasoning import Thought


def _thinking(value: Any) -> bool | dict[str, Any]:
    if not isinstance(value, bool | dict):
        raise ValueError("it must be a boolean or an object")
    budget = value.get("budget_tokens") if isinstance(value, dict) else None
    if budget is not None and (type(budget) is not int or budget < NO_LIMIT):
        raise ValueError("its budget_tokens must be a number of tokens")
    return value if isinstance(value, bool) else {key: item for key, item in value.items() if item is not None}


class _Reasoning(Fields):
    """OpenRouter's form, which SGLang takes too."""

    path = "reasoning."
    ignored = frozenset({"summary"})

    effort: Effort | None = None
    enabled: bool | None = None
    exclude: bool = False
    max_tokens: int | None = Field(default=None, ge=NO_LIMIT)


class ChatBody(OpenAIBody, ReasoningFields):
    messages: list[Message] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    logprobs: bool = False
    top_logprobs: int = Field(default=0, ge=0, le=MAX_LOGPROBS)
    prediction: PredictedContent | None = None

    tools: list[ToolDefinition] = Field(default_factory=list, max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: ToolChoice = None
    parallel_tool_calls: bool = True

    reasoning: _Reasoning | None = None
    thinking: Annotated[
        bool | dict[str, Any] | None, PlainValidator(_thinking, json_schema_input_type=bool | dict[str, Any] | None)
    ] = None
    separate_reasoning: bool = True

    chat_template: str | None = Field(default=None, max_length=2**18)
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False

    @property
    def is_quick_to_preprocess(self) -> bool:
        has_tools = self.tools or any(message.tools for message in self.messages)
        return super().is_quick_to_preprocess and not (has_tools or self.chat_template)

    def to_request(self) -> GenerationRequest:
        if self.top_logprobs and not self.logprobs:
            raise InvalidRequestError("top_logprobs needs logprobs to be true.", param="top_logprobs")
        is_prefix = any(last.prefix or last.partial for last in self.messages[-1:])
        kwargs = dict(self.chat_template_kwargs)
        continues = kwargs.pop("continue_final_message", self.continue_final_message or is_prefix)
        opens_turn = kwargs.pop("add_generation_prompt", self.add_generation_prompt)
        if not (isinstance(continues, bool) and isinstance(opens_turn, bool | None)):
            raise InvalidRequestError(
                "continue_final_message and add_generation_prompt must be booleans.", param="chat_template_kwargs"
            )
        if continues and opens_turn:
            raise InvalidRequestError(
                "continue_final_message and add_generation_prompt cannot both be true.", param="add_generation_prompt"
            )
        request = self._request([], self.top_logprobs if self.logprobs else None, prompt_field="messages")
        request.prediction = self.prediction.text if self.prediction else None
        thinking = self.thinking.copy() if isinstance(self.thinking, dict) else self.thinking
        budget = thinking.pop("budget_tokens", None) if isinstance(thinking, dict) else None
        chat = ChatRequest(
            [message.to_dict(index) for index, message in enumerate(self.messages)],
            request.options,
            parallel_tool_calls=self.parallel_tool_calls,
            template_kwargs=kwargs,
            template=self.chat_template,
            add_generation_prompt=opens_turn is not False and not continues,
            continue_final_message=continues,
            thinking=thinking,
            separate_reasoning=self.separate_reasoning,
        )
        set_tools(chat, cast("list[dict[str, Any]]", self.tools), self.tool_choice)
        if reasoning := self.reasoning:
            chat.thinking = reasoning.enabled if thinking is None else thinking
            chat.reasoning_effort, chat.include_reasoning = reasoning.effort, not reasoning.exclude
            budget = reasoning.max_tokens if budget is None else budget
        self._set_reasoning(chat, budget)
        request.prompts.append(chat)
        return request

    def encoder(
        self, request: GenerationRequest, child: ChildRequest, reply_id: str, model: str, vocabulary: Vocabulary
    ) -> "ChatEncoder":
        return ChatEncoder(request, reply_id, model, vocabulary)


class ChatEncoder(OpenAIEncoder):
    id_prefix = "chatcmpl-"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def stream_start(self, num_choices: int, usage: Usage) -> bytes:
        super().stream_start(num_choices, usage)
        opening = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
        return b"".join(self._chunk(choices=[{"index": index, **opening}]) for index in range(num_choices))

    def stream_in_full(self, delta: Delta) -> bytes:
        """Reasoning, content and each call get chunks of their own, as many clients read only one thing in a delta.

        For the same reason, an end that comes with several tokens follows their text.
        """
        write, ends_apart = super().stream_in_full, delta.finish and len(delta.tokens) > 1
        if len(delta.parts) < 2 and not ends_apart:
            return write(delta)
        runs = [list(run) for _, run in groupby(delta.parts, _field_of)]
        last = replace(delta, parts=[] if ends_apart else runs.pop())
        return b"".join(write(Delta(delta.index, run, [])) for run in runs) + write(last)

    def _content(self, delta: Delta, *, whole: bool) -> dict[str, Any]:
        text, reasoning, calls = delta.text, delta.reasoning, delta.calls
        fields: dict[str, Any] = {"content": text} if text else {}
        if whole:
            fields = {"role": "assistant", "content": text or (None if reasoning or calls else ""), "refusal": None}
        if reasoning or whole:
            fields["reasoning_content"] = fields["reasoning"] = reasoning or None
        if calls:
            fields["tool_calls"] = [_call(call) if whole else {"index": call.index} | _call(call) for call in calls]
        return {"message" if whole else "delta": fields}

    def _logprobs(self, delta: Delta) -> dict[str, Any]:
        return {"content": logprob_entries(delta.text_tokens, self._vocabulary), "refusal": None}

    def _has_logprobs(self, delta: Delta) -> bool:
        return bool(delta.text_tokens or (delta.finish and super()._has_logprobs(delta)))


def _field_of(part: Part) -> int | str:
    return part.index if isinstance(part, Call) else "reasoning" if isinstance(part, Thought) else "content"


def _call(call: Call) -> dict[str, Any]:
    if call.name is None:
        return {"function": {"arguments": call.arguments}}
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
