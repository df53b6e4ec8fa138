"""Intern-S1."""

from kvrelay.frontend.parsing.reasoning import ReasoningParser

INTERNS1 = ReasoningParser(
    name="interns1", also_ends=("<tool_call>",), mode="enable_thinking", model_types=("interns1",)
)
