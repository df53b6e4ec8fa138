"""Nemotron 3."""

from kvrelay.frontend.parsing.reasoning import ReasoningParser

NEMOTRON_3 = ReasoningParser(
    name="nemotron_3",
    aliases=("nemotron3", "nemotron_v3", "nemotron_nano", "nano-v3"),
    mode="enable_thinking",
    model_types=("nemotron_h", "nemotron_h_puzzle", "nemotron_h_omni"),
    template_markers=("</think>", "enable_thinking", "truncate_history_thinking"),
)
