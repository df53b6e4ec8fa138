"""From a conversation to a prompt, a constraint, and the rules for reading the reply."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

from kvrelay.core.config import ServeConfig
from kvrelay.core.errors import InvalidRequestError
from kvrelay.core.tokenizer import Tokenizer
from kvrelay.frontend import history, thinking
from kvrelay.frontend.chat_request import ChatRequest, decode_arguments, text_of
from kvrelay.frontend.constraints import Constraint, OneOf
from kvrelay.frontend.extensions import ContentKind, Placement, Rendered
from kvrelay.frontend.family import ModelFamily
from kvrelay.frontend.parsing.plain_calls import PLAIN_JSON
from kvrelay.frontend.parsing.reasoning import ReasoningState
from kvrelay.frontend.parsing.tools import Tool, ToolFormat
from kvrelay.frontend.reply import ReplyRules
from kvrelay.frontend.templates.kwargs import check_kwargs
from kvrelay.frontend.templates.results import with_calls_as_text, with_result_as_text
from kvrelay.frontend.templates.template import ChatTemplate
from kvrelay.frontend.tool_prompt import with_tool_prompt


@dataclass(frozen=True, slots=True)
class ChatPlan:
    prompt: Rendered
    constraint: Constraint | None
    rules: ReplyRules


class ChatPlanner:
    def __init__(self, config: ServeConfig, family: ModelFamily, tokenizer: Tokenizer) -> None:
        self._config = config
        self._family = family
        self._tokenizer = tokenizer
        self._skipped_ids = lru_cache(self._specials_outside)

    def plan(self, request: ChatRequest) -> ChatPlan:
        extension, parser = self._family.extension, self._family.reasoning
        sent_kwargs = set(request.template_kwargs)  # Those that the server derives are exempt from the guard.
        history.check_size(request.messages)
        extension.preprocess(request, self._config)
        tools, tool_format = self._callable_tools(request)
        earlier_calls = sum(len(message.get("tool_calls", ())) for message in request.messages)
        prompt = self._render(request, sent_kwargs, tool_format)

        kwargs, state = request.template_kwargs, ReasoningState(on=False, inside=False)
        if parser:
            prefix = text_of(request.messages[-1]) if request.continue_final_message else None
            state = thinking.resolve(parser, kwargs, prompt.text, prefix)
        constraint = self._constrain(request, tools, tool_format, state)

        exact = request.options.output_format is not None or request.forces_call
        if exact and request.continue_final_message and text_of(request.messages[-1]):
            raise InvalidRequestError(
                "A message cannot be continued under a response format or a forced call, whose grammar starts afresh.",
                param="continue_final_message",
            )

        splitting = parser if request.separate_reasoning else None
        splitter = None
        if splitting and (state.on or splitting.splitter.always_runs or not exact):
            # With reasoning off, only a marker that begins the reply counts, as it does before constrained content.
            leading_only = exact or not (state.on or splitting.splitter.always_runs)
            splitter = partial(
                splitting.splitter, splitting, state, constrained=leading_only, with_tools=bool(tool_format)
            )
        markers = (parser.markers if parser else ()) + (tool_format.markers if tool_format else ())
        rules = ReplyRules(
            # The client must get the very text that the grammar saw.
            skipped_ids=frozenset() if exact else self._skipped_ids(markers),
            splitter=splitter,
            tool_parser=partial(tool_format.parser, tools) if tool_format else None,
            text_or_calls_only=exact,
            call_id=lambda name, index: (tool_format or PLAIN_JSON).call_id(name, earlier_calls + index),
            forces_content=thinking.forces_content(kwargs),
            may_hold_output=thinking.may_hold_output(splitting, state, kwargs),
            hidden_prompt_tokens=extension.hidden_prompt_tokens(request),
        )
        return ChatPlan(prompt, constraint, rules)

    def _callable_tools(self, request: ChatRequest) -> tuple[list[Tool], ToolFormat | None]:
        """The tools that the reply may call, and the format that it would call them in."""
        in_messages = self._family.extension.message_tools(request)
        if in_messages is None and any("tools" in message for message in request.messages):
            raise InvalidRequestError("This model does not take tools inside a message.", param="messages")
        tools = _as_tools(request.tools + (in_messages or []))
        if request.tool_choice == "required" and not tools:
            raise InvalidRequestError("tool_choice 'required' needs at least one tool.", param="tool_choice")
        if request.tool_choice == "named":
            tools = [tool for tool in tools[: len(request.tools)] if tool.name == request.named_tool]
            if not tools:
                raise InvalidRequestError(
                    f"tool_choice names {request.named_tool[:100]!r}, which is not in tools.", param="tool_choice"
                )
        if not tools or request.tool_choice == "none":
            return [], None
        if request.forces_call:
            return tools, self._family.tool_format or PLAIN_JSON
        return tools, self._family.tool_format or self._family.taught_format

    def _render(self, request: ChatRequest, sent_kwargs: set[str], tool_format: ToolFormat | None) -> Rendered:
        config, extension, parser = self._config, self._family.extension, self._family.reasoning
        if request.template and not config.allow_request_chat_template:
            raise InvalidRequestError(
                "chat_template needs a server that was started with --allow-request-chat-template.",
                param="chat_template",
            )
        tools = extension.dump_tools(request)
        template = self._family.templates.choose(request.template, with_tools=bool(tools))
        if self._family.taught_format:  # The template will be given no tools.
            template = self._family.templates.choose(request.template) or template
        if template is None and not extension.renders:
            raise InvalidRequestError(
                "This model has no chat template. Use /v1/completions, or start the server with --chat-template.",
                param="messages",
            )
        read = template.variables if template else frozenset(extension.renderer_kwargs)
        controls = {"thinking_mode", "reasoning_effort"} if parser else set()
        checkable = read | controls | set(extension.renderer_kwargs) if template and template.is_whole else None
        check_kwargs(sent_kwargs, checkable, only_warn=config.allow_unused_chat_template_kwargs)
        if not extension.resolves_thinking:
            thinking.write_switches(request, parser, read, config.default_thinking)
        # Errors name messages by their place in the request, so nothing has moved before this.
        messages = decode_arguments(request.messages, lenient=extension.keeps_unparsed_arguments)
        request.messages = history.with_results_beside_calls(history.without_billing_line(messages))
        if not request.messages:
            raise InvalidRequestError("The conversation is empty.", param="messages")
        if template is None:
            return extension.render(request, tools, self._tokenizer)
        return Rendered(self._fill(template, request, tools, tool_format))

    def _fill(
        self, template: ChatTemplate, request: ChatRequest, tools: list[dict[str, Any]], tool_format: ToolFormat | None
    ) -> str:
        """Tools, calls and results go in as text where the template has no place for them in the format in use."""
        taught = self._family.taught_format
        if taught or "tool_calls" not in template.source:
            written_in = self._family.tool_format or taught or PLAIN_JSON
            request.messages = [with_calls_as_text(message, written_in) for message in request.messages]
        if taught:
            request.messages = list(map(with_result_as_text, request.messages))
        if tools and (taught or "tools" not in template.variables):
            request.messages, tools = with_tool_prompt(request.messages, tools, tool_format), []
        return template.render(request, tools)

    def _constrain(
        self, request: ChatRequest, tools: list[Tool], tool_format: ToolFormat | None, state: ReasoningState
    ) -> Constraint | None:
        def placed(content: Constraint, kind: ContentKind) -> Constraint:
            parser = self._family.reasoning
            whole = self._family.placer.place_constraint(Placement(content, kind, parser, state)) if parser else None
            return content if whole is None else whole

        output, parallel = request.options.output_format, request.parallel_tool_calls
        formatted = None if output is None else placed(output.constraint(), "json" if output.is_json else "exact")
        if tool_format is None:
            return formatted
        forced = request.forces_call
        if forced or formatted is not None:
            content = tool_format.calls(tools, parallel=parallel and request.tool_choice != "named")
            calls = placed(content, "json" if tool_format is PLAIN_JSON else "calls")
            return calls if forced or formatted is None else OneOf(formatted, calls)
        if not parallel or any(tool.strict for tool in tools):
            return placed(tool_format.text_or_calls(tools, parallel=parallel), "text_or_calls")
        return None

    def _specials_outside(self, markers: tuple[str, ...]) -> frozenset[int]:
        """The special tokens that no parser needs."""
        vocabulary = self._tokenizer.vocabulary
        texts = {i: vocabulary.bytes_of(i).decode(errors="replace") for i in vocabulary.special_ids}
        return frozenset(i for i, text in texts.items() if not any(text in marker for marker in markers))


def _as_tools(definitions: Iterable[dict[str, Any]]) -> list[Tool]:
    tools: dict[str, Tool] = {}
    for function in (definition["function"] for definition in definitions):
        if (name := function["name"]) in tools:
            raise InvalidRequestError(f"The tool {name!r} is declared twice.", param="tools")
        tools[name] = Tool(name, function.get("parameters"), function.get("strict") is True)
    return list(tools.values())
