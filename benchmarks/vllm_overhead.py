"""What kvrelay costs in front of vLLM: `kvrelay serve --engine vllm --prefill 0` beside `vllm serve` of the same build.

    python -m kvrelay.benchmarks.vllm_overhead MODEL --vllm-python PATH

Both run on the CPU, with the same engine arguments and threads. They take turns on the same fresh random prompts, and
who goes first alternates, so that a machine whose speed drifts treats them alike.
"""

import argparse
import os
import random
import shlex
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from statistics import median, quantiles

import psutil

from kvrelay.benchmarks.harness.client.endpoint import fetch
from kvrelay.benchmarks.harness.load import Workload, random_prompts, run_burst
from kvrelay.benchmarks.harness.peer_server import serve_peer
from kvrelay.benchmarks.harness.server import Server, cpu_seconds, serve
from kvrelay.core.checkpoints import hub
from kvrelay.core.vllm.environment import check_vllm, find_python
from kvrelay.workers.vllm.launch.command import cpu_threads

_OURS, _BARE = "kvrelay", "vllm serve"
_ENGINE_FLAGS = ["--dtype", "float32", "--max-model-len", "4096", "--kv-cache-memory-bytes", str(2**30)]
_START_S = 1800
_IDLE_S = 10
_SPIN_S = 1.1  # vLLM's processes spin for a second after their last step, and would slow the other server.
_FIRST_TOKEN = Workload(1, 8, 1)  # A short prompt, so that the model's own noise does not hide what is added.


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="A hub name or a folder.")
    parser.add_argument("--vllm-python", help="The interpreter that has vLLM. Default: this one.")
    parser.add_argument("--vllm-args", default="--enforce-eager", help="For both. Default: %(default)s.")
    parser.add_argument("--streams", type=int, default=16)
    parser.add_argument("--input-tokens", type=int, default=256)
    parser.add_argument("--output-tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=12)
    parser.add_argument("--first-tokens", type=int, default=30, help="Single requests that time the first token.")
    args = parser.parse_args()
    if min(args.streams, args.input_tokens, args.output_tokens, args.rounds) < 1 or args.first_tokens < 2:
        parser.error("every count must be at least 1, and --first-tokens at least 2")
    return args


def _start(stack: ExitStack, args: argparse.Namespace, folder: str) -> dict[str, Server]:
    python, flags = find_python(args.vllm_python), [*_ENGINE_FLAGS, *shlex.split(args.vllm_args)]
    variables = {  # What a kvrelay worker gives its vLLM on a CPU.
        "OMP_NUM_THREADS": str(cpu_threads(psutil.cpu_count(logical=False) or 1, sharers=1)),
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        "GOMP_SPINCOUNT": "10000",
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
    }
    bare = [python, "-m", "vllm.entrypoints.cli.main", "serve", folder, "--host", "127.0.0.1", *flags]
    bare += ["--enable-prompt-tokens-details", "--disable-log-stats", "--disable-uvicorn-access-log"]
    ours = ["--engine", "vllm", "--vllm-python", python, "--device", "cpu", "--prefill", "0", *flags]
    return {
        _OURS: stack.enter_context(serve(folder, *ours, timeout_s=_START_S)),
        _BARE: stack.enter_context(serve_peer(_BARE, bare, variables, _START_S)),
    }


def _watched(servers: dict[str, Server]) -> dict[str, dict[str, psutil.Process]]:
    """By server, the processes that stand between the client and vLLM's scheduler."""
    cluster = fetch(servers[_OURS].url, "../cluster")
    adapter, frontend = (psutil.Process(cluster[kind][0]["pid"]) for kind in ("workers", "frontends"))
    return {
        _OURS: {"the adapter": adapter, "the child's front": adapter.children()[0], "our frontend": frontend},
        _BARE: {"vLLM's API server": psutil.Process(servers[_BARE].process.pid)},
    }


def _in_turn(servers: dict[str, Server], number: int) -> Iterator[tuple[str, Server]]:
    for name, server in list(servers.items())[:: -1 if number % 2 else 1]:
        time.sleep(_SPIN_S)
        yield name, server


def _throughput(servers: dict[str, Server], work: Workload, rounds: int, rng: random.Random, vocab_size: int) -> None:
    watched, seconds, cpu_s = _watched(servers), defaultdict(list), defaultdict[str, float](float)
    for number in range(rounds):
        prompts = random_prompts(rng, work.streams, work.input_tokens, vocab_size)
        for name, server in _in_turn(servers, number):
            before = {part: cpu_seconds([process]) for part, process in watched[name].items()}
            seconds[name].append(run_burst(server.url, work, prompts).seconds)
            for part, process in watched[name].items():
                cpu_s[part] += cpu_seconds([process]) - before[part]
        rates = ", ".join(f"{name} {work.rate(seconds[name][-1]):.1f}" for name in servers)
        print(f"Round {number + 1}, tokens/s: {rates}", flush=True)
    shares = [bare / ours for ours, bare in zip(seconds[_OURS], seconds[_BARE], strict=True)]
    rates = ", ".join(f"{name} {work.rate(sum(seconds[name]) / rounds):.1f}" for name in servers)
    share = sum(seconds[_BARE]) / sum(seconds[_OURS])
    print(f"{work}, tokens/s: {rates}. That is {share:.1%}, and by round {min(shares):.1%} to {max(shares):.1%}.")
    tokens = rounds * work.streams * work.output_tokens
    for name, parts in watched.items():
        for part, process in parts.items():
            at_rest = cpu_seconds([process])
            time.sleep(_IDLE_S)
            idle_s = (cpu_seconds([process]) - at_rest) / _IDLE_S * sum(seconds[name])
            whole, idle = (used_s / tokens * 1e6 for used_s in (cpu_s[part], idle_s))
            print(f"CPU time a token in {part}: {whole:.0f} us, of which it would use {idle:.0f} us when idle.")


def _first_tokens(servers: dict[str, Server], count: int, rng: random.Random, vocab_size: int) -> None:
    times = defaultdict(list)
    for number, prompt in enumerate(random_prompts(rng, count, _FIRST_TOKEN.input_tokens, vocab_size)):
        for name, server in _in_turn(servers, number):
            (reply,) = run_burst(server.url, _FIRST_TOKEN, [prompt]).replies
            times[name].append((reply.token_times()[0] - reply.sent_at) * 1000)
    low, middle, high = quantiles(ours - bare for ours, bare in zip(times[_OURS], times[_BARE], strict=True))
    medians = ", ".join(f"{name} {median(times[name]):.1f} ms" for name in servers)
    print(f"First token: {medians}. kvrelay adds {middle:+.1f} ms (quartiles {low:+.1f} and {high:+.1f}).")


def main() -> None:
    args = _arguments()
    version = check_vllm(args.vllm_python, needs_nixl=True)
    hub.fetch_weights(checkpoint := hub.fetch_checkpoint(args.model))
    rng, vocab_size = random.Random(0), checkpoint.text_config["vocab_size"]
    print(f"vLLM {version}, {args.model} in float32, {os.cpu_count()} CPU cores", flush=True)
    with ExitStack() as stack:
        servers, warm_up = _start(stack, args, str(checkpoint.path)), Workload(args.streams, 32, 4)
        for server in servers.values():
            run_burst(server.url, warm_up, random_prompts(rng, warm_up.streams, warm_up.input_tokens, vocab_size))
        work = Workload(args.streams, args.input_tokens, args.output_tokens)
        _throughput(servers, work, args.rounds, rng, vocab_size)
        _first_tokens(servers, args.first_tokens, rng, vocab_size)


if __name__ == "__main__":
    main()
