"""Kimi K3's tools channel."""

import re
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from kvrelay.core.errors import InvalidRequestError
from kvrelay.frontend.constraints import AnyOrder, Constraint, OneOf, Regex, Series
from kvrelay.frontend.families.kimi_k3.renderer import escape_attribute
from kvrelay.frontend.parsing.argument_constraints import ArgumentConstraints, any_of
from kvrelay.frontend.parsing.calls import CallParser
from kvrelay.frontend.parsing.json_calls import json_arguments, read_arguments
from kvrelay.frontend.parsing.raw_constraints import raw_json, raw_string
from kvrelay.frontend.parsing.raw_values import LITERAL, TEXT, Expected
from kvrelay.frontend.parsing.scanner import Reading
from kvrelay.frontend.parsing.tagged_calls import TaggedFormat
from kvrelay.frontend.parsing.tape import MalformedError, Tape
from kvrelay.frontend.parsing.tools import Tool

_OPEN, _CLOSE, _SEP = "<|open|>", "<|close|>", "<|sep|>"
_MESSAGE_END = f"{_CLOSE}message{_SEP}"
_JSON_END = f"{_CLOSE}json{_SEP}"
_ATTRIBUTE = re.compile(r"[A-Za-z_]*")
_KEY = re.compile(r'[^<"\n]*')
_LITERALS = {kind: (kind,) for kind in ("boolean", "null", "array", "object")} | {"number": ("number", "integer")}


def _read_attributes(tape: Tape) -> Reading[dict[str, str]]:
    """Reads the rest of an opening tag."""
    attributes = {}
    while not (yield from tape.skip(_SEP)):
        key = yield from tape.word(_ATTRIBUTE)
        yield from tape.expect('="')
        value, end = yield from tape.collect('"', _SEP)
        if end != '"':
            raise MalformedError
        attributes[key] = value.replace("&quot;", '"').replace("&amp;", "&")
    return attributes


class KimiK3Calls(TaggedFormat):
    name = "kimi_k3"
    template_markers = (_OPEN, _SEP, "tool-declare")
    model_types = ("kimi_k3",)
    markers = (_OPEN, _CLOSE, _SEP)
    section = (f"{_OPEN}tools{_SEP}", f"{_CLOSE}tools{_SEP}")
    opener = f"{_OPEN}call"
    key_opener = f"{_OPEN}argument"
    value_closer = f"{_CLOSE}argument{_SEP}"
    call_closers = (f"{_CLOSE}call{_SEP}",)

    def openers(self, reply: CallParser) -> tuple[str, ...]:
        return *super().openers(reply), _MESSAGE_END

    def read_calls(self, reply: CallParser, marker: str) -> Reading[None]:
        if marker != _MESSAGE_END:
            yield from super().read_calls(reply, marker)

    def read_name(self, reply: CallParser) -> Reading[None]:
        if not (name := (yield from _read_attributes(reply.tape)).get("tool")):
            raise MalformedError
        reply.start(name)

    def read_arguments(self, reply: CallParser) -> Reading[None]:
        if (yield from reply.tape.skip(f"{_OPEN}json")):
            yield from _read_attributes(reply.tape)
            reply.tape.settle()
            yield from read_arguments(reply.tape, reply.arguments, _JSON_END)
            yield from reply.close(_JSON_END, *self.call_closers)
        else:
            yield from super().read_arguments(reply)

    def read_key(self, reply: CallParser) -> Reading[tuple[str, Expected]]:
        attributes = yield from _read_attributes(reply.tape)
        if "key" not in attributes:
            raise MalformedError
        return attributes["key"], TEXT if attributes.get("type", "string") == "string" else LITERAL

    def call(self, tool: Tool) -> Constraint:
        bodies: list[Constraint] = [Series(f'{_OPEN}json type="object"{_SEP}', json_arguments(tool), _JSON_END)]
        with suppress(InvalidRequestError):  # What tags cannot write is left to JSON.
            rules = ArgumentConstraints(tool, self.name, _KEY)
            bodies.append(rules.arguments(partial(self.argument, rules)))
        head = Series(f' tool="{escape_attribute(tool.name)}" index="', Regex("[1-9][0-9]{0,3}"), f'"{_SEP}')
        # The empty part ends the head's lexeme, which would otherwise run on into the JSON's tag.
        return Series(head, AnyOrder(), OneOf(*bodies), self.call_closers[0])

    def argument(self, rules: ArgumentConstraints, key: Constraint, schema: object) -> Constraint | None:
        branches = rules.schema.branches(schema)
        values = {"string": raw_string(rules, branches, self.value_closer)}
        for kind, types in _LITERALS.items():
            values[kind] = raw_json(rules, [b for b in branches if b["type"] in types], self.value_closer)
        value = any_of([Series(f'{kind}"{_SEP}', part) for kind, part in values.items() if part is not None])
        name = escape_attribute(key) if isinstance(key, str) else key
        return None if value is None else Series(f'{self.key_opener} key="', name, '" type="', value)

    def after_trigger(self, tools: Sequence[Tool], *, parallel: bool) -> Constraint:
        return Series(super().after_trigger(tools, parallel=parallel), _MESSAGE_END)

    def call_id(self, name: str, number: int) -> str:
        return f"{name}:{number}"


K3_TOOLS = KimiK3Calls()
