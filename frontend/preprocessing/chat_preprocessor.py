"""From a conversation to a prompt, a constraint, and the rules for reading the reply."""

from dataclasses import dataclass
from functools import cached_property, lru_cache, partial

from kvrelay.core.config import ServeConfig
from kvrelay.core.errors import InvalidRequestError
from kvrelay.core.tokenizer import Tokenizer
from kvrelay.frontend.chat_request import ChatRequest, Message, text_of
from kvrelay.frontend.constraints import Constraint
from kvrelay.frontend.extensions import Rendered
from kvrelay.frontend.output.dummy_spaces import NO_DUMMY_SPACES, encode_reply, in_chat
from kvrelay.frontend.output.reply import ReasoningLimit, ReplyRules
from kvrelay.frontend.parsing.plain_calls import PLAIN_JSON
from kvrelay.frontend.parsing.reasoning import ReasoningParser, ReasoningState, Splitter
from kvrelay.frontend.parsing.tools import Tool, ToolFormat
from kvrelay.frontend.preprocessing import enforcement
from kvrelay.frontend.prompt import history, thinking, tool_access
from kvrelay.frontend.prompt.model_family import ModelFamily
from kvrelay.frontend.prompt.renderer import PromptRenderer


@dataclass(frozen=True, slots=True)
class ReplySetup:
    rules: ReplyRules
    constraint: Constraint | None = None
    discouraged_id: int | None = None  # The token that begins a call, where the prompt has tools and none is allowed.


class ChatPreprocessor:
    def __init__(self, config: ServeConfig, family: ModelFamily, tokenizer: Tokenizer) -> None:
        self._config = config
        self._family = family
        self._tokenizer = tokenizer
        self._renderer = PromptRenderer(config, family, tokenizer)
        self._encoded = lru_cache(partial(encode_reply, tokenizer))  # For the closer.
        self._skipped_ids = lru_cache(self._specials_outside)

    def preprocess(self, request: ChatRequest) -> tuple[Rendered, ReplySetup]:
        extension, parser = self._family.extension, self._family.reasoning
        sent_kwargs = set(request.template_kwargs)  # Those that the server derives are exempt from the guard.
        tool_access.check_tools(request)
        request.messages = self._history(request)
        extension.preprocess(request, self._config)
        tools, tool_format = self._callable_tools(request)
        earlier_calls = sum(len(message.get("tool_calls", ())) for message in request.messages)
        prompt = self._renderer.render(request, sent_kwargs)

        kwargs, state = request.template_kwargs, ReasoningState(on=False, inside=False)
        if parser:
            prefix = text_of(request.messages[-1]) if request.continue_final_message else None
            state = thinking.resolve(parser, kwargs, prompt.text, prefix)
        enforced = enforcement.for_chat(self._family, request, tools, tool_format, state)

        exact = request.options.output_format is not None or request.forces_call
        continues = request.continue_final_message and bool(text_of(request.messages[-1]))
        if exact and continues:
            raise InvalidRequestError(
                "A message cannot be continued under a response format or a forced call, whose grammar starts afresh.",
                param="continue_final_message",
            )

        separates = request.separate_reasoning or not request.include_reasoning
        splitter = limit = None
        if parser and (state.on or parser.splitter.always_runs or not exact):
            splitter = partial(_start_splitter, parser, state, tool_format, constrained=exact)
            if request.thinking_budget is not None:
                limit = ReasoningLimit(request.thinking_budget, parser.end, self._encoded(parser.end))
        withholds = thinking.forces_content(kwargs) or not request.include_reasoning
        markers = (parser.markers if parser else ()) + (tool_format.markers if tool_format else ())
        rules = ReplyRules(
            # The client must get the very text that the grammar saw.
            skipped_ids=frozenset() if exact else self._skipped_ids(markers),
            dummy_spaces=NO_DUMMY_SPACES if exact else in_chat(self._tokenizer, markers, continues=continues),
            splitter=splitter,
            separates_reasoning=separates,
            hides_reasoning=not request.include_reasoning,
            reasoning_limit=limit,
            tool_parser=partial(tool_format.parser, tools) if tool_format else None,
            callable_names={tool.name for tool in tools},
            parallel_calls=request.parallel_tool_calls,
            text_or_calls_only=exact,
            call_id=lambda name, index: (tool_format or PLAIN_JSON).call_id(name, earlier_calls + index),
            forces_content=thinking.forces_content(kwargs),
            may_hold_output=withholds and separates and thinking.may_reason(parser, state),
            hidden_prompt_tokens=extension.hidden_prompt_tokens(request),
            check=enforced.check,
            scores_content_only=True,
        )
        return prompt, ReplySetup(rules, enforced.constraint, self._opener_id if request.tools and not tools else None)

    def prompt_alone(self, request: ChatRequest) -> Rendered:
        request.messages = self._history(request)
        self._family.extension.preprocess(request, self._config)
        return self._renderer.render(request, set())

    def _history(self, request: ChatRequest) -> list[Message]:
        history.check_size(request.messages)
        messages, family = request.messages, self._family
        ended = len(messages) - request.continue_final_message
        earlier = history.with_reasoning_separated(
            messages[:ended], family.reasoning, may_start_inside=family.may_start_inside
        )
        return earlier + messages[ended:]

    @cached_property
    def _opener_id(self) -> int | None:
        opener = getattr(self._family.tool_format, "trigger", None)
        return next((i for i, text in self._tokenizer.vocabulary.added.items() if text == opener), None)

    def _callable_tools(self, request: ChatRequest) -> tuple[list[Tool], ToolFormat | None]:
        """The tools that the reply may call, and the format that it would call them in."""
        in_messages = self._family.extension.message_tools(request)
        if in_messages is None and any("tools" in message for message in request.messages):
            raise InvalidRequestError("This model does not take tools inside a message.", param="messages")
        if not (tools := tool_access.callable_tools(request, in_messages or [])):
            return [], None
        if request.forces_call:
            return tools, self._family.tool_format or PLAIN_JSON
        return tools, self._family.tool_format or self._family.taught_format

    def _specials_outside(self, markers: tuple[str, ...]) -> frozenset[int]:
        """The special tokens that no parser needs."""
        vocabulary = self._tokenizer.vocabulary
        texts = {i: vocabulary.bytes_of(i).decode(errors="replace") for i in vocabulary.special_ids}
        return frozenset(i for i, text in texts.items() if not any(text in marker for marker in markers))


def _start_splitter(
    parser: ReasoningParser, state: ReasoningState, tool_format: ToolFormat | None, *, constrained: bool
) -> Splitter:
    splitter = parser.splitter(parser, state, constrained=constrained, with_tools=tool_format is not None)
    splitter.call_markers = tool_format.markers if tool_format else ()
    return splitter
