"""Apertus."""

from kvrelay.frontend.parsing.reasoning import ReasoningParser, Splitter
from kvrelay.frontend.parsing.scanner import Reading

_TOOLS, _END_TOOLS = "<|tools_prefix|>[", "<|tools_suffix|>"


class _ApertusSplitter(Splitter):
    """A reply may reason several times, and a block of calls only pauses the reasoning around it."""

    def read(self) -> Reading[None]:
        if self.constrained:  # The grammar allows one block, and what follows it is data.
            yield from super().read()
        start, end = self.parser.start, self.parser.end
        while marker := (yield from self.scanner.until(start, end, _TOOLS, emit=self.emit)):
            resumes = marker == start or (marker == _TOOLS and self.inside)
            if marker == _TOOLS:
                self.inside = False
                self.emit(marker)
                self.emit((yield from self.scanner.until(_END_TOOLS, emit=self.emit)) or "")
            self.inside = resumes


APERTUS = ReasoningParser(
    name="apertus2509",
    start="<|inner_prefix|>",
    end="<|inner_suffix|>",
    other_markers=(_TOOLS, _END_TOOLS),
    splitter=_ApertusSplitter,
    starts_inside="never",
    model_types=("apertus",),
    template_markers=("<|inner_prefix|>",),
)
