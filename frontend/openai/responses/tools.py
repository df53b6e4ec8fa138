"""A request's tools, and how they become the plain functions that a chat template knows.

A custom tool is a function of one string. A namespace is a prefix of its tools' names.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self, TypeAlias, cast

from pydantic import BeforeValidator, ConfigDict, Field, PlainValidator, model_validator

from kvrelay.core.errors import InvalidRequestError
from kvrelay.frontend.bodies import Fields
from kvrelay.frontend.chat_request import MAX_TOOLS, ChoiceKind

CUSTOM_ARGUMENT = "input"

# Tools that OpenAI runs, or whose definitions only its models know. A type may go on with a variant or a date.
_HOSTED = (
    "web_search", "file_search", "code_interpreter", "image_generation", "computer", "mcp", "local_shell", "shell",
    "apply_patch", "tool_search", "programmatic_tool_calling", "clock", "video",
)  # fmt: skip


def is_hosted(kind: Any) -> bool:
    return isinstance(kind, str) and kind.startswith(_HOSTED)


class _Named(Fields):
    ignored = frozenset({"allowed_callers", "async", "defer_loading", "output_schema"})

    name: str = Field(max_length=256, pattern=r"^[A-Za-z0-9_.-]+$")
    description: str | None = None


class FunctionTool(_Named):
    type: Literal["function"]
    parameters: dict[str, Any] | None = None
    strict: bool | None = None

    def as_function(self) -> dict[str, Any]:
        # A template prints the whole definition, in which a false `strict` would only cost tokens.
        fields = {"description": self.description, "parameters": self.parameters, "strict": self.strict or None}
        return {name: value for name, value in fields.items() if value is not None}


class CustomFormat(Fields):
    type: Literal["text", "grammar"]
    syntax: Literal["lark", "regex"] | None = None
    definition: str | None = None

    @model_validator(mode="after")
    def _check_grammar(self) -> Self:
        if not (self.type == "grammar") == bool(self.syntax) == bool(self.definition):
            raise ValueError("a syntax and a definition are needed with the type 'grammar', and only with it")
        return self


class CustomTool(_Named):
    type: Literal["custom"]
    format: CustomFormat | None = None

    def as_function(self) -> dict[str, Any]:
        about = "The tool's whole input, as plain text."
        if self.format and self.format.definition:
            about += f" It must match this {self.format.syntax} grammar:\n{self.format.definition}"
        parameters = {
            "type": "object",
            "properties": {CUSTOM_ARGUMENT: {"type": "string", "description": about}},
            "required": [CUSTOM_ARGUMENT],
            "additionalProperties": False,
        }
        return {"description": self.description or "", "parameters": parameters}


def _callable_tool(value: Any) -> FunctionTool | CustomTool:
    match value:
        case {"type": "custom"}:
            return CustomTool.model_validate(value)
        case {"type": kind} if kind != "function":
            raise ValueError(f"a tool of type {str(kind)[:50]!r} is not supported")
        case {"function": _}:
            raise ValueError("in this API a function's name and parameters stand beside 'type', not under 'function'")
    return FunctionTool.model_validate(value)


class Namespace(_Named):
    type: Literal["namespace"]
    tools: list[
        Annotated[
            FunctionTool | CustomTool, PlainValidator(_callable_tool, json_schema_input_type=FunctionTool | CustomTool)
        ]
    ] = Field(max_length=MAX_TOOLS, fail_fast=True)

    def described(self) -> dict[str, Any]:
        tools = [tool.model_dump(exclude_none=True) for tool in self.tools]
        return {"type": self.type, "name": self.name, "description": self.description or "", "tools": tools}


class HostedTool(Fields):
    model_config = ConfigDict(extra="ignore")

    type: str = Field(pattern=f"^({'|'.join(_HOSTED)})")


_AnyTool: TypeAlias = FunctionTool | CustomTool | Namespace | HostedTool


def _tool(value: Any) -> _AnyTool:
    """Chooses by hand, because a union would put its branches' names into an error's `param`."""
    match value:
        case {"type": "namespace"}:
            return Namespace.model_validate(value)
        case {"type": kind} if is_hosted(kind):
            return HostedTool(type=kind)
    return _callable_tool(value)


Tool = Annotated[_AnyTool, PlainValidator(_tool, json_schema_input_type=_AnyTool)]


class ToolReference(Fields):
    model_config = ConfigDict(extra="ignore")

    type: str
    name: str = ""
    namespace: str | None = None


class ToolChoice(ToolReference):
    """One tool, or with the type `allowed_tools` a subset. A bare mode is held as its `type`."""

    mode: Literal["auto", "required"] = "auto"
    tools: list[ToolReference] = Field(default=[], max_length=MAX_TOOLS, fail_fast=True)

    @property
    def is_mode(self) -> bool:
        return self.type in ("none", "auto", "required")

    def described(self) -> str | dict[str, Any]:
        if self.type == "allowed_tools":
            tools = [tool.model_dump(exclude_defaults=True) for tool in self.tools]
            return {"type": self.type, "mode": self.mode, "tools": tools}
        return self.type if self.is_mode else {"type": self.type, "name": self.name}


ToolChoiceField = Annotated[
    ToolChoice | None,
    BeforeValidator(
        lambda value: {"type": value} if isinstance(value, str) else value,
        json_schema_input_type=Literal["none", "auto", "required"] | ToolChoice | None,
    ),
]


def flat_name(namespace: str | None, name: str) -> str:
    """The name that the model sees."""
    return f"{namespace.rstrip('_')}__{name}" if namespace else name


@dataclass(frozen=True, slots=True)
class Callee:
    """A tool as the client knows it."""

    name: str
    namespace: str | None = None
    is_custom: bool = False


class Toolset:
    def __init__(self, declared: Iterable[Tool], added: Iterable[Tool]) -> None:
        """`added` come from the input, where a tool may be loaded again and again. Its last definition holds."""
        self.callees: dict[str, Callee] = {}
        self._functions: dict[str, dict[str, Any]] = {}
        for param, tools in (("tools", declared), ("input", added)):
            for callee, function in _flatten(tools):
                name = flat_name(callee.namespace, callee.name)
                if name in self.callees and (param == "tools" or self.callees[name] != callee):
                    raise InvalidRequestError(f"The tool {name!r} is declared twice.", param=param)
                self.callees[name] = callee
                self._functions[name] = {"type": "function", "function": {"name": name} | function}
                if len(self.callees) > MAX_TOOLS:
                    raise InvalidRequestError(f"A request may have {MAX_TOOLS} tools, in all namespaces.", param=param)
        # Clients refer to a namespace's tool as `namespace.name`, or by its own name.
        inner = [(callee, name) for name, callee in self.callees.items() if callee.namespace]
        self._aliases = {callee.name: name for callee, name in reversed(inner)}
        self._aliases |= {f"{callee.namespace}.{callee.name}": name for callee, name in inner}

    def choose(self, choice: ToolChoice | None) -> tuple[list[dict[str, Any]], ChoiceKind | None, str]:
        """A `ChatRequest`'s `tools`, `tool_choice` and `named_tool`."""
        functions = list(self._functions.values())
        if choice is None:
            return functions, None, ""
        mode = choice.type
        if choice.type == "allowed_tools":
            allowed = {name for tool in choice.tools if not is_hosted(tool.type) for name in self._resolve(tool)}
            functions, mode = [self._functions[name] for name in self._functions if name in allowed], choice.mode
        elif choice.type in ("function", "custom"):
            return functions, "named", self._resolve(choice)[0]
        elif not choice.is_mode:
            raise _bad_choice(f"cannot be of type {choice.type[:50]!r}. This server runs no hosted tools")
        if mode == "required" and not functions:
            raise _bad_choice("requires a call, and allows no function or custom tool. Hosted tools are not run here")
        return functions, cast("ChoiceKind", mode), ""

    def _resolve(self, tool: ToolReference) -> list[str]:
        if tool.type == "namespace":
            names = [name for name, callee in self.callees.items() if callee.namespace == tool.name]
        else:
            name = flat_name(tool.namespace, tool.name)
            names = [name] if name in self.callees else [self._aliases[name]] if name in self._aliases else []
        if not names:
            raise _bad_choice(f"names {tool.name[:100]!r}, which is not in tools")
        return names


def _flatten(tools: Iterable[Tool]) -> Iterator[tuple[Callee, dict[str, Any]]]:
    for tool in tools:
        if isinstance(tool, FunctionTool | CustomTool):
            yield Callee(tool.name, None, isinstance(tool, CustomTool)), tool.as_function()
        elif isinstance(tool, Namespace):
            for index, inner in enumerate(tool.tools):
                function = inner.as_function()
                if tool.description and index == 0:  # Once: on every tool it would multiply the prompt.
                    about = f"About the {flat_name(tool.name, '*')} tools: {tool.description}"
                    function["description"] = f"{inner.description or ''}\n\n{about}".lstrip()
                yield Callee(inner.name, tool.name, isinstance(inner, CustomTool)), function


def _bad_choice(problem: str) -> InvalidRequestError:
    return InvalidRequestError(f"tool_choice {problem}.", param="tool_choice")
