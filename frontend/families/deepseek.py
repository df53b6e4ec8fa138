"""DeepSeek R1, V3, V3.1, V3.2 and V4."""

import json
from collections.abc import Sequence
from typing import Any

from kvrelay.core.errors import InvalidRequestError
from kvrelay.frontend.constraints import Constraint, Series, optional
from kvrelay.frontend.parsing.argument_constraints import ArgumentConstraints, any_of
from kvrelay.frontend.parsing.calls import NAME, CallFormat, CallParser
from kvrelay.frontend.parsing.json_calls import json_arguments, read_arguments
from kvrelay.frontend.parsing.literals import read_literal
from kvrelay.frontend.parsing.raw_constraints import raw_json, raw_string
from kvrelay.frontend.parsing.raw_values import LITERAL, TEXT, Expected
from kvrelay.frontend.parsing.reasoning import ModelFacts, ReasoningParser
from kvrelay.frontend.parsing.scanner import Reading
from kvrelay.frontend.parsing.tagged_calls import KEY, TaggedFormat
from kvrelay.frontend.parsing.tape import MalformedError
from kvrelay.frontend.parsing.tools import Tool

_MODEL_TYPES = ("deepseek_v3", "deepseek_v32")


def _is_r1(facts: ModelFacts) -> bool:
    return "r1" in facts.name.lower()


R1 = ReasoningParser(
    name="deepseek-r1",
    starts_inside="always",
    model_types=_MODEL_TYPES,
    applies=_is_r1,
    template_markers=("</think>", "<｜Assistant｜>", "<｜tool▁outputs▁begin｜>"),
)
V3 = ReasoningParser(
    name="deepseek-v3",
    aliases=("deepseek_v3_1", "deepseek_v3_2"),
    mode="explicit_thinking",
    model_types=_MODEL_TYPES,
    applies=lambda facts: not _is_r1(facts),
    template_markers=("</think>", "<｜Assistant｜>", "thinking is defined"),
)
V4 = ReasoningParser(
    name="deepseek-v4",
    mode="explicit_thinking",
    efforts=dict.fromkeys(("none", "minimal", "low", "medium", "xhigh")) | {"high": "high", "max": "max"},
    model_types=("deepseek_v4",),
)


_SEPARATOR = "<｜tool▁sep｜>"
_CALL_END = "<｜tool▁call▁end｜>"
_FENCE = "```"


class DeepSeekV31(CallFormat):
    name = "deepseekv31"
    section = ("<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>")
    opener = "<｜tool▁call▁begin｜>"
    markers = (*section, opener, _SEPARATOR, _CALL_END)
    template_markers: tuple[str, ...] = (section[0], _SEPARATOR)
    writes_json = True

    def read_call(self, reply: CallParser) -> Reading[None]:
        name = yield from reply.tape.word(NAME)
        yield from reply.tape.expect(_SEPARATOR)
        reply.start(name)
        yield from read_arguments(reply.tape, reply.arguments, _CALL_END)
        yield from reply.close(_CALL_END)

    def call(self, tool: Tool) -> Constraint:
        return Series(tool.name + _SEPARATOR, json_arguments(tool), _CALL_END)

    def write_call(self, name: str, arguments: Any) -> str:
        body = self._write_body(name, json.dumps(arguments, ensure_ascii=False))
        return f"{self.section[0]}{self.opener}{body}{_CALL_END}{self.section[1]}"

    def _write_body(self, name: str, arguments: str) -> str:
        return name + _SEPARATOR + arguments


class DeepSeekV3(DeepSeekV31):
    name = "deepseekv3"
    template_markers = (*DeepSeekV31.template_markers, _FENCE + "json")
    model_types = ("deepseek_v3",)
    between = "\n"

    def read_call(self, reply: CallParser) -> Reading[None]:
        tape = reply.tape
        yield from tape.expect("function")
        yield from tape.expect(_SEPARATOR)
        name = yield from tape.word(NAME)
        if not (yield from tape.peek()):
            raise MalformedError  # The name may have been cut short.
        yield from tape.skip(_FENCE + "json", _FENCE)
        reply.start(name)
        yield from read_arguments(tape, reply.arguments, _FENCE + _CALL_END, _CALL_END)
        yield from reply.close(_FENCE, _CALL_END)

    def call(self, tool: Tool) -> Constraint:
        head = f"function{_SEPARATOR}{tool.name}\n{_FENCE}json\n"
        return Series(head, json_arguments(tool), f"\n{_FENCE}{_CALL_END}")

    def _write_body(self, name: str, arguments: str) -> str:
        return f"function{_SEPARATOR}{name}\n{_FENCE}json\n{arguments}\n{_FENCE}"


class Dsml(TaggedFormat):
    """Each value says whether it is raw text or JSON, so reading it needs no schema."""

    name_closer = '">'
    between = padding = newline = "\n"

    def __init__(self, name: str, block: str, *, space: str = "", model_types: tuple[str, ...] = ()) -> None:
        start, end = f"<｜DSML｜{space}", f"</｜DSML｜{space}"
        self.name = name
        self.model_types = model_types
        self.template_markers = ("｜DSML｜", f"{space}{block}>", f"{space}invoke name=")
        self.section = f"{start}{block}>", f"{end}{block}>"
        self.opener = f'{start}invoke name="'
        self.key_opener = f'{start}parameter name="'
        self.value_closer = f"{end}parameter>"
        self.call_closers = (f"{end}invoke>",)
        self.markers = (*self.section, self.opener, self.key_opener, self.value_closer, *self.call_closers)

    def read_arguments(self, reply: CallParser) -> Reading[None]:
        yield from reply.tape.spaces()
        if (yield from reply.tape.peek()) == "{":
            yield from read_literal(reply.tape, reply.arguments)
            yield from reply.close(*self.call_closers)
        else:
            yield from super().read_arguments(reply)

    def read_key(self, reply: CallParser) -> Reading[tuple[str, Expected]]:
        key = yield from reply.tape.word(KEY)
        yield from reply.tape.expect('"')
        flag = yield from reply.tape.expect('string="true">', 'string="false">', ">")
        if flag == ">":
            return key, Expected.of(reply.schema.member(reply.schema.arguments(), key))
        return key, TEXT if "true" in flag else LITERAL

    def calls(self, tools: Sequence[Tool], *, parallel: bool) -> Constraint:
        return Series(optional("\n\n"), super().calls(tools, parallel=parallel))

    def call(self, tool: Tool) -> Constraint:
        try:
            return super().call(tool)
        except InvalidRequestError:  # The JSON body is rarer in training, but it can write what tags cannot.
            return Series(f'{tool.name}">\n', json_arguments(tool), "\n" + self.call_closers[0])

    def argument(self, rules: ArgumentConstraints, key: Constraint, schema: object) -> Constraint | None:
        branches = rules.schema.branches(schema)
        values = {
            "true": raw_string(rules, branches, self.value_closer),
            "false": raw_json(rules, branches, self.value_closer),
        }
        value = any_of([Series(f'" string="{flag}">', part) for flag, part in values.items() if part is not None])
        return None if value is None else Series(self.key_opener, key, value, "\n")


V3_TOOLS = DeepSeekV3()
V31_TOOLS = DeepSeekV31()
V32_TOOLS = Dsml("deepseekv32", "function_calls", model_types=("deepseek_v32",))
V4_TOOLS = Dsml("deepseekv4", "tool_calls", model_types=("deepseek_v4",))
V41_TOOLS = Dsml("deepseekv41", "calls", space=" ")
