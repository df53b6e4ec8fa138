"""The shapes of a request's messages and their content blocks."""

from collections.abc import Callable
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PlainValidator, model_validator

from kvrelay.frontend.api.anthropic.tools import Tool
from kvrelay.frontend.api.fields.bodies import Fields, Replayed
from kvrelay.frontend.api.fields.image_parts import is_image, read_image_part
from kvrelay.frontend.api.fields.tool_results import result_content
from kvrelay.frontend.chat_request import MAX_MESSAGES
from kvrelay.frontend.ignored_fields import note_ignored
from kvrelay.frontend.prompt.media import SentImage, stand_in

Effort = Literal["low", "medium", "high", "xhigh", "max"]

# What only the provider can read, and the work of tools that it ran. Their results' types end in `_tool_result`.
_LEFT_OUT = ("redacted_thinking", "server_tool_use", "mcp_tool_use", "mcp_tool_listing", "fallback")
_BLOCKS = (
    "text", "image", "document", "search_result", "compaction", "thinking", "tool_use", "tool_result", "tool_addition",
    "tool_removal",
)  # fmt: skip
_PATH = "messages[].content[]."
_MAX_BLOCKS = Field(max_length=MAX_MESSAGES, fail_fast=True)


def _only(*kinds: str) -> Callable[[Any], Any]:
    """A validator that passes blocks of these kinds. It drops any other, or replaces it by a note."""

    def check(block: Any) -> Any:
        kind = block.get("type") if isinstance(block, dict) else None
        if not isinstance(kind, str):
            raise ValueError("it must be an object with a type")
        if kind in _LEFT_OUT or kind.endswith("_tool_result"):
            note_ignored(_PATH + kind)
            return {"type": "text"}
        if kind == "reasoning" and "thinking" in kinds:  # From a gateway.
            return {"type": "thinking", "thinking": block.get("text")}
        if "image" in kinds and is_image(block, kind):
            return {"type": "image", "source": read_image_part(block, kind, _PATH)}
        source = block.get("source")
        is_file = kind == "document" and isinstance(source, dict) and source.get("type") not in ("text", "content")
        return block if kind in kinds and not is_file else stand_in(kind, _PATH, block) | {"type": "text"}

    return check


def _as_blocks(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


class _Replayed(Replayed):
    path = _PATH


class Text(_Replayed):
    type: Literal["text"]
    text: str = ""


class _ImageSource(_Replayed):
    """Only describes the schema."""

    type: Literal["base64", "url"]
    media_type: str = ""
    data: str = ""
    url: str = ""


class Image(_Replayed):
    type: Literal["image"]
    source: Annotated[SentImage, PlainValidator(lambda read: read, json_schema_input_type=_ImageSource)]


_Texts = list[Annotated[Text, BeforeValidator(_only("text"))]]
TextContent = Annotated[_Texts, _MAX_BLOCKS, BeforeValidator(_as_blocks, json_schema_input_type=str | _Texts)]
_Mixed = list[Annotated[Text | Image, Field(discriminator="type"), BeforeValidator(_only("text", "image"))]]


class _Source(_Replayed):
    bookkeeping = frozenset({"media_type"})

    type: Literal["text", "content"]
    data: str = ""
    content: Annotated[_Mixed, _MAX_BLOCKS, BeforeValidator(_as_blocks, json_schema_input_type=str | _Mixed)] = []


class _Citable(_Replayed):
    """A reply never has citations."""

    ignored = Replayed.ignored | {"citations"}
    bookkeeping = Replayed.bookkeeping - ignored


class Document(_Citable):
    type: Literal["document"]
    source: _Source
    title: str = ""
    context: str = ""


class SearchResult(_Citable):
    type: Literal["search_result"]
    source: str = ""
    title: str = ""
    content: TextContent = []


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
    name: str = ""
    input: Any = {}


class _ChangedTool(_Replayed):
    """By its name, or with its definition."""

    name: str = ""
    definition: Tool | None = None


class ToolChange(_Replayed):
    type: Literal["tool_addition", "tool_removal"]
    tool: _ChangedTool


_ResultBlocks = list[
    Annotated[
        Text | Image | Document | SearchResult | ToolReference,
        Field(discriminator="type"),
        BeforeValidator(_only("text", "image", "document", "search_result", "tool_reference")),
    ]
]


class ToolResult(_Replayed):
    type: Literal["tool_result"]
    tool_use_id: str | None = None
    content: Annotated[
        _ResultBlocks,
        _MAX_BLOCKS,
        BeforeValidator(lambda it: _as_blocks(result_content(it)), json_schema_input_type=str | _ResultBlocks),
    ] = []
    is_error: bool = False
    status: str = "completed"


Block = Text | Image | ToolChange | Document | SearchResult | Compaction | Thinking | ToolUse | ToolResult
_Blocks = list[Annotated[Block, Field(discriminator="type"), BeforeValidator(_only(*_BLOCKS))]]


class _TurnConfig(Fields):
    path = "messages[].output_config."

    effort: Effort | None = None


class Turn(Replayed):
    path = "messages[]."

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
