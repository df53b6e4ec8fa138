"""A request's tools as the plain functions that a chat template knows.

A custom tool is a function of one string. A namespace is a prefix of its tools' names.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, cast

from kvrelay.core.errors import InvalidRequestError
from kvrelay.frontend.api.openai.responses.builtin_tools import BUILT_IN
from kvrelay.frontend.api.openai.responses.tools import (
    BuiltInTool,
    CustomTool,
    FunctionTool,
    HostedTool,
    Namespace,
    Tool,
    ToolChoice,
    ToolReference,
)
from kvrelay.frontend.chat_request import MAX_TOOLS, ChatRequest, ChoiceKind
from kvrelay.frontend.constraints import Grammar, Regex
from kvrelay.frontend.prompt.tool_access import is_hosted_type
from kvrelay.frontend.prompt.tool_prompt import loading_notice


def flat_name(namespace: str | None, name: str) -> str:
    """The name that the model sees."""
    return f"{namespace.rstrip('_')}__{name}" if namespace else name


@dataclass(frozen=True, slots=True)
class Callee:
    """A tool as the client knows it."""

    name: str
    namespace: str | None = None
    type: str = "function"


@dataclass(frozen=True, slots=True)
class _Function:
    callee: Callee
    fields: dict[str, Any]
    grammar: Regex | Grammar | None = None
    is_deferred: bool = False

    @property
    def name(self) -> str:
        return flat_name(self.callee.namespace, self.callee.name)

    def definition(self) -> dict[str, Any]:
        return {"type": "function", "function": {"name": self.name} | self.fields}


class Toolset:
    """The tools that open the prompt, and those that are shown where the conversation loads them."""

    def __init__(self, declared: list[Tool]) -> None:
        self._hosted: list[str] = []
        self._functions: dict[str, _Function] = {}  # A tool may be loaded again and again. Its last definition holds.
        self._opening: dict[str, _Function] = {}
        self._seen: dict[str, dict[str, Any]] = {}
        # Nothing would ever load a tool whose search is the provider's.
        defers = any(isinstance(tool, BuiltInTool) and tool.type == "tool_search" for tool in declared)
        for function in self._add(declared, "tools"):
            if not (defers and function.is_deferred):
                self._opening[function.name], self._seen[function.name] = function, function.fields

    @property
    def callees(self) -> dict[str, Callee]:
        return {name: function.callee for name, function in self._functions.items()}

    def load(self, tools: list[Tool], *, at_start: bool) -> str:
        """Returns the notice for the model. Tools loaded before its first turn join the opening ones, with none."""
        unseen = {it.name: it for it in self._add(tools, "input") if self._seen.get(it.name) != it.fields}
        self._seen |= {name: function.fields for name, function in unseen.items()}
        if at_start:
            self._opening |= unseen
        return "" if at_start else loading_notice(function.definition() for function in unseen.values())

    def set_on(self, chat: ChatRequest, choice: ToolChoice | None) -> None:
        chat.tools = [function.definition() for function in self._opening.values()]
        chat.deferred_tools = [it.definition() for name, it in self._functions.items() if name not in self._opening]
        chat.hosted_tools = self._hosted
        chat.tool_grammars = {name: it.grammar for name, it in self._functions.items() if it.grammar}
        if choice is None:
            return
        if choice.type == "allowed_tools":
            own = [tool for tool in choice.tools if not self._is_hosted(tool)]
            chat.tool_choice, chat.allowed_tools = choice.mode, frozenset(self._resolve(own))
        elif choice.is_mode:
            chat.tool_choice = cast("ChoiceKind", choice.type)
        elif choice.type in ("function", "custom", *BUILT_IN) and not self._is_hosted(choice):
            chat.tool_choice, chat.named_tool = "named", next(self._resolve([choice]))
        else:
            raise _bad_choice(f"cannot be of type {choice.type[:50]!r}. This server runs no hosted tools")

    def _add(self, tools: list[Tool], param: str) -> list[_Function]:
        self._hosted += (tool.type for tool in tools if isinstance(tool, HostedTool))
        functions = list(_flatten(tools))
        for function in functions:
            known = self._functions.get(function.name)
            if known and (param == "tools" or known.callee != function.callee):
                raise InvalidRequestError(f"The tool {function.name!r} is declared twice.", param=param)
            self._functions[function.name] = function
            if len(self._functions) > MAX_TOOLS:
                raise InvalidRequestError(f"A request may have {MAX_TOOLS} tools, in all namespaces.", param=param)
        return functions

    def _is_hosted(self, tool: ToolReference) -> bool:
        return is_hosted_type(tool.type) and tool.type not in self._functions

    def _resolve(self, tools: list[ToolReference]) -> Iterator[str]:
        callees = self.callees
        # Clients refer to a namespace's tool as `namespace.name`, or by its own name.
        aliases = {callee.name: name for name, callee in reversed(callees.items())}
        aliases |= {f"{callee.namespace}.{callee.name}": name for name, callee in callees.items() if callee.namespace}
        for tool in tools:
            if tool.type == "namespace":
                names = [name for name, callee in callees.items() if callee.namespace == tool.name]
            else:
                name = tool.type if tool.type in BUILT_IN else flat_name(tool.namespace, tool.name)
                names = [name] if name in callees else [aliases[name]] if name in aliases else []
            if not names:
                raise _bad_choice(f"names {(tool.name or tool.type)[:100]!r}, which is not in tools")
            yield from names


def _flatten(tools: Iterable[Tool]) -> Iterator[_Function]:
    for tool in tools:
        if isinstance(tool, BuiltInTool):
            yield _Function(Callee(tool.type, None, tool.type), tool.as_function())
        elif isinstance(tool, Namespace):
            for index, inner in enumerate(tool.tools):
                function = _function(inner, tool)
                if tool.description and index == 0:  # Once: on every tool it would multiply the prompt.
                    about = f"About the {flat_name(tool.name, '*')} tools: {tool.description}"
                    function.fields["description"] = f"{inner.description or ''}\n\n{about}".lstrip()
                yield function
        elif not isinstance(tool, HostedTool):
            yield _function(tool, None)


def _function(tool: FunctionTool | CustomTool, namespace: Namespace | None) -> _Function:
    return _Function(
        Callee(tool.name, namespace.name if namespace else None, tool.type),
        tool.as_function(),
        tool.grammar if isinstance(tool, CustomTool) else None,
        bool(tool.defer_loading or (namespace and namespace.defer_loading)),
    )


def _bad_choice(problem: str) -> InvalidRequestError:
    return InvalidRequestError(f"tool_choice {problem}.", param="tool_choice")
