"""Intern-S1."""

from kvrelay.frontend.parsing.reasoning import ReasoningParser

INTERNS1 = ReasoningParser(name="interns1", mode="enable_thinking", model_types=("interns1",))
