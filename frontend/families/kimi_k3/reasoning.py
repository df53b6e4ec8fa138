"""K3's channels. Each marker is three tokens, so output really is cut in the middle of one."""

from kvrelay.frontend.parsing.reasoning import ReasoningParser, Splitter
from kvrelay.frontend.parsing.scanner import Reading

THINK, END_THINK = "<|open|>think<|sep|>", "<|close|>think<|sep|>"
RESPONSE, END_RESPONSE = "<|open|>response<|sep|>", "<|close|>response<|sep|>"
TOOLS, END_MESSAGE = "<|open|>tools<|sep|>", "<|close|>message<|sep|>"

_MARKERS = (THINK, END_THINK, RESPONSE, END_RESPONSE, TOOLS, END_MESSAGE)
_FRAGMENTS = tuple(
    token + channel for token in ("<|open|>", "<|close|>") for channel in ("", "think", "response", "tools", "message")
)


class _ChannelSplitter(Splitter):
    always_runs = True

    def read(self) -> Reading[None]:
        marker = None if self.inside else RESPONSE  # With thinking off, the prompt has opened that channel.
        while True:
            # Constrained content is data, unless it is empty and calls follow.
            if marker == RESPONSE and self.constrained and not (yield from self.scanner.accept(END_RESPONSE)):
                yield from self.read_data(END_RESPONSE, END_RESPONSE + END_MESSAGE)
            if not (marker := (yield from self.scanner.until(*_MARKERS, *_FRAGMENTS, emit=self.emit))):
                return
            if marker in _FRAGMENTS:
                if (yield from self.scanner.peek()):  # At the very end, it is a marker that was cut off.
                    self.emit(marker)
                continue
            self.inside = marker == THINK
            if marker == TOOLS:
                self.emit(marker)
                yield from self.scanner.until(emit=self.emit)


K3 = ReasoningParser(
    name="kimi_k3",
    start=THINK,
    end=END_THINK,
    also_ends=(TOOLS, RESPONSE),
    other_markers=(END_RESPONSE, END_MESSAGE),
    splitter=_ChannelSplitter,
    mode="thinking",
    model_types=("kimi_k3",),
    template_markers=("<|open|>", "<|sep|>", "<|end_of_msg|>"),
)
