"""MiniMax M2 and M3."""

import re
from dataclasses import dataclass, field
from functools import partial

from kvrelay.frontend.constraints import Constraint, Grammar, Regex, Repeat, Series, Until
from kvrelay.frontend.parsing.argument_constraints import ArgumentConstraints, any_of
from kvrelay.frontend.parsing.argument_types import Branch, required_of
from kvrelay.frontend.parsing.calls import NAME, CallFormat, CallParser
from kvrelay.frontend.parsing.literals import quote
from kvrelay.frontend.parsing.raw_constraints import raw_value
from kvrelay.frontend.parsing.raw_values import Ending, Expected, read_raw_value
from kvrelay.frontend.parsing.reasoning import Gate, ReasoningParser, Splitter
from kvrelay.frontend.parsing.scanner import Reading
from kvrelay.frontend.parsing.tagged_calls import TaggedFormat
from kvrelay.frontend.parsing.tape import MalformedError
from kvrelay.frontend.parsing.tools import Tool


class _AppendThink(Splitter):
    """Splits nothing. It puts back the opener that the prompt holds, for clients that parse the tags."""

    def read(self) -> Reading[None]:
        opener, self.inside = self.parser.start if self.inside else "", False
        self.emit(opener)
        yield from self.scanner.until(emit=self.emit)


M2 = ReasoningParser(
    name="minimax",
    aliases=("minimax_m2",),
    mode="enable_thinking",
    starts_inside="always",
    model_types=("minimax_m2",),
    template_markers=("</think>", "<minimax:tool_call>"),
)
APPEND_THINK = ReasoningParser(
    name="minimax-append-think", aliases=("minimax_m2_append_think",), splitter=_AppendThink, starts_inside="always"
)
M3 = ReasoningParser(
    name="minimax-m3",
    aliases=("minimax-m3-nom",),
    start="<mm:think>",
    end="</mm:think>",
    gate=Gate("thinking_mode", lambda mode: mode != "disabled"),
    starts_inside="never",  # By default the model decides each turn, so only the prompt can open reasoning.
    may_reason_when_off=True,  # M3.1 Flash's template opens a block whatever the mode.
    model_types=("minimax_m3", "minimax_m3_vl"),
    template_markers=("<mm:think>",),
)


class MiniMaxM2(TaggedFormat):
    name = "minimax-m2"
    model_types = ("minimax_m2",)
    section = ("<minimax:tool_call>", "</minimax:tool_call>")
    opener, name_closer = '<invoke name="', '">'
    key_opener, key_closers = '<parameter name="', ('">',)
    value_closer = "</parameter>"
    call_closers = ("</invoke>",)
    between = padding = newline = "\n"
    markers = (*section, opener, key_opener, value_closer, *call_closers)
    template_markers = (section[0], "<invoke name=", "<parameter name=")


_PREFIX = "]<]minimax[>["
_OPEN, _CLOSE = _PREFIX + "<", _PREFIX + "</"
_TAG = re.compile(r"[^<>\n]*")
_KEY = re.compile(r"[^/<>\n][^<>\n]*")
# Text or elements, nested to any depth, and a closing tag. No grammar can make that repeat a key that the model chose.
_ANY_CONTENT = Grammar(
    rf"""
    start: content
    content: (OPEN content)* CLOSE
    OPEN: TEXT {quote(_OPEN)} KEY
    CLOSE: TEXT {quote(_CLOSE)} KEY
    KEY: /[^\/<>\n][^<>\n]*>/
    TEXT: /(?s:.*)/ & ~(/(?s:.*)/ {quote(_PREFIX)} /(?s:.*)/)
    """
)
_CONTAINERS = ("array", "object")


@dataclass(slots=True)
class _Element:
    """An array or object whose children are being read."""

    tag: str
    branches: list[Branch]
    is_array: bool = False
    keys: list[str] = field(default_factory=list)


class MiniMaxM3(CallFormat):
    """Values nest as elements: an object has a child for each key, and an array an `item` for each element."""

    name = "minimax-m3"
    model_types = ("minimax_m3", "minimax_m3_vl")
    section = (_OPEN + "tool_call>", _CLOSE + "tool_call>")
    opener = _OPEN + 'invoke name="'
    between = padding = "\n"
    markers = (*section, opener, _CLOSE + "invoke>", _PREFIX)
    template_markers = (_PREFIX, "tool_call", "invoke", "item")

    def read_call(self, reply: CallParser) -> Reading[None]:
        tape = reply.tape
        name = yield from tape.word(NAME)
        yield from tape.expect('">')
        reply.start(name)
        reply.arguments("{")
        stack = [_Element("invoke", reply.schema.arguments())]
        while stack:
            parent = stack[-1]
            is_closer = (yield from tape.expect(_OPEN, _CLOSE)) == _CLOSE
            tag = yield from tape.word(_TAG)
            yield from tape.expect(">")
            if is_closer:
                if tag != parent.tag:
                    raise MalformedError
                reply.arguments("]" if parent.is_array else _omitted_nulls(reply, parent) + "}")
                stack.pop()
                continue
            comma = ", " if parent.keys else ""
            if parent.is_array:
                branches = reply.schema.item(parent.branches, len(parent.keys))
                reply.arguments(comma)
            else:
                branches = reply.schema.member(parent.branches, tag)
                reply.arguments(f"{comma}{quote(tag)}: ")
            parent.keys.append(tag)
            if child := (yield from _open_container(reply, tag, branches)):
                stack.append(child)
            else:
                yield from read_raw_value(reply, Expected.of(branches), Ending(f"{_CLOSE}{tag}>", [(_OPEN,)]))

    def call(self, tool: Tool) -> Constraint:
        rules = ArgumentConstraints(tool, self.name, _KEY, omits_nulls=True)
        return Series(f'{tool.name}">', rules.arguments(partial(_element, rules)), _CLOSE + "invoke>")


def _open_container(reply: CallParser, tag: str, branches: list[Branch]) -> Reading[_Element | None]:
    """Decides whether the element that has just opened is an array or an object. Consumes nothing."""
    tape, types = reply.tape, {branch["type"] for branch in branches}
    if types and types.isdisjoint(_CONTAINERS):
        return None
    start = tape.position
    first = yield from tape.skip(_OPEN, _CLOSE, _OPEN + "item>")
    tape.rewind(start)
    if first is None or (first == _CLOSE and (not types or "string" in types)):
        return None
    is_array = "array" in types and "object" not in types
    if ("array" in types) == ("object" in types):
        is_array = first != _OPEN
    reply.arguments("[" if is_array else "{")
    return _Element(tag, branches, is_array)


def _omitted_nulls(reply: CallParser, element: _Element) -> str:
    """The model leaves out members that are null, even those that the schema requires."""
    objects = [branch for branch in element.branches if branch["type"] == "object"]
    required = dict.fromkeys(required_of(objects[0])) if len(objects) == 1 else {}
    missing = [key for key in required if key not in element.keys]
    nulls = [key for key in missing if any(branch["type"] == "null" for branch in reply.schema.member(objects, key))]
    members = "".join(f", {quote(key)}: null" for key in nulls)
    return members if element.keys else members.removeprefix(", ")


def _element(rules: ArgumentConstraints, key: Constraint, schema: object) -> Constraint | None:
    if not isinstance(key, str):
        return Series(_OPEN, key, ">", _ANY_CONTENT)
    closer = f"{_CLOSE}{key}>"
    anything = Series(
        Repeat(Series(Until(_OPEN, (_PREFIX,)), Regex(_KEY.pattern), ">", _ANY_CONTENT)), Until(closer, (_PREFIX,))
    )

    def content(branches: list[Branch]) -> Constraint | None:
        types = {branch["type"] for branch in branches}
        if len(types & {"string", *_CONTAINERS}) > 1:  # Tags alone do not show which alternative is meant.
            return anything
        children = (
            rules.items(branches, partial(_element, rules, "item"))
            if "array" in types
            else rules.members(branches, partial(_element, rules))
        )
        leaf = raw_value(rules, [branch for branch in branches if branch["type"] not in _CONTAINERS], closer)
        return any_of([leaf, None if children is None else Series(children, closer)])

    body = rules.nested(schema, content, anything)
    return None if body is None else Series(f"{_OPEN}{key}>", body)


M2_TOOLS = MiniMaxM2()
M3_TOOLS = MiniMaxM3()
