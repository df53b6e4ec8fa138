"""What all tool-call formats share: content around the calls, sections of calls, and recovery from bad output."""

import pickle
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace

from kvrelay.frontend.constraints import Constraint, OneOf, Repeat, Series, Triggered
from kvrelay.frontend.parsing.argument_types import Schema
from kvrelay.frontend.parsing.scanner import Reading, StreamParser
from kvrelay.frontend.parsing.tape import MalformedError, Tape
from kvrelay.frontend.parsing.tools import CallArguments, CallStart, Text, Tool, ToolEvent, ToolFormat

NAME = re.compile(r"""[^\s<>"'`\[\]{}(),=]*""")


class CallParser(StreamParser[ToolEvent]):
    """One reply. A format reads from `tape` and reports through `start` and `arguments`.

    When the format raises `MalformedError`, what it has read since its last report comes out as content.
    """

    def __init__(self, syntax: "CallFormat", tools: Sequence[Tool]) -> None:
        super().__init__()
        self.scanner = self.tape = Tape()
        self.syntax = syntax
        self.schemas = {tool.name: Schema(tool.parameters) for tool in tools}
        self.schema = Schema(None)  # The latest call's.
        self.in_section = False
        self.has_calls = False
        self.num_reread = 0  # Characters read again after a wrong guess at a value's type.
        self._space: list[str] = []  # Held back, because a call may follow it.
        self._gap = ""  # What stood between content and a call. It separates that from any later content.
        self._has_content = False
        self._after_call = False

    def read(self) -> Reading[None]:
        tape, syntax = self.tape, self.syntax
        self._space.append((yield from tape.spaces()))
        marker = yield from tape.accept(*syntax.leading_openers)
        while marker := marker or (yield from tape.until(*syntax.openers(self), emit=self._content)):
            tape.settle(but=marker)
            try:
                yield from syntax.read_calls(self, marker)
            except MalformedError:
                self._content(tape.unsettled())
            marker = None
        if not self._after_call and (space := "".join(self._space)):
            self.events.append(Text(space))

    def start(self, name: str) -> None:
        if self._has_content and not self._after_call:
            self._gap = "".join(self._space)
        self._space.clear()
        self.has_calls = self._after_call = True
        self.schema = self.schemas.get(name) or Schema(None)
        self.events.append(CallStart(name))
        self.tape.settle()

    def arguments(self, text: str) -> None:
        if text:
            self.events.append(CallArguments(text))
        self.tape.settle()

    def close(self, *markers: str) -> Reading[None]:
        """Reads what ends a call whose arguments are complete. Any of it may be missing."""
        for marker in markers:
            yield from self.tape.skip(marker)
        self.tape.settle()

    def _content(self, text: str) -> None:
        body = text.rstrip()
        space = text[len(body) :]
        if body:
            if self._after_call:
                self._space, body = [self._gap], body.lstrip()
            self.events.append(Text("".join(self._space) + body))
            self._space.clear()
            self._has_content, self._after_call = True, False
        if space:
            self._space.append(space)


class CallFormat(ToolFormat):
    """Calls that each begin with `opener`, possibly inside one section. Implement `read_call` and `call`."""

    opener: str
    section: tuple[str, str] | None = None
    leading_openers: tuple[str, ...] = ()  # These count only at the start of the reply.
    # The whitespace that the model writes between calls, and just inside the section's markers.
    between = ""
    padding = ""

    def read_call(self, reply: CallParser) -> Reading[None]:
        """Reads one call, from after `opener` to its end."""
        raise NotImplementedError

    def call(self, tool: Tool) -> Constraint:
        """One call, from after `opener` to its end."""
        raise NotImplementedError

    def parser(self, tools: Sequence[Tool]) -> StreamParser[ToolEvent]:
        return CallParser(self, tools)

    def openers(self, reply: CallParser) -> tuple[str, ...]:
        """The markers that end content. Inside a section they find the next call after a broken one."""
        if self.section is None:
            return (self.opener,)
        return (self.opener, *self.section) if reply.in_section else self.section[:1]

    def read_calls(self, reply: CallParser, marker: str) -> Reading[None]:
        """Reads on from one of `openers`."""
        if self.section and marker == self.section[1]:
            reply.in_section = False
            if not reply.has_calls:  # The rest of the section has come out as content.
                raise MalformedError
            return
        if self.section and marker == self.section[0]:
            marker = yield from reply.tape.expect(self.opener, self.section[1])
            reply.in_section = marker == self.opener
            if not reply.in_section:
                return
        yield from self.read_call(reply)

    def calls(self, tools: Sequence[Tool], *, parallel: bool) -> Constraint:
        return Series(self.trigger, self.after_trigger(tools, parallel=parallel))

    def text_or_calls(self, tools: Sequence[Tool], *, parallel: bool) -> Constraint:
        return Triggered(self.trigger, self.after_trigger(loosened(tools), parallel=parallel), repeats=parallel)

    @property
    def trigger(self) -> str:
        return self.section[0] if self.section else self.opener

    def after_trigger(self, tools: Sequence[Tool], *, parallel: bool) -> Constraint:
        call = any_call(map(self.call, tools))
        if self.section and parallel and self.padding == self.between:  # One copy of the calls is half the grammar.
            return Series(Repeat(Series(self.padding + self.opener, call), 1), self.padding + self.section[1])
        calls = one_or_more(call, self.between + self.opener, parallel=parallel)
        return Series(self.padding + self.opener, calls, self.padding + self.section[1]) if self.section else calls


def any_call(calls: Iterable[Constraint]) -> Constraint:
    """Calls that differ only in their first part, the name, share the rest, which keeps the grammar small."""
    groups: dict[bytes, tuple[list[Constraint], Constraint]] = {}
    for call in calls:
        head, *rest = call.parts if isinstance(call, Series) and call.parts else (call,)
        # A pickle writes a shared part once, where a repr would write it at each use.
        groups.setdefault(pickle.dumps(rest), ([], Series(*rest)))[0].append(head)
    return OneOf(*(Series(OneOf(*heads), rest) for heads, rest in groups.values()))


def one_or_more(call: Constraint, separator: Constraint, *, parallel: bool) -> Constraint:
    return Series(call, Repeat(Series(separator, call))) if parallel else call


def loosened(tools: Sequence[Tool]) -> list[Tool]:
    """`tools`, with those that are not strict and have no grammar taking any arguments."""
    return [tool if tool.strict or tool.grammar else replace(tool, parameters={"type": "object"}) for tool in tools]
