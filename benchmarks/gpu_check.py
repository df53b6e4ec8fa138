"""Checks the GPU path on one card, offline, with random weights.

    python -m kvrelay.benchmarks.gpu_check

It needs about 60 GiB of GPU memory. `--rehearse` runs the same steps on the CPU with a tiny model and
Triton's interpreter, which tests this script and says nothing about a GPU.
"""

import argparse
import multiprocessing
import os
import random
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import httpx
import psutil

from kvrelay.benchmarks.load import random_prompts, run_burst
from kvrelay.benchmarks.random_model import LLAMA_8B, TINY_LLAMA, write_checkpoint
from kvrelay.benchmarks.server import serve


@dataclass(frozen=True, slots=True)
class Setup:
    device: str
    dtype: str
    config: dict[str, Any]
    handoff_tokens: int
    bursts: list[tuple[int, int, int]]  # Streams, tokens in, tokens out.


_TOTAL_S, _EACH_S = 460, 200
_GPU = Setup("cuda", "bfloat16", LLAMA_8B, 4096, [(1, 256, 256), (64, 1024, 128), (256, 1024, 128)])
_REHEARSAL = Setup("cpu", "float16", TINY_LLAMA, 256, [(4, 32, 8)])


def check_kernels(setup: Setup, _: Path) -> str:
    import torch

    from kvrelay.workers.kernels.cases import CASES, check_case
    from kvrelay.workers.kernels.cuda import TritonKernels

    on_gpu = setup.device == "cuda"
    names = list(CASES) if on_gpu else ["odd sizes"]
    for name in names:
        for multiprocessors in (1, 132) if on_gpu else (1,):  # Decode without and with split keys.
            check_case(
                TritonKernels(multiprocessors), CASES[name], torch.device(setup.device), getattr(torch, setup.dtype)
            )
    return f"equal to the reference: {'; '.join(names)}"


def check_graphs(setup: Setup, folder: Path) -> str:
    """Starts a worker with four of the model's layers, and runs each decode step from a graph and eagerly."""
    import torch

    from kvrelay.core.checkpoint import Checkpoint
    from kvrelay.core.config import ServeConfig
    from kvrelay.workers.runner import Runner
    from kvrelay.workers.sequence import Chunk
    from kvrelay.workers.trials import made_up_sequences
    from kvrelay.workers.worker import Worker

    checkpoint = Checkpoint.from_folder(write_checkpoint(folder / "short", setup.config | {"num_hidden_layers": 4}))
    flags = {"model": "short", "device": setup.device, "load_format": "dummy", "prefill": 0, "max_num_seqs": 96}
    worker = Worker(ServeConfig.model_validate(flags), checkpoint)
    worker.load()
    worker.start(4096, "127.0.0.1", b"secret")
    runner, on_gpu = worker.runner, setup.device == "cuda"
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
        error = ((graphed - expected).norm(dim=1) / expected.norm(dim=1)).max().item()
        assert error < 0.05, f"with {count} sequences, graph and eager logits differ by {error:.3f}"
        worst = max(worst, error)
    return f"logits within {worst:.4f} of eager, and no host sync in a step" if on_gpu else "no graphs on a CPU"


def check_handoff(setup: Setup, folder: Path) -> str:
    # One step for the whole prompt, so that no read overlaps the prefill and transfer_ms covers them all.
    flags = ["--disagg", "always", "--transfer", "nixl", "--max-num-batched-tokens", str(setup.handoff_tokens)]
    with serve(str(folder / "model"), *_flags(setup), *flags, env=_one_card()) as server:
        prompts = random_prompts(random.Random(0), 4, setup.handoff_tokens, setup.config["vocab_size"])
        reports = [run_burst(server.url, [prompt], 8).replies[0].report for prompt in prompts]
        for report in reports:
            assert (report["transport"], report["transferred_tokens"]) == ("nixl", setup.handoff_tokens), report
        error = _logprob_error(server.url, prompts[0][::-1])
        assert error < 0.1, f"logprobs from transferred and from computed KV differ by {error:.3f}"
        workers = httpx.get(f"{server.url}/cluster", trust_env=False).json()["workers"]
        assert not any(worker["kv_blocks"]["pinned"] for worker in workers), workers
    config = setup.config
    head_dim = config["hidden_size"] // config["num_attention_heads"]
    size = setup.handoff_tokens * config["num_hidden_layers"] * config["num_key_value_heads"] * head_dim * 2 * 2
    milliseconds = sorted(report["transfer_ms"] for report in reports[1:])[1]  # The first one also connects.
    rate = size / milliseconds / 1e6
    # Not a speed target. UCX's silent fallback through the host runs at about 0.5 GB/s.
    assert rate > 10 or setup.device != "cuda", f"{rate:.1f} GB/s: the hand-off is not a copy on the device"
    return (
        f"{size / 2**20:.1f} MiB in {milliseconds} ms with its confirmation, {rate:.1f} GB/s "
        f"(a copy within one device); logprobs within {error:.3f} of the prefill worker's"
    )


def check_speed(setup: Setup, folder: Path) -> str:
    rng, rates = random.Random(1), []
    with serve(str(folder / "model"), *_flags(setup), "--prefill", "0", env=_one_card()) as server:
        run_burst(server.url, [[1, 2, 3]], 4)
        for streams, tokens_in, tokens_out in setup.bursts:
            prompts = random_prompts(rng, streams, tokens_in, setup.config["vocab_size"])
            rate = run_burst(server.url, prompts, tokens_out).tokens_per_s
            rates.append(f"{rate:,.0f} tokens/s at {streams} x ({tokens_in} in, {tokens_out} out)")
        return f"{'; '.join(rates)}; ready in {server.startup_s:.0f} s"


def _logprob_error(url: str, prompt: list[int]) -> float:
    """Compares a second token, decoded from transferred KV, with the same one as a prefill worker's first."""

    def complete(ids: list[int], tokens: int) -> Any:
        body = {"prompt": ids, "max_tokens": tokens, "temperature": 0, "logprobs": 20, "return_token_ids": True}
        reply = httpx.post(f"{url}/v1/completions", json=body | {"ignore_eos": True}, timeout=60, trust_env=False)
        return reply.raise_for_status().json()["choices"][0]

    decoded = complete(prompt, 2)
    ours = decoded["logprobs"]["top_logprobs"][1]
    theirs = complete(prompt + decoded["token_ids"][:1], 1)["logprobs"]["top_logprobs"][0]
    shared = ours.keys() & theirs.keys()
    assert len(shared) >= 12, f"only {len(shared)} of the 20 likeliest tokens agree"
    return float(max(abs(ours[token] - theirs[token]) for token in shared))


def _flags(setup: Setup) -> list[str]:
    return ["--load-format", "dummy", "--device", setup.device, "--dtype", setup.dtype]


def _one_card() -> dict[str, str]:
    return os.environ | {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]}


def _run(name: str, check: Callable[[], str], seconds: float) -> bool:
    """Each check gets a process, so that it finds the GPU empty and a fault or a hang in one spares the others."""
    started = time.monotonic()
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        process = psutil.Process(pool.submit(os.getpid).result())
        try:
            verdict, detail = "ok", pool.submit(check).result(seconds)
        except TimeoutError:
            verdict, detail = "FAILED", f"it did not end within {seconds:.0f} s"
            for hung in [*process.children(recursive=True), process]:
                with suppress(psutil.Error):
                    hung.kill()
        except Exception as error:
            traceback.print_exception(error)
            verdict, detail = "FAILED", repr(error)[:300]
    print(f"{verdict:6} {name} ({time.monotonic() - started:.0f} s): {detail}", flush=True)
    return verdict == "ok"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    checks = {"kernels": check_kernels, "graphs": check_graphs, "hand-off": check_handoff, "speed": check_speed}
    parser.add_argument("--only", nargs="+", choices=checks, default=list(checks))
    parser.add_argument("--rehearse", action="store_true")
    args = parser.parse_args()
    os.environ["TRITON_INTERPRET"] = str(int(args.rehearse))
    setup = _REHEARSAL if args.rehearse else _GPU
    if args.rehearse:
        print("A rehearsal on the CPU. No GPU is checked.")
    else:
        import torch

        if not torch.cuda.device_count():
            sys.exit("error: torch finds no GPU. Use --rehearse to try the script on the CPU.")
    with tempfile.TemporaryDirectory() as name:
        write_checkpoint(Path(name, "model"), setup.config)
        deadline, passed = time.monotonic() + _TOTAL_S, []
        for check in args.only:
            seconds = min(_EACH_S, deadline - time.monotonic())
            passed.append(_run(check, partial(checks[check], setup, Path(name)), seconds))
    sys.exit(0 if all(passed) else 1)


if __name__ == "__main__":
    main()
