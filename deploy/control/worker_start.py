"""Starts one worker in a cluster that runs: a restart, a resize, or a change of settings."""

import asyncio
import time
from collections import defaultdict
from contextlib import nullcontext
from typing import Any

from kvrelay.core.errors import StartupError
from kvrelay.core.protocol.membership import Limits
from kvrelay.deploy.control.load_progress import follow_progress
from kvrelay.deploy.control.worker_limits import common_limits
from kvrelay.deploy.runtime.health import race
from kvrelay.deploy.runtime.launcher import Launcher
from kvrelay.deploy.runtime.roster import Board, WorkerEntry


class WorkerStarter:
    def __init__(self, launcher: Launcher, board: Board) -> None:
        self._launcher = launcher
        self._board = board
        self._roster = board.roster
        self._turns = defaultdict[tuple[str, str], asyncio.Lock](asyncio.Lock)  # By node and device.

    async def start(self, ranks: list[Any], entry: WorkerEntry) -> None:
        """Returns when it serves. It takes as long as it takes: the caller watches that its actors answer."""
        placements = await self._launcher.create_worker(ranks, entry)
        actor, worker_set = ranks[0], self._roster.sets[entry.worker_set]
        is_native = self._roster.launch_of(entry.worker_set).config.abilities.is_native
        # A native worker shares out the memory that is free, and those on its devices have taken theirs already.
        # Another engine takes a share of the whole, and sizes its pool anew at every start.
        sharers = entry.count_sharers([entry] if is_native else self._roster.workers)
        takes_turns = not entry.num_blocks if is_native else entry.device.startswith("cuda")
        # Without turns, each would count on the same free memory.
        async with self._turns[entry.node, entry.device] if takes_turns else nullcontext():
            await actor.check_room.remote(sharers)
            began = time.monotonic()
            await race(self._load(ranks, entry), self._show_progress(actor, entry))
            worker_set.load_s = time.monotonic() - began
            if not is_native:
                blocks, limits = await actor.size_pool.remote(sharers)
                self._take_limits(entry, limits)
                entry.num_blocks = blocks
            elif not entry.num_blocks:
                entry.num_blocks = await self._size_pool(actor, entry, sharers)
            shared = worker_set.limits.hash_key if worker_set.limits else b"", worker_set.weights
            (entry.address, *entry.further_addresses), transport = await actor.start.remote(entry.num_blocks, *shared)
        if not worker_set.device:
            worker_set.settle(placements[0], transport)

    async def _load(self, ranks: list[Any], entry: WorkerEntry) -> None:
        async with self._launcher.loading(ranks, entry.worker_set):
            await ranks[0].load.remote()

    async def _show_progress(self, actor: Any, entry: WorkerEntry) -> None:
        try:
            async for _, text in follow_progress({entry.id: actor}):
                entry.progress = text
                self._board.publish()
        finally:
            entry.progress = None

    async def _size_pool(self, actor: Any, entry: WorkerEntry, sharers: int) -> int:
        """No larger than its neighbours' pools, and out of the memory that they leave once they are full."""
        here = [it for it in self._roster.workers if (it.node, it.device) == (entry.node, entry.device)]
        ours = [it for it in here if it.worker_set == entry.worker_set]  # Another set's blocks may have another size.
        if entry.device == "cpu" and len(ours) == 1:  # It leaves room for those that will replace the others.
            sharers *= max(1, len(here) - 1)
        in_use = sum(st.pinned_blocks + st.cached_blocks for it in ours if (st := self._board.statuses.get(it.id)))
        blocks, limits = await actor.size_pool.remote(sharers, sum(it.num_blocks for it in ours) - in_use)
        self._take_limits(entry, limits)
        return int(min(blocks, max(it.num_blocks for it in ours) or blocks))

    def _take_limits(self, entry: WorkerEntry, limits: Limits) -> None:
        """Raises if it does not fit its set. While a set starts, its smallest pool decides the longest request."""
        roster, worker_set = self._roster, self._roster.sets[entry.worker_set]
        may_hand_off = roster.launch_of(entry.worker_set).config.may_hand_off
        if limits.hash_key:  # A new set's first worker may be on a new node, and must not orphan the others' files.
            keys = (it.limits.hash_key for it in roster.sets.values() if it.limits)
            limits.hash_key = min([limits.hash_key, *filter(None, keys)])
        common = common_limits(worker_set.limits, limits, "it", may_hand_off=may_hand_off)
        promised = (worker_set.limits or limits).max_model_len
        if entry.worker_set == roster.current_set and limits.max_model_len < promised:
            raise StartupError(
                f"its KV pool would hold {limits.max_model_len} tokens, and requests may have {promised}. "
                "Lower --max-model-len, or the pools' size with --kv-blocks"
            )
        worker_set.limits = common
