"""Llama 3 and Llama 4. Their calls need no marker, so without one only a declared name makes a call."""

import re
from collections.abc import Sequence

from kvrelay.frontend.constraints import Constraint, OneOf, Regex, Series, optional
from kvrelay.frontend.parsing.argument_constraints import ArgumentConstraints
from kvrelay.frontend.parsing.calls import NAME, CallFormat, CallParser, any_call, loosened, one_or_more
from kvrelay.frontend.parsing.json_calls import envelope, read_envelope
from kvrelay.frontend.parsing.literals import quote, read_literal
from kvrelay.frontend.parsing.scanner import Reading
from kvrelay.frontend.parsing.tools import Tool

_PYTHON_TAG = "<|python_tag|>"
_PYTHON_START, _PYTHON_END = "<|python_start|>", "<|python_end|>"


class Llama3(CallFormat):
    name = "llama3"
    aliases = ("llama3_json", "llama4_json")
    template_markers = ("<|start_header_id|>", "ipython", '"parameters": ')
    model_types = ("llama", "mllama")
    opener = _PYTHON_TAG
    leading_openers = ("{",)
    markers = (_PYTHON_TAG,)
    writes_json = True

    def read_calls(self, reply: CallParser, marker: str) -> Reading[None]:
        tape = reply.tape
        if marker == _PYTHON_TAG:
            yield from tape.expect("{")
        while True:
            yield from read_envelope(reply, declared_only=marker != _PYTHON_TAG)
            yield from reply.close(";")
            if not (yield from tape.skip("{")):
                return

    def after_trigger(self, tools: Sequence[Tool], *, parallel: bool) -> Constraint:
        call = any_call(envelope(tool, "parameters") for tool in tools)
        return one_or_more(call, Series(";", optional(" ")), parallel=parallel)

    def calls(self, tools: Sequence[Tool], *, parallel: bool) -> Constraint:
        return Series(optional(_PYTHON_TAG), self.after_trigger(tools, parallel=parallel))

    def text_or_calls(self, tools: Sequence[Tool], *, parallel: bool) -> Constraint:
        text = Series(Regex(r"\s*(?:[^\s{<]|<[^|<])"), super().text_or_calls(tools, parallel=parallel))
        return optional(OneOf(self.calls(loosened(tools), parallel=parallel), text))


class Pythonic(CallFormat):
    name = "pythonic"
    aliases = ("llama4_pythonic",)
    template_markers = ("<|header_start|>", _PYTHON_START)
    model_types = ("llama4", "llama4_text")
    markers = (_PYTHON_START, _PYTHON_END)

    def openers(self, reply: CallParser) -> tuple[str, ...]:
        return "[", _PYTHON_START, _PYTHON_END

    def read_calls(self, reply: CallParser, marker: str) -> Reading[None]:
        tape = reply.tape
        if marker == _PYTHON_END:
            return
        if marker == _PYTHON_START:
            tape.settle()
            yield from tape.expect("[")
        # Matching the names lets other text go at its first character that differs.
        head = None if marker == _PYTHON_START else (yield from tape.expect(*(name + "(" for name in reply.schemas)))
        while True:
            if head is None:
                head = (yield from tape.word(NAME)) + (yield from tape.expect("("))
            yield from self._read_arguments(reply, head[:-1])
            if not (yield from tape.skip(",")) or (yield from tape.ahead([("]",)])):
                break
            head = None
        yield from reply.close("]")

    def _read_arguments(self, reply: CallParser, name: str) -> Reading[None]:
        tape = reply.tape
        lead = "{"
        while not (yield from tape.skip(")")):
            key = yield from tape.word(NAME)
            yield from tape.expect("=")
            if lead == "{":  # Not sooner: with a positional argument this is code, and not a call.
                reply.start(name)
            reply.arguments(f"{lead}{quote(key)}: ")
            lead = ", "
            yield from read_literal(tape, reply.arguments)
            if (yield from tape.expect(",", ")")) == ")":
                break
        if lead == "{":
            reply.start(name)
        reply.arguments("{}" if lead == "{" else "}")

    def calls(self, tools: Sequence[Tool], *, parallel: bool) -> Constraint:
        return Series(optional(_PYTHON_START), self._list(tools, parallel=parallel), optional(_PYTHON_END))

    def text_or_calls(self, tools: Sequence[Tool], *, parallel: bool) -> Constraint:
        """With no marker to trigger on, a reply is either calls or text in which no call begins."""
        after_bracket = _without_start([tool.name + "(" for tool in tools], r"\s")
        text = Regex(rf"[^\[]+|[^\[]*(?:\[\s*{after_bracket})+")
        return optional(OneOf(self.calls(loosened(tools), parallel=parallel), text))

    def _list(self, tools: Sequence[Tool], *, parallel: bool) -> Constraint:
        call = any_call(Series(tool.name + "(", self._arguments(tool), ")") for tool in tools)
        return Series("[", one_or_more(call, ", ", parallel=parallel), "]")

    def _arguments(self, tool: Tool) -> Constraint:
        rules = ArgumentConstraints(tool, self.name, NAME)

        def member(key: Constraint, schema: object) -> Constraint | None:
            """JSON is read too, and it is the only spelling of nested values that can be held to a schema."""
            value = rules.json(rules.schema.branches(schema))
            return None if value is None else Series(key, "=", value)

        return rules.arguments(member, ", ")


def _without_start(words: Sequence[str], excluded: str = "") -> str:
    """A regex for text that has no `[`, and begins with none of `words` and no character of `excluded`."""
    rests: dict[str, list[str]] = {}
    for word in words:
        rests.setdefault(word[0], []).append(word[1:])
    other = rf"[^\[{excluded}{re.escape(''.join(rests))}][^\[]*"
    deeper = [re.escape(first) + _without_start(rest) for first, rest in rests.items() if all(rest)]
    return f"(?:{'|'.join([other, *deeper])})?"


LLAMA3 = Llama3()
PYTHONIC = Pythonic()
