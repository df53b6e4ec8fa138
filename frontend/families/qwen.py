"""Qwen2.5, Qwen3, Qwen3.5 and Qwen3-Coder, and the models that borrowed their markup."""

from dataclasses import replace
from typing import Any

from kvrelay.frontend.constraints import Constraint
from kvrelay.frontend.parsing.calls import CallFormat, CallParser
from kvrelay.frontend.parsing.json_calls import envelope, read_envelope
from kvrelay.frontend.parsing.reasoning import ModelFacts, ReasoningParser
from kvrelay.frontend.parsing.scanner import Reading
from kvrelay.frontend.parsing.tagged_calls import TaggedFormat
from kvrelay.frontend.parsing.tools import Tool

_MODEL_TYPES = ("qwen3", "qwen3_moe", "qwen3_5", "qwen3_5_moe", "qwen3_next")


def _is_switchable(facts: ModelFacts) -> bool:
    return facts.template is None or "enable_thinking" in facts.template


def _always_thinks(facts: ModelFacts) -> bool:
    return not _is_switchable(facts) and "<think>" in (facts.template or "")


def _left_to_the_prompt(parser: ReasoningParser, facts: ModelFacts) -> ReasoningParser:
    """If the template has `<think>`, only the prompt opens reasoning. Qwen3-Instruct-2507's never opens it."""
    return replace(parser, starts_inside="never") if parser.start in (facts.template or "") else parser


QWEN3 = ReasoningParser(
    name="qwen3",
    mode="enable_thinking",
    model_types=_MODEL_TYPES,
    applies=_is_switchable,
    template_markers=("</think>", "enable_thinking"),
)
QWEN3_THINKING = ReasoningParser(
    name="qwen3-thinking",
    mode="enable_thinking",
    starts_inside="always",
    model_types=_MODEL_TYPES,
    applies=_always_thinks,
    template_markers=("</think>",),  # The weakest claim, for any other model that borrowed the tags.
    adapt=_left_to_the_prompt,
)


class Hermes(CallFormat):
    name = "hermes"
    aliases = ("qwen25", "qwen", "qwen3_json")
    template_markers = ("<tool_call>", "<tools>")
    model_types = ("qwen2", "qwen2_moe", "qwen3", "qwen3_moe", "qwen3_next", "smollm3")
    markers = ("<tool_call>", "</tool_call>")
    opener = "<tool_call>"
    between = "\n"
    writes_json = True

    def read_call(self, reply: CallParser) -> Reading[None]:
        yield from reply.tape.expect("{")
        yield from read_envelope(reply)
        yield from reply.close("</tool_call>")

    def call(self, tool: Tool) -> Constraint:
        return envelope(tool, before="\n", after="\n</tool_call>")

    def write_call(self, name: str, arguments: Any) -> str:
        return f"<tool_call>\n{super().write_call(name, arguments)}\n</tool_call>"


class Qwen3Coder(TaggedFormat):
    name = "qwen3_coder"
    aliases = ("qwen3_xml",)
    template_markers = ("<tool_call>", "<function=", "<parameter=")
    model_types = ("qwen3_5", "qwen3_5_moe", "nemotron_h", "step3p5")
    opener = "<tool_call>"
    name_opener, name_closer = "<function=", ">"
    key_opener, key_closers = "<parameter=", (">",)
    value_closer = "</parameter>"
    call_closers = ("</function>", "</tool_call>")
    between = newline = frame = "\n"
    markers = (opener, name_opener, key_opener, value_closer, *call_closers)


HERMES = Hermes()
QWEN3_CODER = Qwen3Coder()
