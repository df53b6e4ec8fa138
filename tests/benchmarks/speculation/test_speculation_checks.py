"""The speculation benchmark's refusal of replies that would flatter it, and its arithmetic."""

import random
from statistics import median

import pytest

from kvrelay.benchmarks.harness.chats import Run
from kvrelay.benchmarks.harness.client.stream import Reply
from kvrelay.benchmarks.speculation import prompts
from kvrelay.benchmarks.speculation.comparison import Comparison, median_interval
from kvrelay.benchmarks.speculation.validity import UnfitReplyError, describe_edit, refuse_loop

TEXT = " ".join(f"word{index}" for index in range(40))


def run(seconds, *replies):
    made = [Reply() for _ in replies]
    for reply, token_ids in zip(made, replies, strict=True):
        reply.token_ids = token_ids
    return Run(made, seconds)


@pytest.mark.parametrize("period", [1, 2, 7, 30])
def test_a_loop_of_any_period_is_refused(period):
    looped = [*range(100, 150), *(list(range(period)) * 40)[: 2 * period + 12]]
    refuse_loop(looped[:-1], "")
    with pytest.raises(UnfitReplyError, match="loop"):
        refuse_loop(looped, "")


def test_an_edit_is_counted_in_words_without_its_fence():
    reply = f"```python\n{TEXT.replace('word7', 'seven, or so').replace('word20 ', '')}\n```"
    assert describe_edit(TEXT, reply) == "2 change(s) to 40 words, which remove 2 and add 3"


@pytest.mark.parametrize("reply", [TEXT, f"```\n{TEXT}\n```", TEXT[:100], f"{TEXT} {TEXT}", "I cannot do that."])
def test_a_copy_or_another_text_is_no_edit(reply):
    with pytest.raises(UnfitReplyError, match="not a small edit"):
        describe_edit(TEXT, reply)


def test_each_edit_gives_its_text_in_the_prompt():
    assert all(len(edit.text) > 400 and edit.text in edit.prompt for edit in prompts.edits())


def test_ratios_are_taken_within_a_round_and_changed_replies_are_named():
    same = run(8, [1, 2], [3, 4]), run(2, [1, 2], [3, 4])
    changed = run(1, [1, 2], [3, 4]), run(1, [1, 9, 9], [3])
    comparison = Comparison("off", "on", [same, changed])
    assert comparison.ratios == [4, 1]
    assert comparison.differences() == [f"round 2, stream {it} differs from token 1 on" for it in (1, 2)]


def test_the_interval_holds_the_median_in_95_percent_of_runs():
    rng = random.Random(0)
    samples = [[rng.lognormvariate(0, 1) for _ in range(17)] for _ in range(2000)]
    intervals = [median_interval(sample) for sample in samples]
    assert 0.94 < sum(low <= 1 <= high for low, high in intervals) / len(samples) < 0.97
    assert all(low < median(sample) < high for sample, (low, high) in zip(samples, intervals, strict=True))
    assert median_interval([1.0] * 5) is None
