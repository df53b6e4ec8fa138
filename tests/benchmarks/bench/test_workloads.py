from statistics import fmean, stdev

import numpy as np
import pytest

from kvrelay.benchmarks.bench.prompts import Writer
from kvrelay.benchmarks.bench.settings import BenchSettings
from kvrelay.benchmarks.bench.workloads import Passage, Turn, make_conversations


@pytest.mark.parametrize(("workload", "mean_gap"), [("fixed", 0.1), ("multi-turn", 0.4)])
def test_poisson_arrivals_give_the_rate_in_requests(workload, mean_gap):
    conversations = make_conversations(BenchSettings(workload=workload, rate=10, requests=8000))
    gaps = np.diff([conversation.start_s for conversation in conversations]).tolist()
    assert (fmean(gaps), stdev(gaps)) == pytest.approx((mean_gap, mean_gap), rel=0.1)


def test_the_seed_fixes_the_conversations():
    first, again, other = (
        make_conversations(BenchSettings(workload="shared-prefix", prefixes=9, rate=1, seed=seed)) for seed in (1, 1, 2)
    )
    assert first == again != other


def test_a_part_block_is_the_start_of_the_whole_one():
    part, whole = (Turn((Passage("a", 512), Passage("b", tokens)), Passage("own", 0), 1) for tokens in (100, 512))
    writer = Writer("salt", tokens_per_word=1.3, template_tokens=30)
    assert writer.message(whole, first=True).startswith(writer.message(part, first=True))


@pytest.mark.parametrize("shared", [(), (Passage("prefix", 100),)])
def test_prompts_differ_even_if_the_template_leaves_them_no_room(shared):
    writer = Writer("salt", template_tokens=30)
    assert len({writer.message(Turn(shared, Passage(str(i), 8), 1), first=True) for i in range(200)}) == 200
