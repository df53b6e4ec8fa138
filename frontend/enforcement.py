"""How a reply is held to its request's format and tools: by a grammar as it is written, and by a check at its end."""

from dataclasses import dataclass

from kvrelay.frontend.chat_request import ChatRequest, OutputFormat
from kvrelay.frontend.constraints import Constraint, OneOf
from kvrelay.frontend.extensions import ContentKind, Placement
from kvrelay.frontend.family import ModelFamily
from kvrelay.frontend.parsing.plain_calls import PLAIN_JSON
from kvrelay.frontend.parsing.reasoning import ReasoningState
from kvrelay.frontend.parsing.tools import Tool, ToolFormat
from kvrelay.frontend.reply import ReplyCheck


@dataclass(frozen=True, slots=True)
class Enforcement:
    constraint: Constraint | None = None
    check: ReplyCheck | None = None


def for_text(output: OutputFormat) -> Enforcement:
    """For the completion of a raw prompt."""
    return Enforcement(output.constraint())


def for_chat(
    family: ModelFamily, request: ChatRequest, tools: list[Tool], tool_format: ToolFormat | None, state: ReasoningState
) -> Enforcement:
    """`tools` are those that the reply may call."""
    return Enforcement(_constrain(family, request, tools, tool_format, state))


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
    if not parallel or any(tool.strict for tool in tools):
        return placed(tool_format.text_or_calls(tools, parallel=parallel), "text_or_calls")
    return None
