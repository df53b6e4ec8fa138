"""Which of a request's tools the reply may call. The prompt does not depend on it, so that its prefix stays cached."""

from typing import Any

from kvrelay.core.errors import InvalidRequestError
from kvrelay.frontend.chat_request import ChatRequest
from kvrelay.frontend.ignored_fields import note_ignored
from kvrelay.frontend.parsing.tools import Tool

# Tools that a provider runs itself, or that need a model that sees. A type may go on with a variant or a date.
HOSTED_TYPES = (
    "web_search", "web_fetch", "browser_search", "file_search", "code_interpreter", "code_execution",
    "image_generation", "computer", "mcp", "shell", "tool_search", "programmatic_tool_calling", "clock", "video",
    "builtin_function",
)  # fmt: skip


def is_hosted_type(kind: Any) -> bool:
    return isinstance(kind, str) and kind.startswith(HOSTED_TYPES)


def check_tools(request: ChatRequest) -> None:
    if not request.tools:  # A template says how to write a call only where it has tools.
        request.tools, request.deferred_tools = request.deferred_tools, []
    for kind in request.hosted_tools:
        note_ignored(f"tools[].{kind}")
    if request.hosted_tools and not request.tools and request.tool_choice != "none":
        # An agent would take whatever the model made up for the tool's findings.
        raise InvalidRequestError(
            f"The hosted tool {request.hosted_tools[0][:50]!r} cannot run here, and the request has no other tool.",
            param="tools",
        )


def callable_tools(request: ChatRequest, in_messages: list[dict[str, Any]]) -> list[Tool]:
    tools: dict[str, Tool] = {}
    declared = request.tools + request.deferred_tools
    for function in (definition["function"] for definition in declared + in_messages):
        if (name := function["name"]) in tools:
            raise InvalidRequestError(f"The tool {name!r} is declared twice.", param="tools")
        strict, grammar = function.get("strict") is True, request.tool_grammars.get(name)
        tools[name] = Tool(name, function.get("parameters"), strict, grammar)

    chosen = {request.named_tool} if request.tool_choice == "named" else request.allowed_tools
    if chosen is not None:
        if unknown := chosen - {definition["function"]["name"] for definition in declared}:
            raise InvalidRequestError(
                f"tool_choice names {min(unknown)[:100]!r}, which is not in tools.", param="tool_choice"
            )
        tools = {name: tool for name, tool in tools.items() if name in chosen}
    if request.tool_choice == "required" and not tools:
        raise InvalidRequestError("tool_choice needs at least one tool that is not hosted.", param="tool_choice")
    return [] if request.tool_choice == "none" else list(tools.values())
