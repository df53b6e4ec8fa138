"""A table with a row for each token. Ranks split it by token id."""

from dataclasses import dataclass

import torch
from torch import Tensor

from kvrelay.workers.models.layers.builder import Builder
from kvrelay.workers.models.layers.forward_pass import ForwardPass
from kvrelay.workers.models.linear import Linear
from kvrelay.workers.tensors.shard import ShardSlice


@dataclass(frozen=True, slots=True)
class Embeddings:
    table: Linear
    ids: ShardSlice
    scale: float
    like: Tensor  # Of the model's dtype.

    @classmethod
    def of(cls, builder: Builder, table: Linear, ids: ShardSlice, scale: float) -> "Embeddings":
        rounded = torch.tensor(scale).to(builder.weights.dtype).item()  # As the model had it in training.
        return cls(table, ids, rounded, builder.ones(0))

    def __call__(self, run: ForwardPass) -> Tensor:
        """An image's embeddings take the place of its tokens' rows, and are not scaled."""
        x = self.look_up(run.batch.token_ids, run)
        if images := run.batch.images:
            x.index_copy_(0, images.rows, images.embeddings[:, : x.shape[1]])
        return x

    def look_up(self, token_ids: Tensor, run: ForwardPass) -> Tensor:
        if run.ranks is None:
            x = self.table.rows(token_ids, self.like)
        else:
            rows = token_ids - self.ids.start
            held = rows.clamp(0, self.ids.length - 1)
            x = run.ranks.sum(self.table.rows(held, self.like).masked_fill_((held != rows)[:, None], 0))
        return x if self.scale == 1 else x.mul_(self.scale)
