"""What tracing adds to a frontend's CPU time for a short request.

    python -m kvrelay.benchmarks.frontend_cpu.traces

Each case is a cluster of its own, and they take turns in each round. The collector only counts what it gets.
"""

import argparse
import asyncio
import os
import random
import signal
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from statistics import median, quantiles

from rich.console import Console
from rich.table import Table

from kvrelay.benchmarks.frontend_cpu import load, systems
from kvrelay.benchmarks.frontend_cpu.load import Prose, Workload
from kvrelay.benchmarks.frontend_cpu.systems import System
from kvrelay.benchmarks.harness.server import cpu_seconds
from kvrelay.core.checkpoints.hub import fetch_checkpoint
from kvrelay.core.ports import bind
from kvrelay.core.tokenizer import Tokenizer

_WORKLOAD = Workload("short", 0, streams=16, requests=32, input_tokens=64, output_tokens=2)
_REQUESTS = _WORKLOAD.streams * _WORKLOAD.requests
_WARM_UP_ROUNDS = 6  # These fill the queue for a collector that fails.
_LAST_BATCH_S = 1.2
_TENTH = {"OTEL_TRACES_SAMPLER": "parentbased_traceidratio", "OTEL_TRACES_SAMPLER_ARG": "0.1"}


@dataclass(slots=True)
class _Case:
    name: str
    system: System
    traces: list[int]  # In each call to its collector.
    loop_thread: int = 0
    # By round, for a request.
    all_ms: list[float] = field(default_factory=list)
    loop_ms: list[float] = field(default_factory=list)
    wall_ms: list[float] = field(default_factory=list)

    def run(self, bodies: list[list[bytes]]) -> None:
        threads, cpu_s = self._thread_seconds(), cpu_seconds(self.system.processes)
        counts = asyncio.run(load.run(self.system, bodies, _WORKLOAD.output_tokens))
        time.sleep(_LAST_BATCH_S)
        self.all_ms.append((cpu_seconds(self.system.processes) - cpu_s) * 1000 / _REQUESTS)
        spent = {thread: seconds - threads.get(thread, 0) for thread, seconds in self._thread_seconds().items()}
        self.loop_thread = self.loop_thread or max(spent, key=spent.__getitem__)
        self.loop_ms.append(spent[self.loop_thread] * 1000 / _REQUESTS)
        self.wall_ms.append(counts.wall_s * 1000 / _REQUESTS)

    def _thread_seconds(self) -> dict[int, float]:
        return {it.id: it.user_time + it.system_time for it in self.system.processes[0].threads()}


@contextmanager
def _collector(traces: list[int]) -> Iterator[int]:
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            traces.append(self.rfile.read(int(self.headers["content-length"])).count(b"kvrelay.request.id"))
            self.send_response_only(200)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server.server_port
        finally:
            server.shutdown()


def _added(values: list[float], off: list[float]) -> str:
    """Each round is compared with the same round of the first case."""
    values, off = values[_WARM_UP_ROUNDS:], off[_WARM_UP_ROUNDS:]
    low, middle, high = quantiles([value - base for value, base in zip(values, off, strict=True)])
    return f"{median(values):.2f}  {middle:+.2f} ({low:+.2f} to {high:+.2f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="Its weights are not read.")
    parser.add_argument("--rounds", type=int, choices=range(2, 1000), default=30, metavar="N")
    args = parser.parse_args()

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the servers are stopped too.
    model = fetch_checkpoint(args.model).path
    write, rounds = Prose(Tokenizer(model)).write, _WARM_UP_ROUNDS + args.rounds
    with ExitStack() as stack:
        cases: list[_Case] = []
        (dead := stack.enter_context(socket.socket())).bind(("127.0.0.1", 0))
        failing = {"dead collector": dead, "hanging collector": stack.enter_context(bind("127.0.0.1", 0))}
        for name in "off", "off, to show the noise", "on", "a tenth sampled", *failing:
            traces: list[int] = []
            port = failing[name].getsockname()[1] if name in failing else stack.enter_context(_collector(traces))
            flags = [] if name.startswith("off") else ["--otlp-traces-endpoint", f"http://127.0.0.1:{port}"]
            env = os.environ | (_TENTH if "tenth" in name else {})
            cases.append(_Case(name, stack.enter_context(systems.kvrelay(model, 0, more=flags, env=env)), traces))
        for _ in range(rounds):
            bodies = _WORKLOAD.bodies(write)
            for case in random.sample(cases, len(cases)):
                case.run(bodies)
    table = Table("Tracing", "CPU", "CPU of the event loop", "Wall time", "Traces that arrived")
    for case in cases:
        cells = (_added(getattr(case, it), getattr(cases[0], it)) for it in ("all_ms", "loop_ms", "wall_ms"))
        table.add_row(case.name, *cells, f"{sum(case.traces) / (rounds * _REQUESTS):.1%}")
    console = Console(markup=False, highlight=False, width=150)
    console.print(f"{os.cpu_count()} cores, {args.rounds} rounds, load {os.getloadavg()[1]:.1f}.")
    console.print("ms a request: the median, and what it adds, with the quartiles of that.", table)


if __name__ == "__main__":
    main()
