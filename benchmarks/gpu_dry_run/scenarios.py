"""The traffic of a dry run. Every step of a scenario is checked, and one is shown."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from llguidance import LLMatcher

from kvrelay.benchmarks.harness.load import TOP_P

SPELLINGS = [b"a"]  # The grammar's vocabulary. The fake card's every token is 0.

_PENALTIES = TOP_P | {"repetition_penalty": 1.1, "frequency_penalty": 0.5, "logit_bias": {7: 2.0}}
_GRAMMAR = TOP_P | {"grammar": LLMatcher.grammar_from_regex("a*")}
_EVERYTHING = _PENALTIES | _GRAMMAR | {"top_k": 50, "min_p": 0.01, "logprobs": 20}


@dataclass(frozen=True, slots=True)
class Scenario:
    """The prompts arrive once all the streams decode. The largest step that computes them is shown.

    With no prompts, a decode step of all the streams is shown. The streams then end a few at a time.
    """

    name: str
    streams: list[int] = field(default_factory=list)  # The lengths of their prompts.
    prompts: list[int] = field(default_factory=list)
    params: dict[str, Any] = field(default_factory=dict)  # Of `SamplingParams`, for every request.
    scored: bool = False  # The prompts' own tokens get log probabilities.
    follows_on: bool = False  # Each prompt begins with the first stream's, which is cached by then.
    drafts: list[int] = field(default_factory=list)  # How many the first streams have in each step.
    by_model: bool = False  # They are the draft model's, and not from the context.
    adapters: int = 0  # How many the requests take in turn, with the base model after them.
    pictures: list[tuple[int, int]] = field(default_factory=list)  # Widths and heights. Every request has them all.


# Its sampling is held to the sampler's budget.
TOP_P_256 = Scenario("decode, 256 rows, top-p", [24] * 256, params=TOP_P)
_MOST_DRAFTS = Scenario(
    "40 rows and 216 drafts, every option", [24] * 40, params=_EVERYTHING, drafts=[31] * 6 + [1] * 30
)

SCENARIOS = [
    Scenario("decode, 1 row", [200]),
    Scenario("decode, 1 row, top-p", [200], params=TOP_P),
    Scenario("decode, 256 rows", [24] * 256),
    TOP_P_256,
    Scenario("decode, 256 rows, penalties", [24] * 256, params=_PENALTIES),
    Scenario("decode, 256 rows, a grammar", [24] * 256, params=_GRAMMAR),
    Scenario("decode, 256 rows, logprobs", [24] * 256, params={"logprobs": 20}),
    Scenario("a prompt of 1", prompts=[1]),
    Scenario("a prompt of 100", prompts=[100]),
    Scenario("a prompt of 777", prompts=[777]),
    Scenario("a prompt of 8,192", prompts=[8192]),
    Scenario("a scored prompt of 600", prompts=[600], params={"logprobs": 20}, scored=True),
    Scenario("256 scored prompts", prompts=[300] + [3] * 255, params={"logprobs": 20}, scored=True),
    Scenario("64 decodes and a prompt of 300", [24] * 64, [300], TOP_P),
    Scenario("7 decodes and 3 prompts of 700", [24] * 7, [700] * 3, TOP_P),
    Scenario("255 decodes and 7,937, every option", [24] * 255, [7937], _EVERYTHING),
    Scenario("255 decodes and a scored prompt", [24] * 255, [600], _EVERYTHING, scored=True),
    Scenario("64,000 among 127 of 24", [64_000] + [24] * 127),
    Scenario("32 on a cached 64,000", [64_000], [32], follows_on=True),
    Scenario("1 row and 3 drafts", [200], drafts=[3]),
    Scenario("1 row and 31 drafts, top-p", [200], params=TOP_P, drafts=[31]),
    Scenario("16 rows and 7 drafts each, penalties", [24] * 16, params=_PENALTIES, drafts=[7] * 16),
    Scenario("16 rows and 7 drafts each, a grammar", [24] * 16, params=_GRAMMAR, drafts=[7] * 16),
    _MOST_DRAFTS,
]

# For a worker with a draft model, which also runs after each of the model's passes.
DRAFT_MODEL_SCENARIOS = [
    Scenario("decode, 1 row", [200]),
    Scenario("a prompt of 8,192", prompts=[8192]),
    Scenario("255 decodes and 7,937, every option", [24] * 255, [7937], _EVERYTHING),
    Scenario("1 row and 31 drafts from the context", [200], drafts=[31]),
    Scenario("1 row and 4 of the model's drafts", [200], params=TOP_P, drafts=[4], by_model=True),
    Scenario("16 rows and 1 to 16 of those", [24] * 16, params=TOP_P, drafts=[*range(1, 17)], by_model=True),
    Scenario("64 rows and 3 each, every option", [24] * 64, params=_EVERYTHING, drafts=[3] * 64, by_model=True),
]

# For a worker that has slots. Its scenarios with no adapter run in the same graphs.
ADAPTER_SCENARIOS = [
    Scenario("decode, 1 row, an adapter", [200], adapters=1),
    Scenario("decode, 256 rows, 8 adapters", [24] * 256, params=TOP_P, adapters=8),
    Scenario("a prompt of 777, an adapter", prompts=[777], adapters=1),
    Scenario("3 decodes, and loads for 7 prompts", [24] * 3, [40] * 7, adapters=9),
    Scenario("255 decodes and 7,937, 4 adapters", [24] * 255, [7937], _EVERYTHING, adapters=4),
    Scenario("a scored prompt of 600, an adapter", prompts=[600], params={"logprobs": 20}, scored=True, adapters=1),
    Scenario("16 rows and 7 drafts each, 3 adapters", [24] * 16, drafts=[7] * 16, adapters=3),
]

# For a worker that has a vision tower. Where a picture keeps its size, the photo is longer than a step.
_ICON, _SCREEN, _PHOTO = (64, 48), (1920, 1080), (4032, 3024)
IMAGE_SCENARIOS = [
    Scenario("a prompt of 20 and an icon", prompts=[20], pictures=[_ICON]),
    Scenario("decode, 16 rows after an icon", [24] * 16, params=TOP_P, pictures=[_ICON]),
    Scenario("7 decodes and 5 with 2 pictures", [24] * 7, [1500] * 5, _EVERYTHING, pictures=[_ICON, _SCREEN]),
    Scenario("a prompt of 9,000 and a photo", prompts=[9000], pictures=[_PHOTO]),
    Scenario("4 rows and 7 drafts after an icon", [24] * 4, drafts=[7] * 4, pictures=[_ICON]),
]

# For the published checkpoints. Their sampler is the same, so these vary the state: a long context is past every
# window and chunk, and a hit in a recurrent model resumes from a saved state.
FAMILY_SCENARIOS = [
    Scenario("decode, 1 row", [200]),
    TOP_P_256,
    Scenario("a prompt of 1", prompts=[1]),
    Scenario("a prompt of 777", prompts=[777]),
    Scenario("a prompt of 20,000", prompts=[20_000]),
    Scenario("a scored prompt of 600", prompts=[600], params={"logprobs": 20}, scored=True),
    Scenario("64 decodes and a prompt of 300", [24] * 64, [300], TOP_P),
    Scenario("255 decodes and 7,937, every option", [24] * 255, [7937], _EVERYTHING),
    Scenario("30,000 among 31 of 24", [30_000] + [24] * 31),
    Scenario("32 on a cached 20,005", [20_005], [32], follows_on=True),
    Scenario("8,000 on a cached 20,005", [20_005], [8000], follows_on=True),
    Scenario("31 drafts on 1,100", [1100], drafts=[31]),
    _MOST_DRAFTS,
]


def scenarios_for(given: Sequence[Scenario], slots: int, sees: bool, speculates: bool) -> list[Scenario]:
    """Those, and the ones for what else the worker has. With slots and a tower, pictures come with adapters."""
    with_images = [replace(it, adapters=min(slots, 1)) for it in IMAGE_SCENARIOS]
    # Streams with drafts must all run at once.
    adapted = [replace(it, adapters=min(slots, it.adapters)) if it.drafts else it for it in ADAPTER_SCENARIOS]
    scenarios = [*given, *(adapted if slots else ()), *(with_images if sees else ())]
    return [it for it in scenarios if speculates or not it.drafts]
