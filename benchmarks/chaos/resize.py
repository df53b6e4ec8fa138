"""Goes from 1+3 to 3+1 workers and back under steady load, and times each role change with its drain.

python -m kvrelay.benchmarks.chaos.resize MODEL [flags of serve]
"""

import argparse
import asyncio
import sys
import time
from itertools import count

from kvrelay.benchmarks.harness.client.endpoint import Endpoint
from kvrelay.benchmarks.harness.client.stream import ReplyError
from kvrelay.benchmarks.harness.server import serve

_STREAMS = 4
_LIMIT_S = 3.0
_BODY = {"prompt": list(range(100, 164)), "max_tokens": 32, "temperature": 0, "ignore_eos": True}


class _Run:
    def __init__(self, url: str) -> None:
        self.outcomes: list[bool] = []  # Whether each reply equalled the first.
        self.change_times: list[float] = []
        self.moved = 0  # Replies whose stream was handed over, or moved while it was queued.
        self._endpoint = Endpoint.at(url)
        self._port = url.rpartition(":")[2]
        self._salts = count()
        self._is_over = False

    async def run(self, trials: int) -> None:
        async with self._endpoint, asyncio.TaskGroup() as streams:
            expected = await self._ask()
            for _ in range(_STREAMS):
                streams.create_task(self._keep_asking(expected))
            for sizes in [(3, 1), (1, 3)] * trials:
                await asyncio.sleep(3)
                await self._scale(*sizes)
            self._is_over = True

    async def _keep_asking(self, expected: str) -> None:
        while not self._is_over:
            try:
                self.outcomes.append(await self._ask() == expected)
            except ReplyError:
                self.outcomes.append(False)

    async def _ask(self) -> str:
        """The prompt is always the same. A new salt keeps it out of the prefix cache."""
        reply = await self._endpoint.fetch("completions", _BODY | {"cache_salt": str(next(self._salts))})
        self.moved += reply["kvrelay"]["migrations"] > 0
        return str(reply["choices"][0]["text"])

    async def _workers(self) -> dict[str, tuple[str, str, int]]:
        workers = (await self._endpoint.fetch("../cluster"))["workers"]
        return {it["id"]: (it["role"], it["state"], it["pid"]) for it in workers}

    async def _scale(self, prefill: int, decode: int) -> None:
        """Times each worker that changes its role, from when it was last seen to be ready in the old one."""
        arguments = f"-m kvrelay scale --port {self._port} --prefill {prefill} --decode {decode}".split()
        waiting, is_running = await self._workers(), True
        undisturbed = dict.fromkeys(waiting, time.monotonic())
        command = await asyncio.create_subprocess_exec(sys.executable, *arguments, stderr=asyncio.subprocess.DEVNULL)
        while is_running:
            is_running, asked = command.returncode is None, time.monotonic()
            for name, (role, state, pid) in (await self._workers()).items():
                if (role, state, pid) == waiting.get(name):
                    undisturbed[name] = asked
                elif name in waiting and state == "ready":
                    if pid != waiting.pop(name)[2]:
                        raise RuntimeError(f"{name} was restarted.")
                    seconds = time.monotonic() - undisturbed[name]
                    print(f"{name} joined the {role} pool {seconds:.2f} s after its drain began.", flush=True)
                    self.change_times.append(seconds)
            await asyncio.sleep(0.02)
        if command.returncode:
            raise RuntimeError("kvrelay scale failed.")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("model")
    parser.add_argument("--trials", type=int, default=3)
    options, flags = parser.parse_known_args()
    with serve(options.model, "--prefill", "1", "--decode", "3", "--disagg", "always", *flags) as server:
        asyncio.run((run := _Run(server.url)).run(options.trials))
    failed, slowest = run.outcomes.count(False), max(run.change_times)
    print(f"{failed} of {len(run.outcomes)} replies failed or differed, and {run.moved} moved to another worker.")
    print(f"The slowest change took {slowest:.2f} s.")
    return int(failed > 0 or slowest >= _LIMIT_S)


if __name__ == "__main__":
    sys.exit(main())
