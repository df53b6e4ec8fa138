"""Harmony's tool calls: messages whose recipient is `functions.NAME`."""

from collections.abc import Sequence

from kvrelay.frontend.constraints import Constraint, OneOf, Series, Triggered, optional
from kvrelay.frontend.parsing.calls import NAME, CallFormat, CallParser, loosened
from kvrelay.frontend.parsing.json_calls import json_arguments, read_arguments
from kvrelay.frontend.parsing.scanner import Reading
from kvrelay.frontend.parsing.tools import Tool

_RECIPIENT = " to=functions."
_START, _CHANNEL, _CONSTRAIN, _MESSAGE = "<|start|>assistant", "<|channel|>", "<|constrain|>", "<|message|>"
_ENDS = ("<|call|>", "<|end|>", "<|return|>")
_CHANNELS = ("", _CHANNEL + "commentary", _CHANNEL + "analysis")
_OPENERS = tuple(start + channel + _RECIPIENT for start in ("", _START) for channel in _CHANNELS)


class HarmonyCalls(CallFormat):
    """`<|call|>` stops generation, so a constraint has one call even where several are allowed."""

    name = "gpt-oss"
    aliases = ("openai",)
    template_markers = (_CHANNEL, _MESSAGE, "<|call|>")
    model_types = ("gpt_oss",)
    writes_json = True
    markers = ("<|start|>", _CHANNEL, _CONSTRAIN, _MESSAGE, *_ENDS)
    # The reply's first message has no `<|start|>`, and leading whitespace has been read by then.
    leading_openers = (_RECIPIENT.lstrip(),)

    def openers(self, reply: CallParser) -> tuple[str, ...]:
        return _OPENERS

    def read_call(self, reply: CallParser) -> Reading[None]:
        tape = reply.tape
        name = yield from tape.word(NAME)
        yield from tape.skip(*_CHANNELS[1:])
        if (yield from tape.skip(_CONSTRAIN)) or (yield from tape.peek()).isalpha():
            yield from tape.word(NAME)  # The content type.
        yield from tape.expect(_MESSAGE)
        reply.start(name)
        yield from read_arguments(tape, reply.arguments, *_ENDS)
        yield from tape.skip(*_ENDS)

    def calls(self, tools: Sequence[Tool], *, parallel: bool) -> Constraint:
        header = f" {_CONSTRAIN}json{_MESSAGE}"
        calls = (Series(tool.name + header, json_arguments(tool)) for tool in tools)
        return Series(_CHANNELS[1] + _RECIPIENT, OneOf(*calls))

    def text_or_calls(self, tools: Sequence[Tool], *, parallel: bool) -> Constraint:
        # The recipient may come before the channel or after it.
        content_type = optional(Series(" ", optional(_CONSTRAIN), "json"))
        header = Series(optional(_CHANNELS[1]), content_type, _MESSAGE)
        return Triggered(_RECIPIENT, OneOf(*(Series(t.name, header, json_arguments(t)) for t in loosened(tools))))


HARMONY_TOOLS = HarmonyCalls()
