"""A request's tools and its choice among them."""

import json
import re
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from kvrelay.core.errors import InvalidRequestError
from kvrelay.frontend.bodies import Fields
from kvrelay.frontend.chat_request import TOOL_NAME, ChoiceKind

_BUILT_IN = re.compile(r"[a-z0-9_]{1,100}_\d{8}|mcp_toolset|tool_search_tool_(regex|bm25)")
_KINDS: dict[str, ChoiceKind] = {"auto": "auto", "any": "required", "tool": "named", "none": "none"}


class Tool(Fields):
    # Every tool is in the prompt from the start, and arguments always stream.
    ignored = frozenset({"cache_control", "defer_loading", "eager_input_streaming"})

    type: str = "custom"
    name: str | None = Field(default=None, max_length=256, pattern=TOOL_NAME)
    description: str = ""
    input_schema: dict[str, Any] | None = None
    input_examples: list[dict[str, Any]] = Field(default=[], fail_fast=True)
    strict: bool = False
    allowed_callers: list[str] = Field(default=["direct"], fail_fast=True)

    @model_validator(mode="before")
    @classmethod
    def _drop_a_built_in_tools_settings(cls, data: Any) -> Any:
        if isinstance(data, dict) and data.get("type") not in (None, "custom"):
            if not (isinstance(data["type"], str) and _BUILT_IN.fullmatch(data["type"])):
                raise ValueError(
                    "its type is not known. A tool of your own has a name and an input_schema, and no type"
                )
            return {"type": data["type"], "name": data.get("name")}
        return data

    @model_validator(mode="after")
    def _check_name(self) -> Self:
        if self.type == "custom" and self.name is None:
            raise ValueError("it needs a name")
        return self

    @property
    def is_callable(self) -> bool:
        """The others are run by the provider, or have a schema that only its models know."""
        return self.type == "custom" and "direct" in self.allowed_callers

    def definition(self) -> dict[str, Any]:
        examples = [f"Example input: {json.dumps(example, ensure_ascii=False)}" for example in self.input_examples]
        function = {
            "name": self.name,
            "description": "\n".join(filter(None, [self.description, *examples])),
            "parameters": self.input_schema or {"type": "object", "properties": {}},
        }
        return {"type": "function", "function": function | ({"strict": True} if self.strict else {})}


class ToolChoice(Fields):
    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool = False

    @model_validator(mode="after")
    def _check_name(self) -> Self:
        if bool(self.name) != (self.type == "tool"):
            raise ValueError("the type 'tool' needs a name, and the other types take none")
        return self

    def kind(self, tools: list[Tool]) -> ChoiceKind:
        forced = [tool for tool in tools if self.type == "any" or tool.name == self.name]
        if self.type == "any" and not tools:
            raise InvalidRequestError("tool_choice 'any' needs at least one tool.", param="tool_choice")
        if forced and not any(tool.is_callable for tool in forced):
            raise InvalidRequestError(
                "tool_choice forces a hosted or built-in tool, which this server cannot run.", param="tool_choice"
            )
        return _KINDS[self.type]
