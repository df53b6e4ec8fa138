"""Records what the fake card was asked to do, what that cost, and the faults that were found."""

import traceback
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

from torch import Tensor

from kvrelay.benchmarks.gpu_dry_run.fake_card.host import Host
from kvrelay.benchmarks.gpu_dry_run.fake_card.memory import Allocation, Memory

Kind = Literal[
    "refused", "devices", "wait", "compile", "fit", "spill", "late compile", "memory", "graph", "sampler", "cache",
    "tier", "stream", "error",
]  # fmt: skip


class Fault(NamedTuple):
    kind: Kind
    text: str


@dataclass(slots=True)
class Cost:
    calls: int = 0  # From the host. A graph's replay is one.
    kernels: int = 0  # Those in graphs too.
    copies: int = 0  # Between the host and the card.
    operand_bytes: int = 0  # Each kernel's tensors, once each. The KV pool is left out.
    peak_bytes: int = 0  # Above what was in use at its start, or within a graph that it replayed.
    variants: set[Hashable] = field(default_factory=set)  # Of Triton kernels.

    def include(self, other: "Cost") -> None:
        self.calls += other.calls
        self.kernels += other.kernels
        self.copies += other.copies
        self.operand_bytes += other.operand_bytes
        self.peak_bytes = max(self.peak_bytes, other.peak_bytes)
        self.variants |= other.variants


class Ledger:
    def __init__(self) -> None:
        self.memory = Memory()
        self.host = Host()
        self.faults: dict[Fault, None] = {}  # In order, and each once.
        self.cost = Cost()
        self.triton_launches = 0  # Outside graphs' replays.
        self.replays = 0
        self.reads_drafts = False  # The step may wait for an event that has a graph queued behind it.
        self.kv_pool: Allocation | None = None
        self.serving = False  # Start-up is over.
        self.captured: dict[int, Allocation] | None = None  # During a capture, the memory that the graph refers to.
        self._forbids_waits = False

    def fault(self, kind: Kind, text: str) -> None:
        self.faults[Fault(kind, text)] = None

    def fault_here(self, kind: Kind, text: str) -> None:
        """Records a fault together with the source line that caused it."""
        ours, stack = str(Path(__file__).parents[1]), traceback.extract_stack()
        at = next(it for it in stack[::-1] if not it.filename.startswith(ours) and "-packages" not in it.filename)
        self.fault(kind, f"{text}, at {Path(at.filename).name}:{at.lineno}: {at.line}")

    def wait(self, what: str) -> None:
        if self.captured is not None:
            self.fault_here("wait", f"{what} waits for the GPU inside a graph's capture")
        elif self._forbids_waits:
            self.fault_here("wait", f"{what} waits for the GPU inside a step")

    def wait_for_stream(self, what: str) -> None:
        """For one stream's work, and not for the whole card's."""
        self.wait(what)

    def wait_for_card(self, what: str) -> None:
        """For the work of every stream."""
        self.wait(what)

    def launch(self, operands: Iterable[Tensor], indexed: Iterable[Tensor] = (), *, copy: bool = False) -> None:
        """The tensors are on the card. Of those that are `indexed`, the kernel touches little."""
        self.cost.calls += 1
        self.cost.copies += copy
        self.cost.kernels += not copy
        for tensor in operands:
            if (allocation := self._touch(tensor)) is not self.kv_pool:
                self.cost.operand_bytes += min(tensor.nbytes, allocation.size)
        for tensor in indexed:
            self._touch(tensor)

    @contextmanager
    def measuring(self, *, reads_drafts: bool = False) -> Iterator[Cost]:
        """The cost of what is launched inside, which must not wait for the GPU."""
        self.cost, self._forbids_waits, self.reads_drafts = Cost(), True, reads_drafts
        cost, base = self.cost, self.memory.in_use
        self.memory.peak = base
        try:
            yield cost
        finally:
            cost.peak_bytes = max(cost.peak_bytes, self.memory.peak - base)
            self.cost, self._forbids_waits, self.reads_drafts = Cost(), False, False

    def _touch(self, tensor: Tensor) -> Allocation:
        allocation = self.memory.allocation_of(tensor)
        if self.captured is not None:
            self.captured[id(allocation)] = allocation
        return allocation
