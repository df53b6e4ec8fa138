"""Which part of a checkpoint's matrix a projection holds, so that the same part of an adapter can be taken."""

from dataclasses import dataclass, replace

from torch import Tensor

from kvrelay.core.checkpoints.projections import short_name
from kvrelay.workers.models.weights import Axis
from kvrelay.workers.tensors.shard import WHOLE, ShardSlice


@dataclass(frozen=True, slots=True)
class Origin:
    module: str  # Its short name.
    outputs: ShardSlice
    inputs: ShardSlice
    rows: Tensor | None = None  # On the host: those of `outputs` that it has, in its order. None: all, as stored.

    @classmethod
    def of(cls, module: str, outputs: Axis, inputs: Axis) -> "Origin":
        outputs, inputs = (it if isinstance(it, ShardSlice) else WHOLE.slice_of(it) for it in (outputs, inputs))
        return cls(short_name(module), outputs, inputs)

    @property
    def num_rows(self) -> int:
        return self.outputs.length if self.rows is None else len(self.rows)

    def take(self, rows: Tensor) -> "Origin":
        return replace(self, rows=rows if self.rows is None else self.rows[rows])
