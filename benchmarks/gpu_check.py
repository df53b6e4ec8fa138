"""Checks the GPU path on one card, offline, with random weights.

    python -m kvrelay.benchmarks.gpu_check

It needs about 60 GiB of GPU memory. With a second card it also splits a worker between the two.
`--rehearse` runs the same steps on the CPU with a tiny model and Triton's interpreter, which tests this
script and says nothing about a GPU.
"""

import random
from collections.abc import Callable
from statistics import median
from typing import Any

import httpx

from kvrelay.benchmarks.gpu_steps import Setup, command
from kvrelay.benchmarks.load import Workload, random_prompts
from kvrelay.benchmarks.random_model import MIXTURE_30B, TINY_MIXTURE
from kvrelay.benchmarks.server import serve


def check_kernels(setup: Setup) -> str:
    import torch

    from kvrelay.workers.kernels.cases import CASES, check_case
    from kvrelay.workers.kernels.cuda.kernels import TritonKernels

    on_gpu = setup.on_gpu
    names = list(CASES) if on_gpu else ["odd sizes"]
    for name in names:
        device = torch.device(setup.device)
        check_case(TritonKernels.for_device(device), CASES[name], device, getattr(torch, setup.dtype), graphs=True)
    return f"equal to the reference: {'; '.join(names)}"


def check_experts(setup: Setup) -> str:
    """The grouped kernel beside its reference, and then in a worker's self-check and graphs."""
    import torch

    from kvrelay.workers.kernels.checked import CheckedKernels
    from kvrelay.workers.kernels.cuda.kernels import TritonKernels
    from kvrelay.workers.kernels.mixture_cases import MIXTURE_CASES, run_mixture_case

    for case in MIXTURE_CASES.values():
        run_mixture_case(
            CheckedKernels(TritonKernels.for_device(torch.device(setup.device))),
            case,
            torch.device(setup.device),
            getattr(torch, setup.dtype),
        )
    graphs = check_graphs(setup, MIXTURE_30B if setup.on_gpu else TINY_MIXTURE)
    return f"equal to the reference: {'; '.join(MIXTURE_CASES)}; {graphs}"


def check_graphs(setup: Setup, mixture: dict[str, Any] | None = None) -> str:
    """Starts a worker with four of the model's layers, and runs each decode step from a graph and eagerly."""
    import torch

    from kvrelay.workers.runner import Runner
    from kvrelay.workers.sequence import Chunk
    from kvrelay.workers.trials import made_up_sequences

    changes = {"num_hidden_layers": 4} | (mixture or {})
    runner, on_gpu = setup.start_worker(changes, max_num_seqs=96).runner, setup.on_gpu
    assert runner.graphs or not on_gpu, "no graphs were captured"
    eager, worst = Runner(runner.model, runner.pool), 0.0
    for count in (1, 3, 20, 96) if on_gpu else (3,):
        sequences = made_up_sequences([2 + (37 * index + 300) % 400 for index in range(count)], runner)
        prefill = sorted((Chunk(s, 0, len(s.tokens) - 1, True) for s in sequences), key=lambda chunk: chunk.end)
        decode = [Chunk(s, len(s.tokens) - 1, len(s.tokens), True) for s in sequences]
        if on_gpu:
            torch.cuda.set_sync_debug_mode("error")
        for step in (prefill, decode):
            runner.launch(step)  # Raises if anything in it waits for the GPU.
        if on_gpu:
            torch.cuda.set_sync_debug_mode("default")
        graphed, expected = runner.logits(decode).float().clone(), eager.logits(decode).float()
        errors = (graphed - expected).norm(dim=1) / expected.norm(dim=1)
        error = (errors.median() if mixture else errors.max()).item()  # One rounding can pick another expert.
        assert error < 0.05, f"with {count} sequences, graph and eager logits differ by {error:.3f}"
        worst = max(worst, error)
    return f"logits within {worst:.4f} of eager, and no host sync in a step" if on_gpu else "no graphs on a CPU"


def check_handoff(setup: Setup) -> str:
    tokens = setup.long_prompt_tokens
    with setup.serve_hand_off() as server:
        reports = [burst.replies[0].last("kvrelay") for burst in setup.bursts(server, Workload(1, tokens, 8), 4)]
        for report in reports:
            assert (report["transport"], report["transferred_tokens"]) == ("nixl", tokens), report
        (prompt,) = random_prompts(random.Random(0), 1, tokens, setup.config["vocab_size"])
        error = _logprob_error(server.url, prompt, _complete(server.url, prompt, 2))
        assert error < 0.1, f"logprobs from transferred and from computed KV differ by {error:.3f}"
        workers = httpx.get(f"{server.url}/cluster", trust_env=False).json()["workers"]
        assert not any(worker["kv_blocks"]["pinned"] for worker in workers), workers
    size = setup.long_prompt_kv_bytes
    milliseconds = median(report["transfer_ms"] for report in reports[1:])  # The first one also connects.
    rate = size / milliseconds / 1e6
    # Not a speed target. UCX's silent fallback through the host runs at about 0.5 GB/s.
    assert rate > 10 or not setup.on_gpu, f"{rate:.1f} GB/s: the hand-off is not a copy on the device"
    return (
        f"{size / 2**20:.1f} MiB in {milliseconds} ms with its confirmation, {rate:.1f} GB/s "
        f"(a copy within one device); logprobs within {error:.3f} of the prefill worker's"
    )


def check_ranks(setup: Setup) -> str:
    """A worker of two ranks against a worker of one. On a single card, only what NCCL can show there."""
    import torch

    if setup.on_gpu and torch.cuda.device_count() < 2:
        return _check_nccl_alone()
    (prompt,) = random_prompts(random.Random(0), 1, 200, setup.config["vocab_size"])
    flags = f"--load-format dummy --device {setup.device} --dtype {setup.dtype} --prefill 0 --kv-blocks 1024".split()
    with serve(str(setup.folder), *flags, "--tensor-parallel-size", "2") as server:
        decoded = _complete(server.url, prompt, 2)
    with serve(str(setup.folder), *flags) as server:
        error = _logprob_error(server.url, prompt, decoded)
    # Over 32 random layers in bfloat16, rounding alone reaches about 0.3. A wrong shard shares no likely tokens.
    assert error < 0.5, f"logprobs from two ranks and from one differ by {error:.3f}"
    return f"a decode step on two ranks has logprobs within {error:.3f} of one rank's"


def _check_nccl_alone() -> str:
    import torch

    from kvrelay.workers.group.collectives import Collectives
    from kvrelay.workers.group.store import GroupStore
    from kvrelay.workers.models.shard import WHOLE

    x = torch.zeros(2, 8, device="cuda")
    ranks, graph = Collectives(GroupStore(lambda _: None), WHOLE, x.device, "127.0.0.1"), torch.cuda.CUDAGraph()
    ranks.join_columns(x, 8)
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        joined = ranks.join_columns(ranks.sum(x), 8)
    x.fill_(3)
    graph.replay()
    assert joined.eq(3).all(), joined
    return "one card, so nothing is split: NCCL starts, and a graph holds the collectives of a single rank"


def _complete(url: str, ids: list[int], tokens: int) -> Any:
    body = {"prompt": ids, "max_tokens": tokens, "temperature": 0, "logprobs": 20, "return_token_ids": True}
    reply = httpx.post(f"{url}/v1/completions", json=body | {"ignore_eos": True}, timeout=60, trust_env=False)
    return reply.raise_for_status().json()["choices"][0]


def _logprob_error(url: str, prompt: list[int], decoded: Any) -> float:
    """Compares the second token of `decoded` with the same one as the first that `url` computes."""
    ours = decoded["logprobs"]["top_logprobs"][1]
    theirs = _complete(url, prompt + decoded["token_ids"][:1], 1)["logprobs"]["top_logprobs"][0]
    shared = ours.keys() & theirs.keys()
    assert len(shared) >= 12, f"only {len(shared)} of the 20 likeliest tokens agree"
    return float(max(abs(ours[token] - theirs[token]) for token in shared))


def main() -> None:
    checks: dict[str, Callable[[Setup], str]] = {
        "kernels": check_kernels,
        "graphs": check_graphs,
        "experts": check_experts,
        "hand-off": check_handoff,
        "ranks": check_ranks,
    }
    with command(__doc__, list(checks)) as (steps, picked):
        for name in picked:
            steps.run(name, checks[name])


if __name__ == "__main__":
    main()
