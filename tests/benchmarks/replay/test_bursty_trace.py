"""A small trace like production chat: bursts, growing conversations, and more text than the pools hold."""

import json
import random

from kvrelay.benchmarks.records.results import Targets
from kvrelay.benchmarks.records.traces import TRACE_BLOCK_TOKENS, read_trace
from kvrelay.benchmarks.replay.sweep import evaluate
from kvrelay.benchmarks.replay.timing import Hardware, Rates, Tiers
from kvrelay.core.config import ServeConfig


def write_trace(path, users=48, turns=4):
    """Every prompt begins with the same block and ends with a partial one. Eight requests arrive at a time."""
    rng, lines = random.Random(0), []
    for group in range(0, users, 16):  # One group's conversations end before the next group's begin.
        for turn in range(1, turns + 1):
            for user in rng.sample(range(group, group + 16), 16):
                blocks = turn * (12 if user % 16 == 0 else 3)
                hash_ids = [0, *range(1000 * (user + 1), 1000 * (user + 1) + blocks), 10**6 + len(lines)]
                length = TRACE_BLOCK_TOKENS * (blocks + 1) + rng.randrange(1, TRACE_BLOCK_TOKENS)
                lengths = {"input_length": length, "output_length": rng.randint(1, 60)}
                lines.append({"timestamp": len(lines) // 8 * 3000, **lengths, "hash_ids": hash_ids})
    path.write_text("\n".join(map(json.dumps, lines)))
    return path


def test_the_kv_router_finds_more_in_pools_that_must_evict_and_delays_nobody(tmp_path):
    trace = read_trace(write_trace(tmp_path / "trace.jsonl"))
    flags = {"prefill": 0, "decode": 4, "kv_blocks": 1024, "block_size": 64}
    distinct_blocks = {hash_id for request in trace for hash_id in request.hash_ids[:-1]}
    assert len(distinct_blocks) * TRACE_BLOCK_TOKENS > 4 * 1024 * 64
    hardware = Hardware(Rates(8, 40_000), tiers=Tiers(link_s=64 / 10_000))  # Too slow for pulls to make up for it.
    kv, baseline = (
        evaluate(trace, hardware, Targets(), ServeConfig(model="m", router=router, **flags)).summary
        for router in ("kv", "least-loaded")
    )
    assert kv.completed == baseline.completed == len(trace)
    assert kv.cached_token_ratio > 1.25 * baseline.cached_token_ratio
    assert kv.ttft_ms.mean <= baseline.ttft_ms.mean and kv.ttft_ms.p99 <= baseline.ttft_ms.p99
