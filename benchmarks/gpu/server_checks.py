"""Checks through `kvrelay serve` and HTTP. Their models are cut down, so that all fit on one card at once."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from typing import Any

from kvrelay.benchmarks.gpu.setup import Setup
from kvrelay.benchmarks.gpu.steps import Parts
from kvrelay.benchmarks.harness.client.endpoint import fetch
from kvrelay.benchmarks.harness.load import TOP_P

_NARROW = {"intermediate_size": 1024}  # The KV keeps its size.
SMALL = _NARROW | {"hidden_size": 1024, "num_attention_heads": 8, "num_key_value_heads": 2, "num_hidden_layers": 4}
# Each server would size a default host tier as if the machine were its own, and several start at once.
_POOL = "--kv-blocks", "1024", "--kv-host-blocks", "256"

_REQUESTS: dict[str, dict[str, Any]] = {
    "greedy": {"temperature": 0},
    "top-p": TOP_P,
    "top-k, min-p and logprobs": {"temperature": 1, "top_k": 40, "min_p": 0.05, "logprobs": 3},
    "penalties": {"temperature": 0, "repetition_penalty": 1.3, "frequency_penalty": 0.5, "logit_bias": {7: 6, 9: 6}},
    "a grammar": TOP_P | {"structured_outputs": {"regex": "( w[0-9]{3}[a-f]){30}"}},
}


def check_overlap(setup: Setup) -> Parts:
    """In float32, where the order of sums, which varies with the batch, almost never changes a token."""
    small = setup.changed(SMALL if setup.on_gpu else {}, "float32")
    # Prompts are cut into chunks, and all the requests together do not fit in the pool.
    flags = "--prefill 0 --disagg never --kv-blocks 96 --max-num-batched-tokens 256 --max-num-seqs 16"

    def tokens(url: str, kinds: list[str], title: str) -> list[list[int]]:
        def complete(index: int) -> list[int]:
            (prompt,) = small.prompts(f"{title} {index}", 1, 1 + 97 * index % 400)
            fields = _REQUESTS[kinds[index % len(kinds)]] | {"seed": index}
            return list(_complete(url, prompt, 20 + 7 * index % 40, fields)["token_ids"])

        with ThreadPoolExecutor(16) as pool:
            return list(pool.map(complete, range(4 * len(kinds))))

    def compare(kinds: list[str], title: str) -> str:
        on, off = (tokens(server.url, kinds, title) for server in servers)
        differing = {index: pair for index, pair in enumerate(zip(on, off, strict=True)) if pair[0] != pair[1]}
        assert not differing, f"{len(differing)} of {len(on)} replies differ: {differing}"
        return f"{sum(map(len, on))} tokens are the same with overlap on and off"

    with ExitStack() as stack:
        with ThreadPoolExecutor(2 if setup.on_gpu else 1) as pool:
            starts = (small.serve(*flags.split(), flag) for flag in ("--async-scheduling", "--no-async-scheduling"))
            servers = list(pool.map(stack.enter_context, starts))
        for kind in _REQUESTS:
            yield kind, partial(compare, [kind], kind)
        yield "all at once", partial(compare, list(_REQUESTS), "all")


def check_hand_off(setup: Setup) -> Parts:
    setup = setup.changed(_NARROW)

    def speed() -> str:
        size = setup.long_prompt_tokens * setup.kv_bytes_a_token
        # The best counts, as other checks share the card.
        milliseconds = min(burst.replies[0].report()["transfer_ms"] for burst in setup.hand_offs(server, 5))
        rate = size / milliseconds / 1e6
        # Not a speed target. UCX's silent fallback through the host runs at about 0.5 GB/s.
        assert rate > 10 or not setup.on_gpu, f"{rate:.1f} GB/s: the hand-off is not a copy on the device"
        return f"{size / 2**20:.1f} MiB in {milliseconds} ms with its confirmation, {rate:.1f} GB/s within one device"

    def contents() -> str:
        (prompt,) = setup.prompts("hand-off", 1, setup.long_prompt_tokens)
        error = _logprob_error(server.url, prompt, _complete(server.url, prompt, 2))
        assert error < 0.1, f"logprobs from transferred and from computed KV differ by {error:.3f}"
        wait_until_unpinned(server.url)
        return f"logprobs within {error:.3f} of the prefill worker's"

    with setup.serve_hand_off(*_POOL) as server:
        yield "speed", speed
        yield "contents", contents


def check_ranks(setup: Setup) -> Parts:
    """A worker of two ranks against a worker of one. On a single card, only what NCCL can show there."""
    import torch

    if setup.on_gpu and torch.cuda.device_count() < 2:
        yield "one card, so nothing is split", _check_nccl_alone
    else:
        yield "two against one", partial(_compare_ranks, setup.changed(_NARROW))


def _compare_ranks(setup: Setup) -> str:
    (prompt,) = setup.prompts("ranks", 1, 200)
    with setup.serve("--prefill", "0", *_POOL, "--tensor-parallel-size", "2", cards=2) as server:
        decoded = _complete(server.url, prompt, 2)
    with setup.serve("--prefill", "0", *_POOL) as server:
        error = _logprob_error(server.url, prompt, decoded)
    # Over 32 random layers in bfloat16, rounding alone reaches about 0.3. A wrong shard shares no likely tokens.
    assert error < 0.5, f"logprobs from two ranks and from one differ by {error:.3f}"
    return f"a decode step on two ranks has logprobs within {error:.3f} of one rank's"


def _check_nccl_alone() -> str:
    import torch

    from kvrelay.workers.collectives.collectives import Collectives
    from kvrelay.workers.collectives.group_store import GroupStore
    from kvrelay.workers.tensors.shard import WHOLE

    x = torch.zeros(2, 8, device="cuda")
    ranks, graph = Collectives(GroupStore(lambda _: None), WHOLE, x.device, "127.0.0.1"), torch.cuda.CUDAGraph()
    ranks.join_columns(x, 8)
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        joined = ranks.join_columns(ranks.sum(x), 8)
    x.fill_(3)
    graph.replay()
    assert joined.eq(3).all(), joined
    return "NCCL starts, and a graph holds the collectives of a single rank"


def _complete(url: str, ids: list[int], tokens: int, fields: dict[str, Any] | None = None) -> Any:
    body = {"prompt": ids, "max_tokens": tokens, "return_token_ids": True}
    body |= fields or {"temperature": 0, "logprobs": 20, "ignore_eos": True}
    return fetch(url, "completions", body)["choices"][0]


def logprob_distance(ours: dict[str, float], theirs: dict[str, float]) -> float:
    """Of two lists of the likeliest tokens. One that a list lacks is at most as likely as its last."""
    lowest = min(ours.values()), min(theirs.values())
    return max(abs(ours.get(token, lowest[0]) - theirs.get(token, lowest[1])) for token in ours | theirs)


def wait_until_unpinned(url: str) -> None:
    """A reply may end before its workers' statuses arrive. The wait is too short for a lease to expire in it."""
    deadline = time.monotonic() + 3
    while any(pinned := [it["kv_blocks"]["pinned"] for it in fetch(url, "../cluster")["workers"]]):
        assert time.monotonic() < deadline, f"the workers still pin {pinned} blocks"
        time.sleep(0.1)


def _logprob_error(url: str, prompt: list[int], decoded: Any) -> float:
    """Compares the second token of `decoded` with the same one as the first that `url` computes."""
    ours = decoded["logprobs"]["top_logprobs"][1]
    theirs = _complete(url, prompt + decoded["token_ids"][:1], 1)["logprobs"]["top_logprobs"][0]
    shared = ours.keys() & theirs.keys()
    assert len(shared) >= 12, f"only {len(shared)} of the 20 likeliest tokens agree"
    return float(max(abs(ours[token] - theirs[token]) for token in shared))
