"""The shapes of a request's tools, and of its choice among them."""

from typing import Annotated, Any, Literal, Self, TypeAlias

from pydantic import BeforeValidator, Field, PlainValidator, model_validator

from kvrelay.frontend.api.fields.bodies import Fields
from kvrelay.frontend.api.openai.responses.builtin_tools import BUILT_IN
from kvrelay.frontend.chat_request import MAX_TOOLS, TOOL_NAME, custom_parameters
from kvrelay.frontend.constraints import Grammar, Regex
from kvrelay.frontend.prompt.tool_access import HOSTED_TYPES, is_hosted_type


class _Named(Fields):
    path = "tools[]."
    ignored = frozenset({"allowed_callers", "async", "output_schema", "cache_control"})

    name: str = Field(max_length=256, pattern=TOOL_NAME)
    description: str | None = None
    defer_loading: bool | None = None


class FunctionTool(_Named):
    type: Literal["function"]
    parameters: dict[str, Any] | None = None
    strict: bool | None = None

    def as_function(self) -> dict[str, Any]:
        # A template prints the whole definition, in which a false `strict` would only cost tokens.
        fields = {"description": self.description, "parameters": self.parameters, "strict": self.strict or None}
        return {name: value for name, value in fields.items() if value is not None}

    def described(self) -> dict[str, Any]:
        return dict.fromkeys(("description", "parameters", "strict")) | self.model_dump(exclude_none=True)


class CustomFormat(Fields):
    path = "tools[].format."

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

    @property
    def grammar(self) -> Regex | Grammar | None:
        if not (self.format and self.format.definition):
            return None
        return (Regex if self.format.syntax == "regex" else Grammar)(self.format.definition)

    def described(self) -> dict[str, Any]:
        return self.model_dump(exclude_none=True)

    def as_function(self) -> dict[str, Any]:
        about = "The tool's whole input, as plain text."
        if self.format and self.format.definition:
            about += f" It must match this {self.format.syntax} grammar:\n{self.format.definition}"
        return {"description": self.description or "", "parameters": custom_parameters(description=about)}


def _callable_tool(value: Any) -> FunctionTool | CustomTool:
    match value:
        case {"type": "custom"}:
            return CustomTool.model_validate(value)
        case {"type": kind} if kind != "function":
            raise ValueError(f"a tool of type {str(kind)[:50]!r} is not supported")
        case {"function": _}:
            raise ValueError("in this API a function's name and parameters stand beside 'type', not under 'function'")
    return FunctionTool.model_validate(value)


_Callable = FunctionTool | CustomTool
_InnerTool = Annotated[_Callable, PlainValidator(_callable_tool, json_schema_input_type=_Callable)]


class Namespace(_Named):
    type: Literal["namespace"]
    tools: list[_InnerTool] = Field(max_length=MAX_TOOLS, fail_fast=True)

    def described(self) -> dict[str, Any]:
        tools = [tool.described() for tool in self.tools]
        return {"type": self.type, "name": self.name, "description": self.description or "", "tools": tools}


class _Environment(Fields):
    path = "tools[].environment."
    ignored = frozenset({"skills"})

    type: Literal["local"]


class BuiltInTool(Fields):
    path = "tools[]."
    ignored = frozenset({"allowed_callers"})

    type: Literal["shell", "local_shell", "apply_patch", "tool_search"]
    environment: _Environment | None = None
    execution: Literal["client"] | None = None
    description: str | None = None
    parameters: dict[str, Any] | None = None

    def as_function(self) -> dict[str, Any]:
        given = self.model_dump(include={"description", "parameters"}, exclude_none=True)
        return BUILT_IN[self.type].as_function() | given

    def described(self) -> dict[str, Any]:
        return self.model_dump(exclude_none=True)


class HostedTool(Fields):
    type: str = Field(pattern=f"^({'|'.join(HOSTED_TYPES)})")


_AnyTool: TypeAlias = FunctionTool | CustomTool | Namespace | BuiltInTool | HostedTool


def _runs_on_client(tool: dict[str, Any]) -> bool:
    match tool:
        case {"type": "shell", "environment": {"type": place}}:
            return bool(place == "local")
        case {"type": "tool_search"}:
            return tool.get("execution") == "client"
    return tool.get("type") in tuple(BUILT_IN)


def _tool(value: Any) -> _AnyTool:
    """Chooses by hand, because a union would put its branches' names into an error's `param`."""
    match value:
        case {"type": "namespace"}:
            return Namespace.model_validate(value)
        case dict() if _runs_on_client(value):
            return BuiltInTool.model_validate(value)
        case {"type": kind} if is_hosted_type(kind):
            return HostedTool(type=kind)
    return _callable_tool(value)


Tool = Annotated[_AnyTool, PlainValidator(_tool, json_schema_input_type=_AnyTool)]


class ToolReference(Fields):
    path = "tool_choice."

    type: str
    name: str = ""
    namespace: str | None = None


class ToolChoice(ToolReference):
    """One tool, or with the type `allowed_tools` a subset. A bare mode is held as its `type`."""

    mode: Literal["none", "auto", "required"] = "auto"
    tools: list[ToolReference] = Field(default=[], max_length=MAX_TOOLS, fail_fast=True)

    @property
    def is_mode(self) -> bool:
        return self.type in ("none", "auto", "required")

    def described(self) -> str | dict[str, Any]:
        if self.type == "allowed_tools":
            own = (tool for tool in self.tools if tool.type in BUILT_IN or not is_hosted_type(tool.type))
            tools = [tool.model_dump(exclude_defaults=True) for tool in own]
            return {"type": self.type, "mode": self.mode, "tools": tools}
        return self.type if self.is_mode else self.model_dump(exclude_defaults=True)


ToolChoiceField = Annotated[
    ToolChoice | None,
    BeforeValidator(
        lambda value: {"type": value} if isinstance(value, str) else value,
        json_schema_input_type=Literal["none", "auto", "required"] | ToolChoice | None,
    ),
]
