"""Hunyuan and Hy3."""

import re
from dataclasses import replace

from kvrelay.frontend.parsing.reasoning import Gate, ModelFacts, ReasoningParser


def _with_suffix(parser: ReasoningParser, facts: ModelFacts) -> ReasoningParser:
    """Released vocabularies put a suffix inside each tag, as in `<think:opensource>`."""
    matches = (re.fullmatch(r"<think(:[^>]+)?>", token) for token in facts.added_tokens)
    suffix = next((match[1] or "" for match in matches if match), "")
    return replace(parser, start=f"<think{suffix}>", end=f"</think{suffix}>")


HUNYUAN = ReasoningParser(
    name="hunyuan",
    aliases=("hy_v3",),
    gate=Gate("reasoning_effort", lambda effort: effort not in (None, "none", "no_think")),
    efforts=dict.fromkeys(("none", "no_think", "disabled"), "no_think")
    | {"low": "low", "high": "high", "enabled": "high"},
    model_types=("hy_v3", "hunyuan_v1_moe"),
    template_markers=("<think", "no_think", "reasoning_effort"),
    adapt=_with_suffix,
)
