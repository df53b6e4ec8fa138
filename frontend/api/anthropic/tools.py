"""A request's tools and its choice among them."""

import json
import re
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from kvrelay.core.errors import InvalidRequestError
from kvrelay.frontend.api.anthropic import builtin_tools
from kvrelay.frontend.api.fields.bodies import Fields
from kvrelay.frontend.chat_request import TOOL_NAME, ChatRequest, ChoiceKind
from kvrelay.frontend.prompt.tool_prompt import loading_notice

_BUILT_IN = re.compile(r"[a-z0-9_]{1,100}_\d{8}|mcp_toolset|tool_search_tool_(regex|bm25)")
_KINDS: dict[str, ChoiceKind] = {"auto": "auto", "any": "required", "tool": "named", "none": "none"}


class Tool(Fields):
    path = "tools[]."
    ignored = frozenset({"cache_control", "eager_input_streaming", "max_characters"})  # Arguments always stream.

    type: str = "custom"
    name: str | None = Field(default=None, max_length=256, pattern=TOOL_NAME)
    description: str = ""
    input_schema: dict[str, Any] | None = None
    input_examples: list[dict[str, Any]] = Field(default=[], fail_fast=True)
    strict: bool = False
    defer_loading: bool = False
    allowed_callers: list[str] = Field(default=["direct"], fail_fast=True)

    @model_validator(mode="before")
    @classmethod
    def _read_built_in(cls, data: Any) -> Any:
        if isinstance(data, dict) and data.get("type") not in (None, "custom"):
            if not (isinstance(data["type"], str) and _BUILT_IN.fullmatch(data["type"])):
                raise ValueError(
                    "its type is not known. A tool of your own has a name and an input_schema, and no type"
                )
            if (described := builtin_tools.describe(data["type"])) is None:
                return {"type": data["type"], "name": data.get("name")}  # A hosted tool's settings go with it.
            return data | {"type": "custom", "description": described[0], "input_schema": described[1]}
        return data

    @model_validator(mode="after")
    def _check_name(self) -> Self:
        if self.type == "custom" and self.name is None:
            raise ValueError("it needs a name")
        return self

    @property
    def is_callable(self) -> bool:
        """The others are run by the provider, or need a model that sees."""
        return self.type == "custom" and "direct" in self.allowed_callers

    def definition(self) -> dict[str, Any]:
        examples = [f"Example input: {json.dumps(example, ensure_ascii=False)}" for example in self.input_examples]
        function = {
            "name": self.name,
            "description": "\n".join(filter(None, [self.description, *examples])),
            "parameters": self.input_schema or {"type": "object", "properties": {}},
        }
        return {"type": "function", "function": function | ({"strict": True} if self.strict else {})}


class Toolset:
    """The tools that open the prompt, and those that are shown where the conversation loads them."""

    def __init__(self, tools: list[Tool]) -> None:
        self._hosted = [tool.type for tool in tools if not tool.is_callable]
        # Nothing would ever load a tool whose search is the provider's.
        defers = not any(kind.startswith("tool_search") for kind in self._hosted)
        own = [tool for tool in tools if tool.is_callable]
        self._opening = [tool.definition() for tool in own if not (defers and tool.defer_loading)]
        self._deferred = {tool.name or "": tool.definition() for tool in own if defers and tool.defer_loading}
        self._unseen = set(self._deferred)
        self._removed: set[str] = set()

    def load(self, name: str) -> str:
        """Returns the notice for the model, as do `add` and `remove`."""
        self._removed.discard(name)
        if name not in self._unseen:
            return f"The tool {name} is available."
        self._unseen.remove(name)
        return loading_notice([self._deferred[name]])

    def add(self, tool: Tool) -> str:
        if not (tool.is_callable and tool.name):
            self._hosted.append(tool.type)
            return ""
        if all(known["function"]["name"] != tool.name for known in self._opening):
            self._deferred[tool.name] = tool.definition()
        self._removed.discard(tool.name)
        self._unseen.discard(tool.name)
        return loading_notice([tool.definition()])

    def remove(self, name: str) -> str:
        self._removed.add(name)
        return f"The tool {name} is no longer available."

    def set_on(self, chat: ChatRequest) -> None:
        chat.tools, chat.deferred_tools, chat.hosted_tools = self._opening, list(self._deferred.values()), self._hosted
        if self._removed:
            names = (tool["function"]["name"] for tool in chat.tools + chat.deferred_tools)
            chat.allowed_tools = frozenset(names) - self._removed


class ToolChoice(Fields):
    path = "tool_choice."

    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool = False

    @model_validator(mode="after")
    def _check_name(self) -> Self:
        if bool(self.name) != (self.type == "tool"):
            raise ValueError("the type 'tool' needs a name, and the other types take none")
        return self

    def kind(self, tools: list[Tool]) -> ChoiceKind:
        if any(tool.name == self.name and not tool.is_callable for tool in tools):
            raise InvalidRequestError(
                "tool_choice forces a hosted tool, which this server cannot run.", param="tool_choice"
            )
        return _KINDS[self.type]
