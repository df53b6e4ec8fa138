"""Goes from 1+3 to 3+1 workers and back under steady load, and times each role change from the end of its drain.

python -m kvrelay.benchmarks.chaos.resize MODEL [flags of serve]
"""

import argparse
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import httpx

from kvrelay.benchmarks.harness.server import serve

_STREAMS = 4
_LIMIT_S = 1.0
_BODY = {"prompt": list(range(100, 164)), "max_tokens": 32, "temperature": 0, "ignore_eos": True}


class _Load:
    """Every reply is to the same prompt, and none is served from a cache."""

    def __init__(self, client: httpx.Client) -> None:
        self._client = client
        self._salts = count()
        self.stop = threading.Event()
        self.last_reply: dict[str, float] = {}  # When each worker last finished one.
        self.outcomes: list[bool] = []
        self._expected = self._ask()

    def run(self) -> None:
        while not self.stop.is_set():
            try:
                self.outcomes.append(self._ask() == self._expected)
            except httpx.HTTPError:
                self.outcomes.append(False)

    def _ask(self) -> str:
        body = _BODY | {"cache_salt": str(next(self._salts))}
        reply = self._client.post("/v1/completions", json=body).raise_for_status().json()
        report, now = reply["kvrelay"], time.monotonic()
        self.last_reply[report["decode_worker"]] = now
        return str(reply["choices"][0]["text"])


def _scale(client: httpx.Client, load: _Load, prefill: int, decode: int) -> Iterator[tuple[str, str, float]]:
    """Yields each worker that changes, its new role, and the time since it was last seen to work or to be ready."""

    def look() -> dict[str, tuple[str, str, int]]:
        return {it["id"]: (it["role"], it["state"], it["pid"]) for it in client.get("/cluster").json()["workers"]}

    sizes = ["--port", str(client.base_url.port), "--prefill", str(prefill), "--decode", str(decode)]
    waiting = look()
    undisturbed = dict.fromkeys(waiting, time.monotonic())
    with subprocess.Popen([sys.executable, "-m", "kvrelay", "scale", *sizes], stderr=subprocess.DEVNULL) as command:
        is_running = True
        while is_running:
            is_running, asked = command.poll() is None, time.monotonic()
            for name, (role, state, pid) in look().items():
                if name not in waiting:
                    continue
                if (role, state, pid) == waiting[name]:
                    undisturbed[name] = asked
                elif state == "ready":
                    if pid != waiting.pop(name)[2]:
                        raise RuntimeError(f"{name} was restarted.")
                    yield name, role, time.monotonic() - max(undisturbed[name], load.last_reply.get(name, 0))
            time.sleep(0.02)
    if command.returncode:
        raise RuntimeError("kvrelay scale failed.")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("model")
    parser.add_argument("--trials", type=int, default=3)
    options, flags = parser.parse_known_args()
    times = []
    with (
        serve(options.model, "--prefill", "1", "--decode", "3", "--disagg", "always", *flags) as server,
        httpx.Client(base_url=server.url, timeout=600, trust_env=False) as client,
        ThreadPoolExecutor(_STREAMS) as threads,
    ):
        load = _Load(client)
        streams = [threads.submit(load.run) for _ in range(_STREAMS)]
        try:
            for sizes in [(3, 1), (1, 3)] * options.trials:
                time.sleep(3)
                for name, role, seconds in _scale(client, load, *sizes):
                    print(f"{name} joined the {role} pool {seconds:.2f} s after its drain.", flush=True)
                    times.append(seconds)
        finally:
            load.stop.set()
        for stream in streams:
            stream.result()
    failed = load.outcomes.count(False)
    print(f"{failed} of {len(load.outcomes)} replies failed or differed. The slowest change took {max(times):.2f} s.")
    return int(failed > 0 or max(times) >= _LIMIT_S)


if __name__ == "__main__":
    sys.exit(main())
