"""Kimi-VL, K2 and K2.5."""

import re
from dataclasses import replace

from kvrelay.frontend.constraints import Constraint, Regex, Series
from kvrelay.frontend.parsing.argument_types import properties_of, required_of
from kvrelay.frontend.parsing.calls import NAME, CallFormat, CallParser
from kvrelay.frontend.parsing.json_calls import json_arguments, read_arguments
from kvrelay.frontend.parsing.literals import quote
from kvrelay.frontend.parsing.reasoning import ReasoningParser
from kvrelay.frontend.parsing.scanner import Reading
from kvrelay.frontend.parsing.tape import MalformedError
from kvrelay.frontend.parsing.tools import Tool

KIMI = ReasoningParser(
    name="kimi",
    start="◁think▷",
    end="◁/think▷",
    starts_inside="never",
    model_types=("kimi_vl",),
    template_markers=("◁think▷",),
)
K2 = ReasoningParser(
    name="kimi_k2",
    mode="thinking",
    model_types=("kimi_k2",),
    # K2-Instruct has this model_type and never reasons. Starting inside would swallow its answers.
    applies=lambda facts: facts.template is None or "<think>" in facts.template,
    template_markers=("</think>", "<|im_middle|>"),
)
K25 = replace(K2, name="kimi_k25", model_types=("kimi_k25",), template_markers=())


_ARGUMENTS = "<|tool_call_argument_begin|>"
_CALL_END = "<|tool_call_end|>"
_CALL_ID = re.compile(r"(?:functions\.)?(.*?)(?::[0-9]+)?")


class KimiK2(CallFormat):
    name = "kimi_k2"
    model_types = ("kimi_k2", "kimi_k25")
    section = ("<|tool_calls_section_begin|>", "<|tool_calls_section_end|>")
    opener = "<|tool_call_begin|>"
    markers = (*section, opener, _ARGUMENTS, _CALL_END)
    template_markers = (section[0], _ARGUMENTS)
    writes_json = True

    def read_call(self, reply: CallParser) -> Reading[None]:
        call_id = yield from reply.tape.word(NAME)
        yield from reply.tape.expect(_ARGUMENTS)
        if call_id.isdigit():
            pieces: list[str] = []
            keys: list[str] = []
            yield from read_arguments(reply.tape, pieces.append, _CALL_END, keys=keys)
            reply.start(_guess_tool(reply, set(keys)))
            reply.arguments("".join(pieces))
        elif (match := _CALL_ID.fullmatch(call_id)) and match[1]:
            reply.start(match[1])
            yield from read_arguments(reply.tape, reply.arguments, _CALL_END)
        else:
            raise MalformedError
        yield from reply.close(_CALL_END)

    def call(self, tool: Tool) -> Constraint:
        return Series(f"functions.{tool.name}:", Regex("[0-9]{1,6}"), _ARGUMENTS, json_arguments(tool), _CALL_END)

    def call_id(self, name: str, number: int) -> str:
        return f"functions.{name}:{number}"


def _guess_tool(reply: CallParser, keys: set[str]) -> str:
    """The tool that declares most of `keys`, and of those the one that misses fewest required keys."""
    scores = {}
    for name, schema in reply.schemas.items():
        declared = {quote(key) for branch in schema.arguments() for key in properties_of(branch)}
        required = {quote(key) for branch in schema.arguments() for key in required_of(branch)}
        if keys & declared or not keys or len(reply.schemas) == 1:
            scores[name] = len(keys & declared), -len(required - keys), -len(declared)
    if not scores:
        raise MalformedError
    return max(scores, key=scores.__getitem__)


K2_TOOLS = KimiK2()
