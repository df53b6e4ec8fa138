"""An hour of production chat traffic, from Moonshot AI's Mooncake."""

import pytest

from kvrelay.benchmarks.records.results import Targets
from kvrelay.benchmarks.records.traces import read_trace
from kvrelay.benchmarks.replay.sweep import evaluate
from kvrelay.benchmarks.replay.timing import Hardware, Rates, Tiers
from kvrelay.core.config import ServeConfig
from tests.support.paths import SHARED_DATA

TRACE = SHARED_DATA / "traces/conversation_trace.jsonl"


@pytest.mark.skipif(not TRACE.is_file(), reason="the public trace is absent")
@pytest.mark.timeout(900)
def test_the_kv_router_comes_close_to_one_pooled_cache_and_delays_nobody_and_a_host_tier_doubles_its_hits():
    trace, flags = read_trace(TRACE), {"prefill": 0, "decode": 8, "kv_blocks": 7168, "block_size": 64}
    block_s = 64 * 131072 / 25e9

    def summary(router, host_blocks=0):
        hardware = Hardware(Rates(8, 40_000), tiers=Tiers(host_blocks, 0, 64 * 131072, block_s, link_s=block_s))
        return evaluate(trace, hardware, Targets(), ServeConfig(model="m", router=router, **flags)).summary

    kv, baseline, tiered = summary("kv"), summary("least-loaded"), summary("kv", 28672)
    assert tiered.cached_token_ratio >= 0.31 and tiered.ttft_ms.mean < kv.ttft_ms.mean
    assert kv.completed == len(trace) and kv.cached_token_ratio >= 0.15
    assert kv.ttft_ms.mean <= baseline.ttft_ms.mean and kv.ttft_ms.p99 <= baseline.ttft_ms.p99
