"""What tenants do to each other, through HTTP, on the simulated engine with two frontends.

    python -m kvrelay.benchmarks.tenants MODEL [SERVE FLAGS]

First a short request is timed alone, and beside another tenant's long ones. Then two tenants with weights 3 and 1 both
keep more requests open than the cluster can run. "One tenant" sends the same load with one key, which is first come,
first served. Further flags, such as `--prefill 0 --decode 2`, go to `kvrelay serve`.
"""

import argparse
import asyncio
import random
import tempfile
import time
from collections.abc import Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from pathlib import Path

from rich.console import Console
from rich.table import Table

from kvrelay.benchmarks.harness.client.endpoint import Endpoint
from kvrelay.benchmarks.harness.client.stream import Recording
from kvrelay.benchmarks.harness.load import completion, random_prompts, stream
from kvrelay.benchmarks.harness.server import serve
from kvrelay.benchmarks.records.results import percentile

_TENANTS = """\
version: 1
tenants:
  a: {keys: [a]}
  b: {keys: [b]}
  heavy: {keys: [heavy], weight: 3}
  chat: {keys: [chat], priority: interactive}
"""
_STEP_TOKENS, _TOKEN_MS, _PREFILL_TOKENS_PER_S = 8192, 10, 40_000  # The simulated engine's defaults.
_STEP_MS = _TOKEN_MS + 1000 * _STEP_TOKENS / _PREFILL_TOKENS_PER_S
_MAX_RUNNING = 64
_VOCABULARY = 1000
_SETTLING_S = 8


@dataclass(slots=True)
class Load:
    key: str
    streams: int
    prompt_tokens: int
    output_tokens: int
    pause_s: float = 0.0  # The longest, between a stream's requests.
    tokens: int = 0  # These three are of the requests that ended in the measured time.
    first_token_ms: list[float] = field(default_factory=list)
    whole_ms: list[float] = field(default_factory=list)


async def run(url: str, loads: Sequence[Load], seconds: float, settling_s: float = _SETTLING_S) -> None:
    """Lengths vary by up to an eighth, so that requests do not end in waves."""
    rng, start = random.Random(), time.perf_counter() + settling_s

    async def follow(endpoint: Endpoint, load: Load) -> None:
        while True:
            await asyncio.sleep(rng.uniform(0, load.pause_s))
            length, output = (round(it * rng.uniform(0.875, 1.125)) for it in (load.prompt_tokens, load.output_tokens))
            [prompt] = random_prompts(rng, 1, length, _VOCABULARY)
            await stream(endpoint, reply := Recording(), completion(prompt, output))
            if (times := reply.token_times())[-1] > start:
                load.tokens += length + output
                load.first_token_ms.append(1000 * (times[0] - reply.sent_at))
                load.whole_ms.append(1000 * (times[-1] - reply.sent_at))

    async with AsyncExitStack() as stack:
        endpoints = [await stack.enter_async_context(Endpoint.at(url, key=it.key)) for it in loads]
        async with asyncio.TaskGroup() as group:
            pairs = zip(endpoints, loads, strict=True)
            tasks = [group.create_task(follow(endpoint, load)) for endpoint, load in pairs for _ in range(load.streams)]
            await asyncio.sleep(settling_s + seconds)
            for task in tasks:
                task.cancel()
    await asyncio.sleep(1)  # For the workers to empty.


def isolation(url: str, seconds: float) -> Table:
    columns = "Requests", "First token, p90", "Full steps more", "Last token, p90", "Long requests' tokens/s"
    table = Table("A short request", *columns)
    alone_ms = 0.0
    for name, key in {"alone": "", "one tenant": "a", "another tenant": "b", "a better class": "chat"}.items():
        long, short = Load("a", 60 if key else 0, 7000, 16), Load(key or "b", 1, 32, 8, pause_s=0.3)
        asyncio.run(run(url, [long, short], seconds) if key else run(url, [short], seconds / 4, 1))
        first_ms, whole_ms = (percentile(it, 0.9) for it in (short.first_token_ms, short.whole_ms))
        alone_ms = alone_ms or first_ms
        figures = f"{first_ms:.0f} ms", f"{(first_ms - alone_ms) / _STEP_MS:.1f}", f"{whole_ms:.0f} ms"
        table.add_row(name, str(len(short.whole_ms)), *figures, f"{long.tokens / seconds:,.0f}")
    return table


def shares(url: str, seconds: float) -> Table:
    table = Table("Each keeps open", "Tokens/s, weight 3", "Weight 1", "Ratio", "One tenant", "Both over that")
    for streams, prompt, output in ((60, 7000, 2), (2 * _MAX_RUNNING, 200, 100)):
        heavy, light = Load("heavy", streams, prompt, output), Load("b", streams, prompt, output)
        asyncio.run(run(url, [heavy, light], seconds))
        asyncio.run(run(url, [alike := Load("a", 2 * streams, prompt, output)], seconds))
        first, second, alone = (f"{it.tokens / seconds:,.0f}" for it in (heavy, light, alike))
        ratio, total = f"{heavy.tokens / light.tokens:.2f}", f"{(heavy.tokens + light.tokens) / alike.tokens:.3f}"
        table.add_row(f"{streams} of {prompt} in, {output} out", first, second, ratio, alone, total)
    return table


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="Its weights are not read.")
    parser.add_argument("--seconds", type=int, choices=range(20, 3600), default=30, metavar="N", help="Of each run.")
    args, more = parser.parse_known_args()
    flags = f"--engine sim --frontends 2 --max-num-seqs {_MAX_RUNNING} --kv-blocks 32768"
    console = Console(markup=False, highlight=False, width=130)
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "tenants.yaml")).write_text(_TENANTS)
        with serve(args.model, *flags.split(), "--tenants-file", str(file), *more) as server:
            console.print(f"{flags} {' '.join(more)}. A full step takes {_STEP_MS:.0f} ms at the default speeds.")
            console.print(isolation(server.url, args.seconds))
            console.print(shares(server.url, args.seconds))


if __name__ == "__main__":
    main()
