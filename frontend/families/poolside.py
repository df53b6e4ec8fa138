"""Poolside's Laguna."""

from kvrelay.frontend.parsing.reasoning import ReasoningParser

POOLSIDE_V1 = ReasoningParser(name="poolside_v1", mode="explicit_enable_thinking", model_types=("laguna",))
