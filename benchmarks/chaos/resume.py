"""How long a stream stands still when its worker is killed and another is at hand, beside the time to recompute it.

python -m kvrelay.benchmarks.chaos.resume MODEL [flags of serve]
"""

import argparse
import asyncio
import random
import sys
import time
from itertools import pairwise

import psutil

from kvrelay.benchmarks.harness.client.endpoint import Endpoint
from kvrelay.benchmarks.harness.client.stream import Reply
from kvrelay.benchmarks.harness.load import completion, stream
from kvrelay.benchmarks.harness.server import serve

_PROMPT_TOKENS = 256
_KILL_AT_TOKEN = 32
_ALLOWANCE_S = 1.0


async def _trial(endpoint: Endpoint, rng: random.Random) -> tuple[float, float, float]:
    """Seconds for the stream's longest pause, for a new prompt of its length, and for the worker's restart."""
    began = time.monotonic()
    await stream(endpoint, Reply(), completion(rng.choices(range(200), k=_PROMPT_TOKENS + _KILL_AT_TOKEN), 1))
    recompute_s = time.monotonic() - began

    reply, body = Reply(), completion(rng.choices(range(200), k=_PROMPT_TOKENS), 4 * _KILL_AT_TOKEN)
    streaming = asyncio.create_task(stream(endpoint, reply, body))
    while len(reply.token_times) < _KILL_AT_TOKEN and not streaming.done():
        await asyncio.wait([streaming], timeout=0.005)
    if busy := [worker for worker in (await endpoint.fetch("../cluster"))["workers"] if worker["running"]]:
        psutil.Process(busy[0]["pid"]).kill()
    killed_at = time.monotonic()
    await streaming
    if not reply.report or reply.report["migrations"] != 1:
        raise RuntimeError("The stream did not migrate exactly once.")
    while any(worker["state"] != "ready" for worker in (await endpoint.fetch("../cluster"))["workers"]):
        if time.monotonic() - killed_at > 600:
            raise RuntimeError("The worker did not come back.")
        await asyncio.sleep(0.2)
    return max(b - a for a, b in pairwise(reply.token_times)), recompute_s, time.monotonic() - killed_at


async def _count_late(url: str, trials: int) -> int:
    rng, late = random.Random(0), 0
    async with Endpoint.at(url) as endpoint:
        await stream(endpoint, Reply(), completion(rng.choices(range(200), k=_PROMPT_TOKENS), 1))  # A warm-up.
        print("pause s  recompute s  over s  worker back s")
        for _ in range(trials):
            pause_s, recompute_s, back_s = await _trial(endpoint, rng)
            late += pause_s > recompute_s + _ALLOWANCE_S
            print(f"{pause_s:7.2f}  {recompute_s:11.2f}  {pause_s - recompute_s:6.2f}  {back_s:13.1f}", flush=True)
    return late


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("model")
    parser.add_argument("--trials", type=int, default=5)
    options, flags = parser.parse_known_args()
    with serve(options.model, "--prefill", "0", "--decode", "2", *flags) as server:
        late = asyncio.run(_count_late(server.url, options.trials))
    print(f"{late} of {options.trials} took longer than the recompute plus {_ALLOWANCE_S:g} s.")
    return 1 if late else 0


if __name__ == "__main__":
    sys.exit(main())
