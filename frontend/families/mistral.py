"""Mistral, Ministral and Magistral."""

import secrets
import string
from collections.abc import Sequence

from kvrelay.frontend.constraints import Constraint, OneOf, Regex, Series, optional
from kvrelay.frontend.parsing.calls import NAME, CallFormat, CallParser
from kvrelay.frontend.parsing.json_calls import envelopes, json_arguments, read_arguments, read_envelopes
from kvrelay.frontend.parsing.reasoning import Gate, ReasoningParser, Splitter
from kvrelay.frontend.parsing.scanner import Reading
from kvrelay.frontend.parsing.tape import MalformedError
from kvrelay.frontend.parsing.tools import Tool


class _MistralSplitter(Splitter):
    always_runs = True  # The Reasoning checkpoints' own system prompt asks for a block, whatever the effort.


MISTRAL = ReasoningParser(
    name="mistral",
    start="[THINK]",
    end="[/THINK]",
    splitter=_MistralSplitter,
    mode="mistral",
    starts_inside="never",  # The model writes the opener, and may go straight to a call.
    may_reason_when_off=True,
    gate=Gate("reasoning_effort", lambda effort: effort not in (None, "none")),
    efforts={"none": "none", "disabled": "none", "high": "high", "enabled": "high"},
    model_types=("mistral3", "mistral4", "ministral3"),
    template_markers=("[THINK]", "[/THINK]"),
)


_ID_LENGTH = 9  # The templates refuse any other.


class MistralCalls(CallFormat):
    """Older checkpoints write one JSON array. Newer ones repeat the opener, with `NAME[ARGS]` after each."""

    name = "mistral"
    model_types = ("mistral", "mixtral", "ministral", "mistral3", "mistral4", "ministral3")
    opener = "[TOOL_CALLS]"
    markers = (opener, "[CALL_ID]", "[ARGS]")
    template_markers = (opener,)
    writes_json = True

    def read_call(self, reply: CallParser) -> Reading[None]:
        tape = reply.tape
        if (yield from tape.skip("[")):
            yield from read_envelopes(reply)
            return
        name = yield from tape.word(NAME)
        if (yield from tape.skip("[CALL_ID]")):
            yield from tape.word(NAME)
        if not (yield from tape.skip("[ARGS]")) and (yield from tape.peek()) != "{":
            raise MalformedError
        reply.start(name)
        yield from read_arguments(tape, reply.arguments, self.opener)

    def call(self, tool: Tool) -> Constraint:
        call_id = Series("[CALL_ID]", Regex(f"[A-Za-z0-9]{{{_ID_LENGTH}}}"))
        return Series(tool.name, optional(call_id), "[ARGS]", json_arguments(tool))

    def after_trigger(self, tools: Sequence[Tool], *, parallel: bool) -> Constraint:
        array = Series(optional(" "), envelopes(tools, parallel=parallel))
        return OneOf(super().after_trigger(tools, parallel=parallel), array)

    def call_id(self, name: str, number: int) -> str:
        return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(_ID_LENGTH))


MISTRAL_TOOLS = MistralCalls()
