"""What a tool-call format declares, and what its parser emits."""

import json
import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from msgspec import Struct

from kvrelay.frontend.constraints import Constraint, Grammar, Regex
from kvrelay.frontend.parsing.scanner import StreamParser


@dataclass(frozen=True, slots=True)
class Tool:
    name: str
    parameters: dict[str, Any] | None = None  # A JSON schema.
    strict: bool = False
    grammar: Regex | Grammar | None = None  # What a custom tool's one argument, a string, must match.


class Text(Struct, frozen=True, gc=False):
    """Content for the client. Each token makes one, and a frozen dataclass takes five times as long to make."""

    text: str


@dataclass(frozen=True, slots=True)
class CallStart:
    name: str


@dataclass(frozen=True, slots=True)
class CallArguments:
    """More of the latest call's arguments. Joined, a complete call's pieces are one JSON object."""

    text: str


ToolEvent = Text | CallStart | CallArguments


class ToolFormat:
    """A family's way of writing calls. Subclass it, and put an instance at the top level of the family's module."""

    name: str
    aliases: tuple[str, ...] = ()
    # It is chosen for a template that holds all of these. The format with the most of them wins.
    template_markers: tuple[str, ...] = ()
    # It is chosen for these `model_type`s where there is no template to read.
    model_types: tuple[str, ...] = ()
    # Every marker that the parser reads. Special tokens that occur in them survive detokenising.
    markers: tuple[str, ...] = ()
    # Under `calls`, arguments are one `Json` of the tool's schema. If a grammar holds all of that, no check follows.
    writes_json = False

    def parser(self, tools: Sequence[Tool]) -> StreamParser[ToolEvent]:
        """A parser for one reply's content, which is the text that the reasoning splitter has left."""
        raise NotImplementedError

    def calls(self, tools: Sequence[Tool], *, parallel: bool) -> Constraint:
        """Content that is one call to one of `tools` (or several, if `parallel`), each meeting its schema."""
        raise NotImplementedError

    def text_or_calls(self, tools: Sequence[Tool], *, parallel: bool) -> Constraint:
        """Free text, in which any calls are held to `calls`."""
        raise NotImplementedError

    def write_call(self, name: str, arguments: Any) -> str:
        """An earlier call as text, for a template that would otherwise leave it out of the history."""
        return json.dumps({"name": name, "arguments": arguments}, ensure_ascii=False)

    def call_id(self, name: str, number: int) -> str:
        """`number` counts the conversation's calls from 0."""
        return f"call_{secrets.token_hex(12)}"
