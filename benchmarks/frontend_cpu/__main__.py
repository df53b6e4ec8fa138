"""What a frontend spends on a token and on a request, through its HTTP endpoint.

    python -m kvrelay.benchmarks.frontend_cpu [--dynamo PYTHON] [--serve] [--tenants]

With --dynamo, Dynamo's frontend gets the same requests from the same client, and the two take turns in each round.
With --serve, so does kvrelay behind Ray Serve, whose figures include HAProxy and its manager.
With --tenants, so does kvrelay with a tenants file and the access log.
Dynamo and Serve listen on every interface, so run those in a network namespace that has only loopback.
"""

import argparse
import asyncio
import os
import signal
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median

from rich.console import Console
from rich.table import Table

from kvrelay.benchmarks.frontend_cpu import load, systems
from kvrelay.benchmarks.frontend_cpu.load import Counts, Excerpts, Prose, Workload
from kvrelay.benchmarks.frontend_cpu.systems import System
from kvrelay.benchmarks.harness.client.endpoint import allow_many_sockets
from kvrelay.core.checkpoints.hub import fetch_checkpoint
from kvrelay.core.tokenizer import Tokenizer

Write = Callable[[int], str]  # A fresh text of that many tokens.

_PACE_MS = 25
_OPEN_STREAMS = 1000
_OPEN_PACE_MS = 100  # At a pace that a small machine cannot follow, the backlog would be measured, not the streams.
_WORKLOADS = [
    Workload("flat-out", 0, streams=64, requests=1, input_tokens=64, output_tokens=512),
    Workload("short", 0, streams=16, requests=24, input_tokens=64, output_tokens=2),
    Workload("long", 0, streams=4, requests=16, input_tokens=4096, output_tokens=2),
    Workload("conversation", 0, streams=4, requests=16, input_tokens=4096, output_tokens=2, turn_tokens=128),
    Workload("paced", _PACE_MS, streams=64, requests=1, input_tokens=64, output_tokens=200),
]


def _measure(running: list[System], workload: Workload, write: Write, rounds: int) -> dict[str, list[Counts]]:
    counts: dict[str, list[Counts]] = {system.name: [] for system in running}
    warm_up = replace(workload, requests=min(workload.requests, 4), output_tokens=min(workload.output_tokens, 32))
    for number, work in enumerate([warm_up, *[workload] * rounds]):
        bodies = work.bodies(write)
        for system in running[:: 1 if number % 2 else -1]:
            counts[system.name].append(asyncio.run(load.run(system, bodies, work.output_tokens)))
    return {name: measured[1:] for name, measured in counts.items()}


def _cells(workload: Workload, counts: list[Counts]) -> list[str]:
    def middle(figure: Callable[[Counts], float], digits: int = 0) -> str:
        return f"{median(map(figure, counts)):,.{digits}f}"

    by_token = workload.output_tokens > workload.input_tokens
    costs = sorted(it.cpu_s * (1e6 / it.tokens if by_token else 1e3 / it.requests) for it in counts)
    digits, unit = (1, "µs a token") if by_token else (2, "ms a request")
    return [
        f"{median(costs):.{digits}f} {unit}",
        f"{costs[0]:.{digits}f} to {costs[-1]:.{digits}f}",
        middle(lambda it: it.prompt_tokens / it.requests),
        middle(lambda it: it.tokens / it.chunks, 2),
        middle(lambda it: it.tokens / it.wall_s),
    ]


def _compare(running: list[System], workloads: list[Workload], write: Write, rounds: int) -> Table:
    table = Table("Work", "Frontend", "CPU, median", "Range", "Tokens in", "Tokens a chunk", "Tokens/s out", "Load")
    for workload in workloads:
        for name, counts in _measure(running, workload, write, rounds).items():
            table.add_row(workload.name, name, *_cells(workload, counts), f"{os.getloadavg()[0]:.1f}")
        table.add_section()
    return table


def main() -> None:
    names = [*(workload.name for workload in _WORKLOADS), "memory"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="Its weights are not read.")
    parser.add_argument("--dynamo", metavar="PYTHON", help="An interpreter that has ai-dynamo.")
    parser.add_argument("--serve", action="store_true", help="Also measure kvrelay behind Ray Serve.")
    parser.add_argument("--tenants", action="store_true", help="Also measure it with tenants and the access log.")
    parser.add_argument("--text", type=Path, help="A file of some 6 MB to take prompts from, and not random words.")
    parser.add_argument("--rounds", type=int, choices=range(1, 100), default=3, metavar="N")
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    args = parser.parse_args()

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the servers are stopped too.
    allow_many_sockets()
    model = fetch_checkpoint(args.model).path
    tokenizer = Tokenizer(model)
    write = (Excerpts(tokenizer, args.text.read_text(errors="replace")) if args.text else Prose(tokenizer)).write
    console = Console(markup=False, highlight=False, width=130)
    console.print(f"{args.model}, {os.cpu_count()} cores, {args.rounds} rounds. Load is the machine's, over a minute.")
    for token_ms in (0, _PACE_MS, _OPEN_PACE_MS):
        workloads = [it for it in _WORKLOADS if it.token_ms == token_ms and it.name in args.only]
        with_memory = token_ms == _OPEN_PACE_MS and "memory" in args.only
        if not (workloads or with_memory):
            continue
        with ExitStack() as stack:
            running = [stack.enter_context(systems.kvrelay(model, token_ms))]
            if args.serve:
                running.append(stack.enter_context(systems.kvrelay(model, token_ms, "serve")))
            if args.tenants:
                running.append(stack.enter_context(systems.with_tenants(model, token_ms)))
            if args.dynamo:
                running.append(stack.enter_context(systems.dynamo(args.dynamo, model, token_ms)))
            if workloads:
                console.print(_compare(running, workloads, write, args.rounds))
            for system in running if with_memory else ():
                size = asyncio.run(load.peak_bytes(system, _OPEN_STREAMS, partial(write, 64)))
                console.print(f"{system.name}: {size / 1e6:.0f} MB resident with {_OPEN_STREAMS} open streams")


if __name__ == "__main__":
    main()
