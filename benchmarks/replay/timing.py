"""How long the workers' steps and transfers take in a replay."""

from dataclasses import dataclass
from typing import Protocol

from kvrelay.benchmarks.replay.settings import START_S
from kvrelay.workers.engine.cache.groups import ALL_FULL, LayerGroups
from kvrelay.workers.engine.step import Step
from kvrelay.workers.sim.timing import step_seconds


class Timing(Protocol):
    def step_seconds(self, step: Step) -> float: ...

    def transfer_seconds(self, tokens: int) -> float: ...


@dataclass(frozen=True, slots=True)
class Tiers:
    """Each worker's host and disk, in the pool's blocks, and the seconds that a block takes to or from each."""

    host_blocks: int = 0
    disk_blocks: int = 0
    block_bytes: int = 1
    host_s: float = 0.0
    disk_s: float = 0.0
    link_s: float | None = None  # From a peer. None: as the timing has it.


@dataclass(frozen=True, slots=True)
class Hardware:
    """A timing is that of one whole worker. Nothing is scaled by the number of its devices."""

    timing: Timing
    start_s: float = START_S  # From when a new worker has its devices until it serves.
    # If the prefill pool's workers are different:
    prefill_timing: Timing | None = None
    prefill_blocks: int | None = None
    groups: LayerGroups = ALL_FULL  # The model's.
    tiers: Tiers = Tiers()


@dataclass(frozen=True, slots=True)
class Rates:
    """The simulated engine's model, in which a hand-off copies nothing."""

    token_ms: float
    prefill_tokens_per_s: float

    def step_seconds(self, step: Step) -> float:
        return step_seconds(step, self.token_ms, self.prefill_tokens_per_s)

    def transfer_seconds(self, tokens: int) -> float:
        return 0.0
