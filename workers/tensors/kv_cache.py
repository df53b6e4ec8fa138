"""The KV pool's memory: one allocation of equal blocks, which each group of layers views in its own shape.

    attention    [block, kv_head, layer, k/v, token, dim]    With latent attention, k/v has one entry.
    recurrent    [block, head, row, width], in float32       A state's rows run on through all of its blocks.

Block-major, so that a block is one transfer descriptor, and so is one range of its heads. How the layers are grouped
does not depend on the number of ranks, so a block holds the same layers and tokens in every worker.

A draft model's KV lies at the end of the first group's blocks, in the same way. With blocks of its own, which are of
the same size, a model a tenth as large would take half of the pool.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from kvrelay.workers.engine.cache.groups import FULL, LayerGroups, Window
from kvrelay.workers.tensors.batch import Batch
from kvrelay.workers.tensors.memory import map_pages
from kvrelay.workers.tensors.shard import WHOLE, Shard


@dataclass(frozen=True, slots=True)
class AttentionState:
    """What an attention layer keeps for each token."""

    heads: int  # The whole model's KV heads.
    dim: int
    window: Window = FULL
    is_latent: bool = False  # A head has one vector, and not a key and a value.


@dataclass(frozen=True, slots=True)
class RecurrentState:
    """What a recurrent layer keeps for each sequence. All of a model's have the same `heads` and `width`."""

    heads: int  # The whole model's, in the units that ranks divide.
    rows: int  # Of each head.
    width: int


LayerState = AttentionState | RecurrentState


class GroupShape(NamedTuple):
    heads: int  # The whole model's.
    of_head: tuple[int, ...]  # In one block.
    dtype: torch.dtype

    @property
    def head_bytes(self) -> int:
        return math.prod(self.of_head) * self.dtype.itemsize


class PoolLayout:
    """A block holds all the full-attention layers. Layers of another kind fill as many groups as they need."""

    def __init__(
        self,
        layers: Sequence[LayerState],
        block_size: int,
        dtype: torch.dtype,
        shard: Shard = WHOLE,
        draft: "PoolLayout | None" = None,
    ) -> None:
        self.draft = draft
        self.block_size = block_size
        self.shard = shard
        self.shapes: list[GroupShape] = []  # By group.
        self.places: dict[int, tuple[int, int]] = {}  # By layer: its group, and its index or first row in that.
        kinds: dict[AttentionState, list[int]] = {}
        for index, layer in enumerate(layers):
            if isinstance(layer, AttentionState):
                kinds.setdefault(layer, []).append(index)
        kinds = dict(sorted(kinds.items(), key=lambda item: item[0].window.size > 0))
        sizes = {kind: kind.heads * math.prod(self._of_layer(kind)) * dtype.itemsize for kind in kinds}
        first = next(iter(kinds))
        whole_bytes = max(sizes[first] * len(kinds[first]), *sizes.values())  # Of a block, if one rank had it all.

        windows = []
        for kind, members in kinds.items():
            count = -(-len(members) // (whole_bytes // sizes[kind]))
            for part in (members[start::count] for start in range(count)):
                self.places |= {layer: (len(self.shapes), index) for index, layer in enumerate(part)}
                self.shapes.append(GroupShape(kind.heads, (len(part), *self._of_layer(kind)), dtype))
                windows.append(kind.window)
        self.groups = LayerGroups(tuple(windows), self._add_states(layers, whole_bytes))

        row_bytes = math.lcm(
            *(shape.of_head[-1] * shape.dtype.itemsize for shape in self.shapes + (draft.shapes if draft else []))
        )
        largest = max(shard.kv_heads(shape.heads).length * shape.head_bytes for shape in self.shapes)
        self.draft_offset = -(-largest // row_bytes) * row_bytes
        self.block_bytes: int = self.draft_offset + (
            -(-draft.block_bytes // row_bytes) * row_bytes if draft else 0
        )  # On this rank.
        self.attention_share = sum(sizes[kind] * len(kinds[kind]) for kind in kinds) / whole_bytes

    def __str__(self) -> str:
        """The same for two workers that can read each other's blocks."""
        own = f"{self.groups} {[tuple(shape) for shape in self.shapes]}"
        return f"{own} with {self.draft}" if self.draft else own

    @property
    def worker_bytes(self) -> int:
        """Of a block on all ranks. Only the first has a draft model's part, and so knows this."""
        return self.block_bytes + (self.shard.size - 1) * self.draft_offset

    def blocks_for(self, full_blocks: int, step_tokens: int) -> int:
        return self.groups.blocks_for(full_blocks, self.attention_share, self.block_size, step_tokens)

    def _of_layer(self, kind: AttentionState) -> tuple[int, int, int]:
        return 1 if kind.is_latent else 2, self.block_size, kind.dim

    def _add_states(self, layers: Sequence[LayerState], whole_bytes: int) -> int:
        """Returns the blocks that one state takes."""
        states = {index: layer for index, layer in enumerate(layers) if isinstance(layer, RecurrentState)}
        if not states:
            return 0
        [(heads, width)] = {(state.heads, state.width) for state in states.values()}
        *first_rows, total = accumulate((state.rows for state in states.values()), initial=0)
        rows = min(total, max(1, whole_bytes // (heads * width * torch.float32.itemsize)))
        self.places |= {layer: (len(self.shapes), row) for layer, row in zip(states, first_rows, strict=True)}
        self.shapes.append(GroupShape(heads, (rows, width), torch.float32))
        return -(-total // rows)


class KVPool:
    """Kernels never read a slot that its sequence has not written. It may hold another group's bytes, and so NaN."""

    def __init__(self, layout: PoolLayout, blocks: Tensor) -> None:
        self.layout = layout
        self.blocks = blocks  # [block, byte]
        self.device = blocks.device
        self.views = [self._view(shape) for shape in layout.shapes]  # By group.

    def __len__(self) -> int:
        return len(self.blocks)

    def of_layer(self, layer: int, batch: Batch) -> tuple[Tensor, int, Batch]:
        """What a kernel takes for one of the model's `layer_states`: its group's view, its place, and its tables."""
        group, place = self.layout.places[layer]
        return self.views[group], place, batch.of_group(group)

    def of_draft(self) -> "KVPool":
        assert self.layout.draft
        return KVPool(self.layout.draft, self.blocks[:, self.layout.draft_offset :])

    def _view(self, shape: GroupShape) -> Tensor:
        heads = self.layout.shard.kv_heads(shape.heads).length
        used = self.blocks.view(shape.dtype)[:, : heads * math.prod(shape.of_head)]
        return used.view(len(used), heads, *shape.of_head)


def allocate_blocks(layout: PoolLayout, num_blocks: int, device: torch.device) -> Tensor:
    if device.type == "cuda":
        return torch.empty(num_blocks, layout.block_bytes, dtype=torch.uint8, device=device)
    return map_pages(num_blocks * layout.block_bytes, torch.uint8).view(num_blocks, -1)


def allocate_pool(
    layers: Sequence[LayerState], num_blocks: int, block_size: int, dtype: torch.dtype, device: torch.device
) -> KVPool:
    """For a model that is on one device."""
    layout = PoolLayout(layers, block_size, dtype)
    return KVPool(layout, allocate_blocks(layout, num_blocks, device))
