"""Cohere's Command A."""

from kvrelay.frontend.constraints import Constraint, Series, Until, optional
from kvrelay.frontend.extensions import Placement, ServingExtension
from kvrelay.frontend.parsing.reasoning import ReasoningParser, Splitter
from kvrelay.frontend.parsing.scanner import Reading

_TEXT, _END_TEXT = "<|START_TEXT|>", "<|END_TEXT|>"
_ACTION, _END_ACTION = "<|START_ACTION|>", "<|END_ACTION|>"


class _CohereSplitter(Splitter):
    """Unwraps the answer, and leaves an action block whole."""

    always_runs = True

    def read(self) -> Reading[None]:
        start, end = self.parser.start, self.parser.end
        while marker := (yield from self.scanner.until(start, end, _TEXT, _END_TEXT, _ACTION, emit=self.emit)):
            self.inside = marker == start
            if marker == _ACTION:
                self.emit(marker)
                self.emit((yield from self.scanner.until(_END_ACTION, emit=self.emit)) or "")
            elif marker == _TEXT and self.constrained:
                yield from self.read_data(_END_TEXT)
            elif marker == _TEXT:
                yield from self.scanner.until(_END_TEXT, emit=self.emit)


COMMAND4 = ReasoningParser(
    name="cohere_command4",
    start="<|START_THINKING|>",
    end="<|END_THINKING|>",
    also_ends=(_TEXT, _ACTION),
    other_markers=(_END_TEXT, _END_ACTION),
    splitter=_CohereSplitter,
    starts_inside="always",
    switches=("reasoning",),
    model_types=("cohere2_moe", "cohere2_vision"),
    template_markers=("<|START_THINKING|>", _TEXT),
)


class _Cohere(ServingExtension):
    name = "cohere_command4"
    reasoning_parsers = (COMMAND4.name,)

    def place_constraint(self, placement: Placement) -> Constraint | None:
        if placement.kind == "text_or_calls":
            return None
        thinking = optional(Until(COMMAND4.end, forbidden=COMMAND4.also_ends)) if placement.state.inside else ""
        return Series(thinking, _TEXT, placement.content, optional(_END_TEXT))


EXTENSION = _Cohere()
