"""The shapes of a request's messages and their content blocks."""

from collections.abc import Callable
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, ConfigDict, Field, model_validator

from kvrelay.frontend.bodies import Fields
from kvrelay.frontend.chat_request import MAX_MESSAGES

Effort = Literal["low", "medium", "high", "xhigh", "max"]

# What only the provider can read, and the work of tools that it ran. Their results' types end in `_tool_result`.
_LEFT_OUT = ("redacted_thinking", "server_tool_use", "mcp_tool_use", "mcp_tool_listing", "fallback")
_MAX_BLOCKS = Field(max_length=MAX_MESSAGES, fail_fast=True)


def _only(*kinds: str) -> Callable[[Any], Any]:
    def check(block: Any) -> Any:
        kind = block.get("type") if isinstance(block, dict) else None
        if not isinstance(kind, str):
            raise ValueError("it must be an object with a type")
        if kind in _LEFT_OUT or kind.endswith("_tool_result"):
            return {"type": "text"}
        if kind not in kinds:
            raise ValueError(f"blocks of type {kind[:50]!r} are not supported here, only {', '.join(kinds)}")
        return block

    return check


def _as_blocks(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


class _Replayed(Fields):
    """Cache markers, citations and an SDK's bookkeeping come back on blocks, and no model would read them."""

    model_config = ConfigDict(extra="ignore")


class Text(_Replayed):
    type: Literal["text"]
    text: str = ""


_Texts = list[Annotated[Text, BeforeValidator(_only("text"))]]
TextContent = Annotated[_Texts, _MAX_BLOCKS, BeforeValidator(_as_blocks, json_schema_input_type=str | _Texts)]


class _Source(_Replayed):
    type: Literal["text", "content"]
    data: str = ""
    content: TextContent = []

    @model_validator(mode="before")
    @classmethod
    def _refuse_files(cls, data: Any) -> Any:
        if isinstance(data, dict) and data.get("type") in ("base64", "url", "file"):
            raise ValueError("only plain-text documents are supported, not PDFs, URLs or files")
        return data


class _Citations(Fields):
    """A reply never has citations, so asking for them is refused."""

    neutral = {"enabled": (False,)}


class Document(_Replayed):
    type: Literal["document"]
    source: _Source
    title: str = ""
    context: str = ""
    citations: _Citations | None = None


class SearchResult(_Replayed):
    type: Literal["search_result"]
    source: str = ""
    title: str = ""
    content: TextContent = []
    citations: _Citations | None = None


class ToolReference(_Replayed):
    type: Literal["tool_reference"]
    tool_name: str


class Compaction(_Replayed):
    type: Literal["compaction"]
    content: str = ""


class Thinking(_Replayed):
    type: Literal["thinking"]
    thinking: str = ""
    signature: str = ""


class ToolUse(_Replayed):
    type: Literal["tool_use"]
    id: str | None = None
    name: str
    input: dict[str, Any] = {}


_ResultBlocks = list[
    Annotated[
        Text | Document | SearchResult | ToolReference,
        Field(discriminator="type"),
        BeforeValidator(_only("text", "document", "search_result", "tool_reference")),
    ]
]


class ToolResult(_Replayed):
    type: Literal["tool_result"]
    tool_use_id: str | None = None
    content: Annotated[
        _ResultBlocks, _MAX_BLOCKS, BeforeValidator(_as_blocks, json_schema_input_type=str | _ResultBlocks)
    ] = []
    is_error: bool = False
    status: Literal["completed", "failed"] = "completed"


Block = Text | Document | SearchResult | Compaction | Thinking | ToolUse | ToolResult
_Blocks = list[
    Annotated[
        Block,
        Field(discriminator="type"),
        BeforeValidator(
            _only("text", "document", "search_result", "compaction", "thinking", "tool_use", "tool_result")
        ),
    ]
]


class _TurnConfig(Fields):
    effort: Effort | None = None


class Turn(_Replayed):
    role: Literal["user", "assistant", "system", "developer"]
    content: Annotated[_Blocks, _MAX_BLOCKS, BeforeValidator(_as_blocks, json_schema_input_type=str | _Blocks)] = []
    clear_at: Literal["next_user_message", "never"] = "never"
    output_config: _TurnConfig | None = None

    @model_validator(mode="after")
    def _check_role(self) -> "Turn":
        for block in self.content:
            role = "user" if isinstance(block, ToolResult) else "assistant"
            if isinstance(block, ToolResult | ToolUse | Thinking) and self.role != role:
                raise ValueError(f"a {block.type} block needs the role {role!r}")
        if self.role in ("user", "assistant") and (self.clear_at != "never" or self.output_config):
            raise ValueError("only a system message may have clear_at or output_config")
        return self
