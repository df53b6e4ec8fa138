"""A conversation as every chat API hands it over, and as serving extensions see and change it."""

from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from pydantic_core import from_json

from kvrelay.frontend.constraints import Constraint, Grammar, Json, Regex

MAX_MESSAGES = 10_000
MAX_TOOLS = 1024
TOOL_NAME = r"^[A-Za-z0-9_.-]+$"
CUSTOM_ARGUMENT = "input"  # To a model, a custom tool is a function of this one string.
INSTRUCTORS = ("system", "developer")

# In OpenAI's shape, with unset fields left out. `content` is a string, a list of text parts, or absent.
# Until its images are selected, a part may also be an `image` or a `note`. See `prompt/media.py`.
Message = dict[str, Any]
ChoiceKind = Literal["none", "auto", "required", "named"]


class ImageMarker(NamedTuple):
    """What a family's own template writes for an image."""

    text: str
    placeholder: str  # The part of it that becomes the image's tokens.


@dataclass(frozen=True, slots=True)
class OutputFormat:
    kind: Literal["json_object", "json_schema", "regex", "grammar"]
    schema: dict[str, Any] | None = None  # For `json_schema`.
    source: str = ""  # For `regex` and `grammar`.
    wrapper: dict[str, Any] | None = None  # The `json_schema` object, if the client sent one.
    param: str = "response_format"  # The field that it came from.

    @property
    def is_json(self) -> bool:
        return self.kind in ("json_object", "json_schema")

    def constraint(self) -> Constraint:
        if self.is_json:
            return Json({"type": "object"} if self.schema is None else self.schema)
        return Regex(self.source) if self.kind == "regex" else Grammar(self.source)


@dataclass(slots=True)
class Options:
    """The settings of any request that an extension may read or change."""

    sampling: dict[str, Any] = field(default_factory=dict)  # The fields of `SamplingParams` that the client set.
    n: int = 1
    output_format: OutputFormat | None = None
    stream: bool = False
    include_usage: bool | None = None  # None: the client sent no stream options.


@dataclass(slots=True)
class ChatRequest:
    messages: list[Message]
    options: Options = field(default_factory=Options)

    tools: list[dict[str, Any]] = field(default_factory=list)
    deferred_tools: list[dict[str, Any]] = field(default_factory=list)  # Shown by the message that loads them.
    hosted_tools: list[str] = field(default_factory=list)  # The types of those that only their provider can run.
    allowed_tools: frozenset[str] | None = None  # The reply may call only these.
    tool_choice: ChoiceKind | None = None  # None: the client sent none.
    named_tool: str = ""
    parallel_tool_calls: bool = True
    tool_grammars: dict[str, Regex | Grammar] = field(default_factory=dict)  # Of custom tools' input, by tool.

    template_kwargs: dict[str, Any] = field(default_factory=dict)
    template: str | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    image_marker: ImageMarker | None = None  # Set if the messages hold images' tags.

    reasoning_effort: str | None = None
    thinking: bool | dict[str, Any] | None = None
    separate_reasoning: bool = True
    include_reasoning: bool = True
    thinking_budget: int | None = None  # Tokens, after which the reasoning is closed.
    # The controls are written for another model. One that this model lacks becomes its nearest, and not a 400.
    nearest_thinking: bool = False

    @property
    def forces_call(self) -> bool:
        return self.tool_choice in ("required", "named")


def custom_parameters(**keywords: str) -> dict[str, Any]:
    """The schema of a custom tool's arguments. `keywords` describe its one string."""
    properties = {CUSTOM_ARGUMENT: {"type": "string", **keywords}}
    return {"type": "object", "properties": properties, "required": [CUSTOM_ARGUMENT], "additionalProperties": False}


def text_of(message: Message, separator: str = "\n") -> str:
    content = message.get("content") or ""
    return content if isinstance(content, str) else separator.join(part["text"] for part in content)


def reasoning_keys(reasoning: str) -> Message:
    """What a message holds for its reasoning, if it has any. Templates read one name or the other."""
    return {"reasoning_content": reasoning, "reasoning": reasoning} if reasoning else {}


def decode_arguments(messages: list[Message], *, lenient: bool) -> list[Message]:
    """A copy in which each call's arguments are an object, as templates expect.

    Agents send back calls that the model botched or left unfinished. Their text becomes the one argument `arguments`,
    or with `lenient` stays as it is.
    """

    def decoded(call: dict[str, Any]) -> dict[str, Any]:
        sent = arguments = call["function"].get("arguments")
        if isinstance(sent, str):
            with suppress(ValueError):
                arguments = from_json(sent, allow_inf_nan=False) if sent.strip() else None
        if not isinstance(arguments, dict | None):
            arguments = sent if lenient and isinstance(sent, str) else {"arguments": sent}
        return call | {"function": call["function"] | {"arguments": arguments or {}}}

    return [
        message | ({"tool_calls": list(map(decoded, calls))} if (calls := message.get("tool_calls")) else {})
        for message in messages
    ]
