"""Inkling. Its output is a series of blocks: an opener, an optional header, a kind, a body, and a closer."""

from kvrelay.frontend.constraints import Constraint, Series, Until, optional
from kvrelay.frontend.extensions import Placement, ServingExtension
from kvrelay.frontend.parsing.reasoning import ReasoningParser, Splitter
from kvrelay.frontend.parsing.scanner import Reading

_OPEN, _CLOSE, _END_TURN = "<|message_model|>", "<|end_message|>", "<|content_model_end_sampling|>"
_THINKING, _TEXT = "<|content_thinking|>", "<|content_text|>"
_CALLS = ("<|content_invoke_tool_json|>", "<|content_invoke_tool_text|>")
_MARKERS = (_OPEN, _CLOSE, _END_TURN, _THINKING, _TEXT, *_CALLS)


class _InklingSplitter(Splitter):
    always_runs = True

    def read(self) -> Reading[None]:
        in_call = False
        while marker := (yield from self.scanner.until(*_MARKERS, emit=self.emit)):
            if in_call and marker == _CLOSE:
                self.emit(marker)
            framing = ""
            while marker == _OPEN:
                header, marker = yield from self.scanner.collect(*_MARKERS)
                framing = _OPEN + header
            self.inside, in_call = marker == _THINKING, marker in _CALLS
            if marker in _CALLS:  # A call keeps its framing, for a tool parser.
                self.emit(framing + marker)
            elif marker == _TEXT and self.constrained:
                yield from self.read_data(_CLOSE)


INKLING = ReasoningParser(
    name="inkling",
    start=_THINKING,
    end=_CLOSE,
    other_markers=_MARKERS,
    splitter=_InklingSplitter,
    starts_inside="never",
    model_types=("inkling_mm_model",),
    template_markers=(_THINKING, _OPEN),
)


class _Inkling(ServingExtension):
    name = "inkling"
    reasoning_parsers = (INKLING.name,)

    def place_constraint(self, placement: Placement) -> Constraint | None:
        if placement.kind == "text_or_calls":
            return None
        body = Series(Until(_CLOSE, forbidden=tuple(marker for marker in _MARKERS if marker != _CLOSE)), _OPEN)
        thinking = body if placement.state.inside else Series(optional(_OPEN), optional(Series(_THINKING, body)))
        return Series(thinking, _TEXT, placement.content, optional(_CLOSE))


EXTENSION = _Inkling()
