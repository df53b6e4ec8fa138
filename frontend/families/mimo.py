"""MiMo V2."""

from kvrelay.frontend.parsing.reasoning import ReasoningParser

MIMO = ReasoningParser(name="mimo", mode="explicit_enable_thinking", model_types=("mimo_v2_flash", "mimo_v2"))
