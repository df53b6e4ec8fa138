"""Enforces a request's format and tools: by a grammar while the reply is generated, and by a check at its end."""

from dataclasses import dataclass
from functools import partial
from typing import Any

from kvrelay.core.grammars import GrammarError
from kvrelay.frontend.chat_request import ChatRequest, OutputFormat
from kvrelay.frontend.constraints import Checked, Constraint, Expectation, Json, OneOf
from kvrelay.frontend.extensions import ContentKind, Placement
from kvrelay.frontend.grammar.compile_check import cannot_enforce
from kvrelay.frontend.grammar.reply_check import OutputCheck
from kvrelay.frontend.output.reply import ReplyCheck
from kvrelay.frontend.parsing.json_calls import arguments_schema
from kvrelay.frontend.parsing.plain_calls import PLAIN_JSON
from kvrelay.frontend.parsing.reasoning import ReasoningParser, ReasoningState
from kvrelay.frontend.parsing.tools import Text, Tool, ToolFormat
from kvrelay.frontend.prompt.model_family import ModelFamily
from kvrelay.frontend.schemas.normal_form import normalized
from kvrelay.frontend.schemas.relaxation import is_held_exactly


@dataclass(frozen=True, slots=True)
class Enforcement:
    constraint: Constraint | None = None
    check: ReplyCheck | None = None


def for_text(output: OutputFormat) -> Enforcement:
    """For the completion of a raw prompt."""
    return _checked(output.constraint(), OutputCheck(_unheld_format(output), {}, output.param))


def for_chat(
    family: ModelFamily, request: ChatRequest, tools: list[Tool], tool_format: ToolFormat | None, state: ReasoningState
) -> Enforcement:
    """`tools` are those that the reply may call."""
    if (constraint := _constrain(family, request, tools, tool_format, state)) is None:
        return Enforcement()
    output = None if request.forces_call else request.options.output_format
    # In free text the parser may find a call that the grammar did not: one in reasoning that never closes, say.
    is_free = output is None and not request.forces_call
    sees_json = not is_free and tool_format is not None and tool_format.writes_json
    arguments: dict[str, Expectation] = {}
    for tool in tools if tool_format else ():
        if tool.grammar:
            arguments[tool.name] = tool.grammar
        elif tool.strict and not (sees_json and _is_held(arguments_schema(tool), "tools")):
            arguments[tool.name] = Json(arguments_schema(tool))
    check = OutputCheck(
        _unheld_format(output) if output else None,
        arguments,
        output.param if output else "",
        answer_in=partial(_answer_in, family.reasoning, state, request.separate_reasoning) if family.reasoning else str,
    )
    return _checked(constraint, check)


def _checked(constraint: Constraint, check: OutputCheck) -> Enforcement:
    if not check.expectations:
        return Enforcement(constraint)
    return Enforcement(Checked(constraint, check.expectations), check)


def _unheld_format(output: OutputFormat) -> Json | None:
    """The schema, if its grammar admits invalid text."""
    return None if output.schema is None or _is_held(output.schema, output.param) else Json(output.schema)


def _is_held(schema: dict[str, Any], param: str) -> bool:
    try:
        return is_held_exactly(normalized(schema))
    except GrammarError as error:
        raise cannot_enforce(param, error) from None


def _answer_in(parser: ReasoningParser, state: ReasoningState, is_separated: bool, content: str) -> str:
    if not is_separated and (state.on or parser.splitter.always_runs):
        splitter = parser.splitter(parser, state, constrained=True, with_tools=False)
        content = "".join(piece.text for piece in splitter.push(content) + splitter.finish() if isinstance(piece, Text))
    # A splitter may leave the block in the content, for clients that parse its tags.
    return content.partition(parser.end)[2] if content.startswith(parser.start) else content


def _constrain(
    family: ModelFamily, request: ChatRequest, tools: list[Tool], tool_format: ToolFormat | None, state: ReasoningState
) -> Constraint | None:
    def placed(content: Constraint, kind: ContentKind) -> Constraint:
        parser = family.reasoning
        whole = family.placer.place_constraint(Placement(content, kind, parser, state)) if parser else None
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
    if not parallel or request.allowed_tools is not None or any(tool.strict or tool.grammar for tool in tools):
        return placed(tool_format.text_or_calls(tools, parallel=parallel), "text_or_calls")
    return None
