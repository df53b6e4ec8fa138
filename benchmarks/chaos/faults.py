"""Kills, freezes, pauses and drains a cluster's processes at random, and records the frontends' outages."""

import asyncio
import random
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from math import inf
from typing import Any

import psutil

from kvrelay.benchmarks.chaos.calls import Call
from kvrelay.benchmarks.harness.client.endpoint import Endpoint
from kvrelay.benchmarks.harness.client.stream import ReplyError
from kvrelay.benchmarks.harness.server import Server
from kvrelay.core.process.liveness import is_alive

# A freeze lasts until the process is killed for it. A pause ends at about the timeout, on either side.
_WEIGHTS = {"kill": 5, "freeze": 2, "pause": 2, "drain": 1}
_SAME_MOMENT_S = 0.25


@dataclass(slots=True)
class Outage:
    """The time from a frontend's fault to its death."""

    began_at: float
    client_ports: set[int] = field(default_factory=set)  # Of the connections that it had accepted.
    ended_at: float = inf
    died_awake_at: float = inf  # Set if it died just after a pause, when it may have accepted more connections.

    def explains(self, call: Call) -> bool:
        """A call with no status is excused too: it may have been in the listen backlog, which cannot be listed."""
        overlaps = call.began_at <= self.ended_at and call.ended_at >= self.began_at
        broke_with_it = abs(call.ended_at - self.died_awake_at) < _SAME_MOMENT_S
        return broke_with_it or (overlaps and (call.status is None or call.local_port in self.client_ports))


async def read_members(url: str) -> list[dict[str, Any]]:
    """Tries again, since a frontend that is frozen may get the connection."""
    for _ in range(60):
        with suppress(ReplyError):
            async with Endpoint.at(url, timeout_s=1) as endpoint:
                cluster = await endpoint.fetch("../cluster")
                return [*cluster["workers"], *cluster["frontends"]]
        await asyncio.sleep(0.1)
    raise RuntimeError("No frontend answers.")


async def settle(url: str, patience_s: float) -> tuple[int, list[str]]:
    """Returns the blocks that are pinned after 1 s, long before a lease's expiry could hide a leak.

    Then it waits for restarts, and also returns the members that are still down or busy.
    """
    await asyncio.sleep(1)
    pinned = sum(member["kv_blocks"]["pinned"] for member in await read_members(url) if "kv_blocks" in member)
    deadline = time.monotonic() + patience_s
    while (unsettled := _unsettled(await read_members(url))) and time.monotonic() < deadline:  # noqa: ASYNC110
        await asyncio.sleep(0.5)
    return pinned, unsettled


def _unsettled(members: list[dict[str, Any]]) -> list[str]:
    return [it["id"] for it in members if it["state"] != "ready" or it.get("running") or it.get("waiting")]


class Saboteur:
    def __init__(self, server: Server, victims: list[str], worker_timeout_s: float, rng: random.Random) -> None:
        self.done: Counter[str] = Counter()
        self.outages: list[Outage] = []
        self._server = server
        self._victims = victims
        self._timeout_s = worker_timeout_s
        self._rng = rng
        self._open: dict[str, asyncio.Task[None]] = {}  # By victim.

    async def run(self, mean_interval_s: float) -> None:
        """Until it is cancelled. Faults overlap."""
        while True:
            await asyncio.sleep(self._rng.expovariate(1 / mean_interval_s))
            name = self._rng.choice(self._victims)
            fault = self._rng.choices(list(_WEIGHTS), list(_WEIGHTS.values()))[0]
            if name not in self._open or self._open[name].done():
                self._open[name] = asyncio.create_task(self._strike(name, fault))

    async def finish(self, timeout_s: float) -> None:
        if self._open:
            await asyncio.wait(self._open.values(), timeout=timeout_s)

    async def _strike(self, name: str, fault: str) -> None:
        with suppress(psutil.NoSuchProcess):
            if process := await self._find(name):
                kind = {"w": "worker", "f": "frontend"}.get(name[0], name)
                self.done[f"{kind} {fault}"] += 1
                outage = Outage(time.monotonic())
                if kind == "frontend":
                    self.outages.append(outage)
                try:
                    await self._apply(fault, process, outage)
                finally:
                    outage.ended_at = time.monotonic()

    async def _apply(self, fault: str, process: psutil.Process, outage: Outage) -> None:
        if fault == "drain":  # It must finish the streams that it has begun.
            process.terminate()
        else:
            process.suspend()
            while process.status() != psutil.STATUS_STOPPED:  # noqa: ASYNC110
                await asyncio.sleep(0.001)
            if outage in self.outages:
                outage.client_ports = {it.raddr.port for it in process.net_connections("tcp4") if it.raddr}
        if fault == "kill":
            process.kill()
        elif fault == "pause":
            await asyncio.sleep(self._timeout_s * self._rng.uniform(0.6, 1.2))
            process.resume()
            deadline = time.monotonic() + 1  # Its death may have been decided already.
            while (now := time.monotonic()) < deadline:
                if not is_alive(process):
                    outage.died_awake_at = now
                    return
                await asyncio.sleep(0.005)
            return
        while process.is_running():  # noqa: ASYNC110
            await asyncio.sleep(0.02)

    async def _find(self, name: str) -> psutil.Process | None:
        if name == "controller":
            return self._server.controller()
        members = await read_members(self._server.url)
        pids = {member["pid"] for member in members if member["id"] == name and member["state"] == "ready"}
        return next((process for process in self._server.processes() if process.pid in pids), None)
