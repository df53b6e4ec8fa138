"""Harmony's channels. A message is a header, `<|message|>`, a body, and an end token."""

import re

from kvrelay.frontend.parsing.reasoning import ReasoningParser, Splitter
from kvrelay.frontend.parsing.scanner import Reading

_OPENERS = ("<|start|>", "<|channel|>", "<|constrain|>")
_ENDS = ("<|end|>", "<|call|>", "<|return|>")
_RECIPIENT = re.compile(r"\bto=([^\s<]+)")


class _HarmonySplitter(Splitter):
    """Sends each body where its header says. A call goes on to the tool parser, under one form of header."""

    always_runs = True

    def read(self) -> Reading[None]:
        scanner = self.scanner
        # The prompt ends inside the first header, which may go on with a recipient.
        marker = yield from scanner.accept(" to=")
        if marker is None:
            marker = yield from scanner.until(*_OPENERS, *_ENDS, emit=self.emit)
        while marker:
            self.inside = False
            if marker in _ENDS:
                marker = yield from scanner.until(*_OPENERS, *_ENDS, emit=self.emit)
                continue
            header, found = yield from scanner.collect("<|message|>")
            if found is None:  # Cut off in a header, which holds nothing for the client.
                return
            marker = yield from self._read_body(marker + header)

    def _read_body(self, header: str) -> Reading[str | None]:
        """Returns the marker that ended it."""
        recipient = match[1] if (match := _RECIPIENT.search(header)) else ""
        is_call = recipient.startswith("functions.")
        if is_call and self.with_tools:
            self.emit(f"<|start|>assistant<|channel|>commentary to={recipient}<|message|>")
            # A lone end token could be text inside a string argument, so the tool parser decides on that.
            marker = yield from self.scanner.until("<|call|>", "<|end|><|start|>", emit=self.emit)
            self.emit("<|call|>" if marker else "")
            return "<|start|>" if marker == "<|end|><|start|>" else marker
        # Any other recipient is a built-in tool, which is part of the model's reasoning.
        self.inside = not is_call and (bool(recipient) or "<|channel|>analysis" in header)
        is_data = self.constrained and not self.inside
        return (yield from self.scanner.until(*(() if is_data else (*_OPENERS, *_ENDS)), emit=self.emit))


HARMONY = ReasoningParser(
    name="gpt-oss",
    aliases=("openai_gptoss",),
    start="<|channel|>analysis<|message|>",
    end="<|end|>",
    also_ends=("<|call|>",),
    other_markers=(*_OPENERS, *_ENDS),
    splitter=_HarmonySplitter,
    starts_inside="never",
    efforts={"low": "low", "medium": "medium", "high": "high"},
    model_types=("gpt_oss",),
    template_markers=("<|channel|>analysis", "<|message|>"),
)
