from dataclasses import astuple

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvrelay.benchmarks.records.results import Distribution, RequestResult, Targets, summarize
from kvrelay.core.errors import StartupError

RESULTS = [
    RequestResult(1000, 1500, 1100, 1140, 1500, prompt_tokens=100, output_tokens=41, cached_tokens=16),
    RequestResult(1200, 3000, 1500, 1520, 3000, 300, 51, cached_tokens=150, reusable_tokens=200),
    RequestResult(2000, 2050, 2050, None, 2050, prompt_tokens=100, output_tokens=8),  # All in one chunk.
    RequestResult(2500, 2501, 2501, prompt_tokens=999, output_tokens=999, error="Lost."),
]


def test_a_summary_worked_by_hand():
    summary = summarize(RESULTS, Targets())
    assert (summary.completed, summary.errors, summary.duration_s) == (3, 1, 2)
    assert (summary.ttft_ms.mean, summary.second_token_gap_ms.mean, summary.itl_ms.mean) == (150, 30, 20)
    assert (summary.requests_per_s, summary.prompt_tokens_per_s, summary.output_tokens_per_s) == (1.5, 250, 50)
    assert (summary.cached_token_ratio, summary.reusable_cached_ratio) == (166 / 500, 0.75)


@pytest.mark.parametrize(
    ("targets", "good"), [(Targets(), 3), (Targets(ttft_ms=100), 2), (Targets(itl_ms=9), 1), (Targets(49, 30), 0)]
)
def test_goodput_counts_the_completed_requests_that_meet_every_target(targets, good):
    summary = summarize(RESULTS, targets)
    assert (summary.goodput_per_s, summary.good_ratio) == (good / 2, good / 4)


@pytest.mark.parametrize("results", [[], RESULTS[3:]])
def test_what_was_not_measured_is_unknown(results):
    summary = summarize(results, Targets())
    assert (summary.ttft_ms, summary.output_tokens_per_s, summary.cached_token_ratio) == (None, None, None)


@given(st.lists(st.floats(0, 1e6), min_size=1))
def test_percentiles_are_numpys(values):
    expected = [np.mean(values), *np.percentile(values, [50, 90, 99, 100])]
    assert astuple(Distribution.of(values)) == pytest.approx(expected, abs=1e-6)


def test_a_target_must_be_a_positive_number():
    with pytest.raises(StartupError, match="--itl-target-ms"):
        Targets(itl_ms=float("nan"))
