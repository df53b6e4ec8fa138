"""What the layers share during one forward pass."""

from dataclasses import dataclass, field

from torch import Tensor

from kvrelay.workers.collectives.collectives import Collectives
from kvrelay.workers.kernels.reference import Kernels
from kvrelay.workers.kernels.specs import Rotation
from kvrelay.workers.models.layers.rope import Rope
from kvrelay.workers.tensors.batch import Batch
from kvrelay.workers.tensors.kv_cache import KVPool


@dataclass(slots=True)
class ForwardPass:
    """A CUDA graph holds the pass, so no layer may read a tensor on the host, or make one from the host's data."""

    kernels: Kernels
    ranks: Collectives | None
    batch: Batch
    pool: KVPool
    kept_rows: Tensor | None = None  # Set from the last layer that uses the pool, if some rows need no logits.
    layer_inputs: Tensor | None = None  # [tokens, layers, width], in a model with embeddings for each layer.
    _rotations: dict[Rope, Rotation] = field(default_factory=dict)

    def sum(self, x: Tensor) -> Tensor:
        """Of every rank's part."""
        return self.ranks.sum(x) if self.ranks else x

    def keep(self, x: Tensor) -> Tensor:
        """Of a row for every token, those that are still needed."""
        return x if self.kept_rows is None else x.index_select(0, self.kept_rows)

    def has_features_for_layers(self, hidden: int) -> bool:
        """Whether its images bring more than their tokens' embeddings."""
        return self.batch.images is not None and self.batch.images.embeddings.shape[1] > hidden

    def rotation(self, rope: Rope) -> Rotation:
        if rope not in self._rotations:
            positions, shifts = self.batch.positions, self.batch.rope_shifts
            self._rotations[rope] = rope.rotation(positions if shifts is None else positions + shifts, self.kernels)
        return self._rotations[rope]
