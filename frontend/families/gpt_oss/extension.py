"""Fits OpenAI's conversations to Harmony, and puts constraints in the right channel."""

from kvrelay.core.config import ServeConfig
from kvrelay.frontend.chat_request import ChatRequest
from kvrelay.frontend.constraints import Constraint, Series, Until, optional
from kvrelay.frontend.extensions import Placement, ServingExtension
from kvrelay.frontend.families.gpt_oss.reasoning import HARMONY
from kvrelay.frontend.prompt.templates.call_turns import PREAMBLE_FORM, PreambleForm

# The template would put the text before a call in the analysis channel, and refuses it beside reasoning.
_PREAMBLE = PreambleForm("<|channel|>commentary<|message|>", "<|end|><|start|>assistant")


class _GptOss(ServingExtension):
    name = "gpt_oss"
    model_types = ("gpt_oss",)
    reasoning_parsers = (HARMONY.name,)
    stop_tokens = ("<|return|>", "<|call|>")

    def preprocess(self, request: ChatRequest, config: ServeConfig) -> None:
        request.messages = [m | {PREAMBLE_FORM: _PREAMBLE} if m["role"] == "assistant" else m for m in request.messages]

    def place_constraint(self, placement: Placement) -> Constraint | None:
        if placement.kind == "text_or_calls":
            return None
        others = tuple(marker for marker in HARMONY.other_markers if marker != HARMONY.end)
        body = Series(Until(HARMONY.end, forbidden=others), "<|start|>assistant")
        analysis = body if placement.state.inside else optional(Series(HARMONY.start, body))
        return Series(analysis, "" if placement.kind == "calls" else "<|channel|>final<|message|>", placement.content)


EXTENSION = _GptOss()
