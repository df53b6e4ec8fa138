"""Serving extensions: what a family needs beyond its markers. The hooks' defaults are the generic behaviour.

One instance is found by two independent keys. The checkpoint's `model_type` selects the hooks for
the request, tools, rendering and usage. The reasoning parser's name selects `place_constraint`.
"""

from dataclasses import dataclass
from typing import Any, Literal

from kvrelay.core.config import ServeConfig
from kvrelay.core.tokenizer import Tokenizer
from kvrelay.frontend.chat_request import ChatRequest
from kvrelay.frontend.constraints import Constraint, Except, OneOf, Regex, Series, Until, optional
from kvrelay.frontend.parsing.reasoning import ReasoningParser, ReasoningState
from kvrelay.frontend.schemas.patterns import ANY_TEXT

# exact: a regex or grammar, in which whitespace counts. text_or_calls: free text with strict or custom tools.
ContentKind = Literal["json", "exact", "calls", "text_or_calls"]


@dataclass(frozen=True, slots=True)
class Rendered:
    text: str
    token_ids: list[int] | None = None  # From a renderer that tokenises as it goes.
    image_marker: str = ""  # What each image's tag in the text stands for.


@dataclass(frozen=True, slots=True)
class Placement:
    """A constraint on a reply's content, and what is known of the reply."""

    content: Constraint
    kind: ContentKind
    parser: ReasoningParser
    state: ReasoningState


class ServingExtension:
    name = "generic"
    aliases: tuple[str, ...] = ()
    model_types: tuple[str, ...] = ()
    reasoning_parsers: tuple[str, ...] = ()

    stop_tokens: tuple[str, ...] = ()  # Beside the checkpoint's own.
    renders = False  # Whether `render` can stand in for a missing template.
    renderer_kwargs: tuple[str, ...] = ()  # The kwargs that `render` reads.
    resolves_thinking = False  # Whether `preprocess` turns `thinking` and `reasoning_effort` into kwargs itself.
    keeps_unparsed_arguments = False  # Otherwise arguments in history that are not a JSON object are a 400.

    def preprocess(self, request: ChatRequest, config: ServeConfig) -> None:
        """Runs first, once, and may change the request or raise `InvalidRequestError`."""

    def message_tools(self, request: ChatRequest) -> list[dict[str, Any]] | None:
        """Tools that messages declare, which the output parser needs too. None: the family has no such thing."""
        return None

    def dump_tools(self, request: ChatRequest) -> list[dict[str, Any]]:
        """The tool definitions that the template or the renderer is given.

        They do not depend on `tool_choice`, since a change to them ends the cached prefix.
        """
        return request.tools

    def render(self, request: ChatRequest, tools: list[dict[str, Any]], tokenizer: Tokenizer) -> Rendered:
        raise NotImplementedError

    def hidden_prompt_tokens(self, request: ChatRequest) -> int:
        """How many of the prompt's tokens are left out of usage."""
        return 0

    def place_constraint(self, placement: Placement) -> Constraint | None:
        """The constraint on the whole reply. None applies the content's from the first token."""
        parser, state = placement.parser, placement.state
        if not state.on:
            return None
        content, kind = placement.content, placement.kind
        opener = "" if state.inside else Series(Regex(r"\s*") if kind == "text_or_calls" else "", parser.start)
        # The splitter would end reasoning at one of `also_ends`, and the grammar must agree with it on where.
        thoughts = Series(opener, Until(parser.end, forbidden=parser.also_ends))
        if kind == "exact" and isinstance(content, Regex):
            reasoned = Series(thoughts, _after_blank_line(content))
            return reasoned if state.inside else OneOf(reasoned, content)
        # Before a client's grammar, the greedy lexer takes as many newlines as the splitter drops.
        block = Series(thoughts, Regex(r"[ \n]{0,2}" if kind in ("json", "calls") else r"\n{0,2}"))
        closed = Series(block if state.inside else optional(block), content)
        if kind != "text_or_calls":
            return closed
        # A call in reasoning is free, as it counts only if no closer follows. The check holds it to its schema.
        text = Regex(ANY_TEXT)
        return OneOf(closed, Series(opener, Except(text, Series(text, parser.end), at_start=True)))


def _after_blank_line(content: Regex) -> Constraint:
    """The splitter drops up to two newlines, so any that the content begins with must come after both."""
    return OneOf(Series("\n\n", content), Series(optional("\n"), Except(content, "\n", at_start=True)))
