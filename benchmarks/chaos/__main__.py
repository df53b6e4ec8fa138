"""`make chaos`: checks every reply of real clusters under overload, faults, a greedy client and damaged files."""

import argparse
import asyncio
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil
import uvloop

from kvrelay.benchmarks.chaos import changed_files, greedy_client, tiers
from kvrelay.benchmarks.chaos.calls import Call
from kvrelay.benchmarks.chaos.faults import Saboteur, read_members, settle
from kvrelay.benchmarks.chaos.report import Counts, Findings, Report
from kvrelay.benchmarks.harness.random_model import write_checkpoint
from kvrelay.benchmarks.harness.server import Server, serve
from kvrelay.frontend.monitoring.journal import NUM_ADMITTED

_WORKER_TIMEOUT_S = 5
# Small pools, so that both sides fill, and a capacity of which one client process can offer ten times.
_FLAGS = (
    "--engine sim --prefill 2 --decode 3 --frontends 2 --disagg always --kv-blocks 96 --max-num-seqs 8 "
    "--max-num-batched-tokens 128 --sim-token-ms 10 --sim-prefill-tokens-per-s 8000 --max-queued-requests 48 "
    f"--kv-host-blocks 192 --worker-timeout-s {_WORKER_TIMEOUT_S} --drain-timeout-s 10"
)
_VICTIMS = ["w1", "w3", "w4", "f1", "controller"]  # The others never restart, so a leak in them would show.
_CLIENTS = 40
_LEAVING = 0.1
_HANG_S = 60
_BURST_S = 5
_SAMPLES = 5


class _Run:
    def __init__(self, server: Server, seed: int) -> None:
        self.report = Report()
        self._server = server
        self._port = int(server.url.rpartition(":")[2])
        self._rng = random.Random(seed)
        self._saboteur = Saboteur(server, _VICTIMS, _WORKER_TIMEOUT_S, random.Random(seed))

    async def overload(self) -> None:
        report, began = self.report, time.monotonic()
        await self._keep_busy(report.calm, count := 10 * _CLIENTS, leaving=0)
        report.capacity = count / (time.monotonic() - began)
        before_ms = await self._first_token_ms()

        rate, began, sent = 10 * report.capacity, time.monotonic(), 0
        async with asyncio.TaskGroup() as calls:
            while (elapsed := time.monotonic() - began) < _BURST_S:
                for _ in range(due := int(elapsed * rate) - sent):
                    calls.create_task(self._send(report.burst, Call.random(self._rng)))
                sent += due
                await asyncio.sleep(0.005)
        report.offered, report.backlog_s = sent / elapsed, time.monotonic() - began - elapsed
        report.first_token_ms = before_ms, await self._first_token_ms()

    async def fill_lookups(self) -> None:
        """A frontend keeps its latest requests, up to a bound. Until it has that many, it seems to leak."""
        turns = iter(range(int(2.2 * NUM_ADMITTED)))  # For two frontends, which get about half each.

        async def client() -> None:
            for _ in turns:
                await self._send(self.report.calm, Call("a", "b"))

        await asyncio.gather(*(client() for _ in range(_CLIENTS)))

    async def storm(self, requests: int, fault_interval_s: float) -> None:
        spared = await self._spared()
        sabotage = asyncio.create_task(self._saboteur.run(fault_interval_s))

        def sampling() -> Iterator[int]:
            for sent in range(1, requests + 1):
                if sent * _SAMPLES % requests < _SAMPLES:
                    print(f"{sent} sent: {self.report.stormy.lines()[0]}", flush=True)
                    for name, process in spared.items():
                        self.report.memory_mib.setdefault(name, []).append(process.memory_info().rss / 2**20)
                yield sent

        await self._keep_busy(self.report.stormy, sampling(), _LEAVING)
        sabotage.cancel()
        await self._saboteur.finish(_HANG_S)
        self.report.faults = self._saboteur.done

    async def _keep_busy(self, counts: Counts, turns: Iterator[int] | int, leaving: float) -> None:
        shared = iter(range(turns)) if isinstance(turns, int) else turns

        async def client() -> None:
            for _ in shared:
                call = Call.random(self._rng)
                if self._rng.random() < leaving:
                    call.leave_after_s = self._rng.uniform(0, 1.5)
                while await self._send(counts, call) == "cut":  # As an SDK would.
                    call = Call(call.prompt, call.script)

        await asyncio.gather(*(client() for _ in range(_CLIENTS)))

    async def _send(self, counts: Counts, call: Call) -> str:
        return counts.add(await call.send(self._port, _HANG_S), self._saboteur.outages)

    async def _first_token_ms(self) -> float:
        calls = [Call(self._rng.randbytes(50).hex(), "ok") for _ in range(20)]
        for call in calls:
            await self._send(self.report.calm, call)
        return 1000 * statistics.median((call.reply.first_at or call.ended_at) - call.began_at for call in calls)

    async def _spared(self) -> dict[str, psutil.Process]:
        members = await read_members(self._server.url)
        spared = {member["id"]: psutil.Process(member["pid"]) for member in members if member["id"] not in _VICTIMS}
        return spared | {"the command": psutil.Process(self._server.process.pid)}


async def _run(server: Server, folder: Path, options: argparse.Namespace) -> Report:
    run = _Run(server, options.seed)
    await run.overload()
    await run.fill_lookups()
    changed_files.spoil_tokenizer(folder)  # Whatever restarts from here on must still use the original.
    await run.storm(options.requests, options.fault_interval_s)
    run.report.pinned, run.report.unsettled = await settle(server.url, 2 * _HANG_S)
    return run.report


def _faults(folder: Path, options: argparse.Namespace) -> Findings:
    with _serve(write_checkpoint(folder, {"vocab_size": 256}), _FLAGS.split(), options.log) as server:
        report = uvloop.run(_run(server, folder, options))
    report.exit_status = server.process.returncode
    return report


def _tiers(folder: Path, options: argparse.Namespace) -> Findings:
    changed_files.write_model(model := folder / "model", tiers.MODEL)
    with _serve(model, tiers.flags(disk := folder / "kv"), options.log) as server:
        # A worker with a real model takes several times as long to come back.
        return uvloop.run(tiers.run_tiers(server, disk, options.tiers_s, 4 * options.fault_interval_s, options.seed))


def _greed(folder: Path, options: argparse.Namespace) -> Findings:
    with _serve(greedy_client.write_model(folder), greedy_client.FLAGS.split(), options.log) as server:
        return uvloop.run(greedy_client.run_greed(server, options.greed_s, options.seed))


def _weights(folder: Path, options: argparse.Namespace) -> Findings:
    weights = changed_files.write_model(folder)
    with _serve(folder, changed_files.FLAGS.split(), options.log) as server:
        return changed_files.run_changed_weights(server, weights)


@contextmanager
def _serve(folder: Path, flags: list[str], log: Path | None) -> Iterator[Server]:
    with serve(str(folder), *flags) as server:
        try:
            yield server
        finally:
            if log:
                with log.open("a") as kept:
                    kept.write(server.log.read_text())


# Each has a cluster and a model of its own.
_PARTS = {"faults": _faults, "tiers": _tiers, "greed": _greed, "weights": _weights}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=_PARTS, help="run one part")
    parser.add_argument("--requests", type=int, default=10_000, help="under faults; the burst's come on top")
    parser.add_argument("--fault-interval-s", type=float, default=3, help="the mean time between faults")
    parser.add_argument("--tiers-s", type=float, default=120, help="how long the tiers are under faults")
    parser.add_argument("--greed-s", type=float, default=8, help="how long each kind of greed lasts")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--log", type=Path, help="where to keep the clusters' logs")
    options = parser.parse_args()
    if options.requests < _SAMPLES or not all(
        it > 0 for it in (options.fault_interval_s, options.tiers_s, options.greed_s)
    ):
        parser.error(f"--requests must be at least {_SAMPLES}, and --fault-interval-s, --tiers-s and --greed-s above 0")
    if options.log:
        options.log.write_text("")
    failures = []
    for name in [options.only] if options.only else _PARTS:
        with tempfile.TemporaryDirectory() as folder:
            findings = _PARTS[name](Path(folder), options)
        for title, lines in findings.sections().items():
            print(title, *lines, sep="\n  ", flush=True)
        failures += findings.failures()
    print("\n".join(f"FAILED: {failure}" for failure in failures) or "PASSED")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
