"""Calls as a plain JSON array, for a model that must call a tool and has no format of its own."""

from collections.abc import Sequence

from kvrelay.frontend.constraints import Constraint, OneOf, Regex, optional
from kvrelay.frontend.parsing.calls import CallFormat, CallParser, loosened
from kvrelay.frontend.parsing.json_calls import envelopes, read_envelopes
from kvrelay.frontend.parsing.scanner import Reading
from kvrelay.frontend.parsing.tools import Tool


class PlainJson(CallFormat):
    name = "json"
    leading_openers = ("[",)
    writes_json = True

    def openers(self, reply: CallParser) -> tuple[str, ...]:
        return ()

    def read_calls(self, reply: CallParser, marker: str) -> Reading[None]:
        return read_envelopes(reply, declared_only=True)

    def calls(self, tools: Sequence[Tool], *, parallel: bool) -> Constraint:
        return envelopes(tools, parallel=parallel)

    def text_or_calls(self, tools: Sequence[Tool], *, parallel: bool) -> Constraint:
        return optional(OneOf(self.calls(loosened(tools), parallel=parallel), Regex(r"\s*[^\s\[][\s\S]*")))


PLAIN_JSON = PlainJson()
