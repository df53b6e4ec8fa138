"""How long a stream stands still when its worker is killed and another is at hand, beside the time to recompute it.

python -m kvrelay.benchmarks.chaos.resume MODEL [flags of serve]
"""

import argparse
import json
import random
import sys
import time
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import httpx
import psutil

from kvrelay.benchmarks.harness.server import serve

_PROMPT_TOKENS = 256
_KILL_AT_TOKEN = 32
_ALLOWANCE_S = 1.0


def _stream(client: httpx.Client, prompt: list[int], max_tokens: int) -> Iterator[dict[str, Any]]:
    body = {"prompt": prompt, "max_tokens": max_tokens, "temperature": 0, "ignore_eos": True, "return_token_ids": True}
    with client.stream("POST", "/v1/completions", json=body | {"stream": True}) as response:
        for line in response.raise_for_status().iter_lines():
            if line.startswith("data: {"):
                yield json.loads(line[6:])


def _workers(client: httpx.Client) -> list[dict[str, Any]]:
    return list(client.get("/cluster").json()["workers"])


def _trial(client: httpx.Client, rng: random.Random) -> tuple[float, float, float]:
    """The stream's longest pause, the first token of a new prompt of its length, and the worker's restart."""
    began = time.monotonic()
    list(_stream(client, rng.choices(range(200), k=_PROMPT_TOKENS + _KILL_AT_TOKEN), 1))
    recompute_s = time.monotonic() - began

    arrivals, killed_at, chunk = [], 0.0, {}
    for chunk in _stream(client, rng.choices(range(200), k=_PROMPT_TOKENS), 4 * _KILL_AT_TOKEN):
        arrivals += [time.monotonic()] * len(chunk["choices"][0]["token_ids"])
        if len(arrivals) >= _KILL_AT_TOKEN and not killed_at:
            psutil.Process(next(worker["pid"] for worker in _workers(client) if worker["running"])).kill()
            killed_at = time.monotonic()
    if chunk["kvrelay"]["migrations"] != 1:
        raise RuntimeError("The stream did not migrate exactly once.")
    while any(worker["state"] != "ready" for worker in _workers(client)):
        if time.monotonic() - killed_at > 600:
            raise RuntimeError("The worker did not come back.")
        time.sleep(0.2)
    return max(b - a for a, b in pairwise(arrivals)), recompute_s, time.monotonic() - killed_at


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("model")
    parser.add_argument("--trials", type=int, default=5)
    options, flags = parser.parse_known_args()
    rng, late = random.Random(0), 0
    with (
        serve(options.model, "--prefill", "0", "--decode", "2", *flags) as server,
        httpx.Client(base_url=server.url, timeout=600, trust_env=False) as client,
    ):
        list(_stream(client, rng.choices(range(200), k=_PROMPT_TOKENS), 1))
        print("pause s  recompute s  over s  worker back s")
        for _ in range(options.trials):
            pause_s, recompute_s, back_s = _trial(client, rng)
            late += pause_s > recompute_s + _ALLOWANCE_S
            print(f"{pause_s:7.2f}  {recompute_s:11.2f}  {pause_s - recompute_s:6.2f}  {back_s:13.1f}", flush=True)
    print(f"{late} of {options.trials} took longer than the recompute plus {_ALLOWANCE_S:g} s.")
    return 1 if late else 0


if __name__ == "__main__":
    sys.exit(main())
