"""What a dispatcher counts."""

import pytest

from kvrelay.core.protocol import wire
from tests.router.harness import Harness

REPORT = wire.Report(16, 0)


def gaps(harness):
    histogram = harness.dispatcher.counts.inter_token
    return {bound: count for bound, count in zip(histogram.bounds, histogram.counts, strict=False) if count}


def test_every_gap_between_tokens_counts_but_the_one_that_a_slow_client_causes():
    harness = Harness(prefill=0, decode=1)
    state = harness.submit(prompt=range(40))
    for seconds, position, ids in ((2, 0, [1]), (0.018, 1, [2]), (0.09, 1, [2, 3, 4])):
        harness.now += seconds
        harness.output("d0", 0, position, ids, report=None if position else REPORT)
    harness.dispatcher.pause(state)
    harness.now += 5
    harness.dispatcher.resume(state)
    harness.output("d0", 1, 4, [5], report=REPORT)
    counts = harness.dispatcher.counts
    assert gaps(harness) == {0.02: 1, 0.05: 2} and counts.inter_token.sum == pytest.approx(0.108)
    assert (counts.prompt_tokens, counts.cached_tokens, counts.output_tokens, counts.migrations) == (40, 16, 5, 0)


def test_each_stream_of_a_step_has_its_own_gap_and_a_repeated_token_has_none():
    harness = Harness(prefill=0, decode=1)
    for name in "abc":
        harness.submit(name)

    def step(seconds, **positions):
        harness.now += seconds
        outputs = [wire.Output((it, 0), n, [wire.Token(7)], None, None if n else REPORT) for it, n in positions.items()]
        harness.dispatcher.receive("d0", wire.Outputs(outputs))

    step(1, a=0, b=0, c=0)
    step(0.018, a=1, b=1)
    step(0.018, a=2, b=2, c=1)
    step(0.5, a=2)
    assert gaps(harness) == {0.02: 4, 0.04: 1} and harness.dispatcher.counts.output_tokens == len(harness.tokens) == 8


def test_the_tokens_of_one_step_share_its_time_equally():
    harness = Harness(prefill=0, decode=1)
    harness.submit()
    for seconds, position, ids in ((2, 0, [1, 2]), (0.036, 2, [3, 4, 5, 6]), (0.036, 6, [7])):
        harness.now += seconds
        harness.output("d0", 0, position, ids, report=None if position else REPORT)
    assert gaps(harness) == {0.01: 4, 0.04: 1} and harness.dispatcher.counts.output_tokens == 7


def test_a_decision_says_whether_the_longest_cached_prefix_was_used():
    harness, prompt = Harness(prefill=0, router="round-robin"), list(range(100))
    harness.route([7] * 100)
    harness.cache("d1", prompt)
    assert [harness.route(prompt)[0] for _ in range(2)] == ["d1", "d0"]
    decisions = {key: count for key, count in harness.dispatcher.counts.decisions.items() if count}
    assert decisions == {("local", "none"): 1, ("local", "longest"): 1, ("local", "shorter"): 1}
