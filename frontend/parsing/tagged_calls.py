"""XML-like formats, in which a call is a name and then one tagged key and raw value for each argument."""

import re

from kvrelay.frontend.constraints import Constraint, Series
from kvrelay.frontend.parsing.argument_constraints import ArgumentConstraints
from kvrelay.frontend.parsing.calls import NAME, CallFormat, CallParser
from kvrelay.frontend.parsing.literals import quote
from kvrelay.frontend.parsing.raw_constraints import raw_value
from kvrelay.frontend.parsing.raw_values import Ending, Expected, read_raw_value
from kvrelay.frontend.parsing.scanner import Reading
from kvrelay.frontend.parsing.tools import Tool

KEY = re.compile(r'[^<>"\n]*')


class TaggedFormat(CallFormat):
    """A call is `opener NAME name_closer`, the arguments, and `call_closers`.

    An argument is `key_opener KEY key_closers VALUE value_closer`.
    """

    name_opener = ""  # For a format with a second tag between `opener` and the name.
    name_closer = ""
    key_opener: str
    key_closers: tuple[str, ...]
    value_closer: str
    call_closers: tuple[str, ...]
    frame = ""  # Belongs to the tags, once on each side of a value.
    newline = ""  # What the model writes between tags.

    def read_call(self, reply: CallParser) -> Reading[None]:
        yield from self.read_name(reply)
        yield from self.read_arguments(reply)
        yield from reply.close(*self.call_closers[1:])

    def read_name(self, reply: CallParser) -> Reading[None]:
        tape = reply.tape
        if self.name_opener:
            yield from tape.expect(self.name_opener)
        name = yield from tape.word(NAME)
        if self.name_closer:
            yield from tape.expect(self.name_closer)
        else:  # Only the next tag shows that the name is whole, and that this is a call and not prose.
            tag = yield from tape.expect(self.key_opener, self.call_closers[0])
            tape.rewind(tape.position - len(tag))
        reply.start(name)

    def read_arguments(self, reply: CallParser) -> Reading[None]:
        """Reads up to and including the first of `call_closers`."""
        ending = Ending(self.value_closer, [(self.key_opener,), *self.call_endings()], self.frame)
        lead = "{"
        while (yield from reply.tape.expect(self.key_opener, self.call_closers[0])) == self.key_opener:
            key, expected = yield from self.read_key(reply)
            reply.arguments(f"{lead}{quote(key)}: ")
            yield from read_raw_value(reply, expected, ending)
            lead = ", "
        reply.arguments("{}" if lead == "{" else "}")

    def call_endings(self) -> list[tuple[str, ...]]:
        """The ways in which the output can go on after a call's last value."""
        if self.section:
            return [(*self.call_closers, marker) for marker in (self.opener, self.section[1])]
        return [self.call_closers, (self.call_closers[0], self.opener)]

    def read_key(self, reply: CallParser) -> Reading[tuple[str, Expected]]:
        key = (yield from reply.tape.word(KEY)).rstrip()
        for closer in self.key_closers:
            yield from reply.tape.expect(closer)
        return key, Expected.of(reply.schema.member(reply.schema.arguments(), key))

    def call(self, tool: Tool) -> Constraint:
        rules = ArgumentConstraints(tool, self.name, KEY)
        arguments = rules.arguments(lambda key, schema: self.argument(rules, key, schema))
        head = (self.newline + self.name_opener if self.name_opener else "") + tool.name + self.name_closer
        return Series(head + self.newline, arguments, self.newline.join(self.call_closers))

    def argument(self, rules: ArgumentConstraints, key: Constraint, schema: object) -> Constraint | None:
        if (value := raw_value(rules, rules.schema.branches(schema), self.value_closer, self.frame)) is None:
            return None
        return Series(self.key_opener, key, self.newline.join(self.key_closers) + self.frame, value, self.newline)
