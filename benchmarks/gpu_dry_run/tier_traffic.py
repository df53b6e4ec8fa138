"""Sends a prompt's KV to the host tier and back beside a running stream, with the engine that the worker built."""

import random

from kvrelay.benchmarks.gpu_dry_run.fake_card.copy_threads import CopyThreads
from kvrelay.benchmarks.gpu_dry_run.fake_card.host import CARDS_IN_A_NODE, LIMIT_BYTES, PROCESS_BYTES
from kvrelay.benchmarks.gpu_dry_run.fake_card.ledger import Ledger
from kvrelay.benchmarks.gpu_dry_run.fake_card.tensors import StoppedError
from kvrelay.benchmarks.gpu_dry_run.traffic import MOST_RECOMPUTED, OWNER, Traffic
from kvrelay.core.process.ram import gib
from kvrelay.core.protocol import wire
from kvrelay.workers.engine.engine import Engine
from kvrelay.workers.engine.step import MOST_DRAFTS
from kvrelay.workers.engine.tiers.copies import Copy, ToDevice, ToHost
from kvrelay.workers.startup.worker import Worker

_PROMPT_TOKENS, _TURN_TOKENS = 405, 32  # Graphs run these, so they cost the dry run little.
_MOST_STEPS = 200


class TierTraffic(Traffic):
    def __init__(self, engine: Engine, worker: Worker, ledger: Ledger, threads: CopyThreads) -> None:
        super().__init__(engine, worker, ledger, ledger.memory.in_use)
        self._threads = threads

    def check(self) -> None:
        ledger, pool, tiers = self._ledger, self._engine.pool, self._engine.tiers
        if tiers is None:
            ledger.fault("tier", "The worker has no host tier")
            return
        if (taken := ledger.host.taken_bytes) > (room := LIMIT_BYTES // CARDS_IN_A_NODE - PROCESS_BYTES):
            ledger.fault("tier", f"The default host tier takes {gib(taken)}, and the limit leaves a rank {gib(room)}")

        prompt = random.Random(0).choices(range(self._vocab_size), k=_PROMPT_TOKENS + _TURN_TOKENS)
        stream = self._submit([1], _MOST_STEPS * (1 + MOST_DRAFTS), {})  # It repeats itself, so it gets drafts.
        self._answer(prompt[:_PROMPT_TOKENS])
        pool.release(pool.allocate(pool.num_free) or ())  # Evicts all that the device has cached.
        if (again := self._answer(prompt) - _TURN_TOKENS) > MOST_RECOMPUTED:
            ledger.fault("cache", f"{again:,} tokens that the host tier should have are computed again")

        # The engine takes slots from the start, so these reach the ends of the ranges that were pinned.
        first, block_bytes = min(ledger.host.pinned, default=0), self._worker.rank.layout.block_bytes
        for end in ledger.host.pinned.values():
            last = min((end - first) // block_bytes + 1, tiers.host.slots.num_blocks - 1)
            slots, blocks = [last - 2, last - 1, last], [0, 1, 2]
            self._step_beside([ToHost(0, blocks, slots), ToDevice(0, slots, blocks)])
        self._engine.receive(OWNER, wire.Cancel(stream.key))
        self._drain()

    def _answer(self, prompt: list[int]) -> int:
        """Returns how many of its tokens were computed, once no copy is left to make."""
        engine, before = self._engine, len(self._steps)
        assert engine.tiers is not None
        request = self._submit(prompt, 1, {})
        while (copies := engine.tiers.start_copies()) or not self._tokens[request.id]:
            if len(self._steps) - before > _MOST_STEPS // 4:
                self._ledger.fault("cache", "A prompt is never answered, as its copies never end")
                raise StoppedError
            self._step_beside(copies)
            for copy in copies:
                engine.copy_ended(copy.id, [])
        return sum(step.tokens - 1 for step in self._steps[before:])  # Each step has a token of the stream's.

    def _step_beside(self, copies: list[Copy]) -> None:
        rank = self._worker.rank
        assert rank.copier is not None
        with self._threads.open(rank.copier, copies, rank.runner.pool.blocks):
            self._finish_step()
