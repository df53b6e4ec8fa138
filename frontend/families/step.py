"""Step 3 and 3.5."""

from kvrelay.frontend.parsing.reasoning import ReasoningParser

STEP3 = ReasoningParser(name="step3", starts_inside="always", model_types=("step3_vl", "step3_text"))
STEP3P5 = ReasoningParser(
    name="step3p5", starts_inside="always", model_types=("step3p5",), template_markers=("</think>", "<im_patch>")
)
