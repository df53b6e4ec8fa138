"""A step as tensors. All of its sequences lie end to end along one token axis."""

from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

NO_SLOT = -1  # The slot of a padding token, whose KV is not stored.


class Span(NamedTuple):
    """One sequence's part of a batch, for code on the host."""

    first_row: int
    num_rows: int
    seq_len: int  # With this step's tokens.
    first_block: int  # Where its blocks begin in `block_ids`.

    @property
    def rows(self) -> slice:
        return slice(self.first_row, self.first_row + self.num_rows)


class ImageRows(NamedTuple):
    """The tokens of a batch whose embeddings come from images. No CUDA graph has any."""

    rows: Tensor  # int64 [count], ascending.
    # [count, width], of the model's dtype and the same on every rank. A model that adds further features of an image
    # in its layers has them side by side after the embedding.
    embeddings: Tensor


@dataclass(slots=True)
class Batch:
    """Its tensors are int32. One-row sequences come first.

    A CUDA graph's batch has no `spans`, as it is filled anew for each replay, and it is padded. If every sequence
    has one row, the padding is one-row sequences of length 0. Otherwise `num_decodes` is 0 whatever the step, the
    padding sequences have no rows, and the padding tokens follow the last sequence's.
    """

    token_ids: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    slots: Tensor  # [tokens]: block * block_size + offset
    logit_rows: Tensor  # The tokens whose logits are wanted, in order.
    seq_lens: Tensor  # [sequences]
    row_starts: Tensor  # [sequences + 1]
    block_starts: Tensor  # [sequences]
    block_ids: Tensor  # Each sequence's block table begins at its `block_starts`.
    spans: list[Span]
    num_decodes: int  # The leading sequences that have one row each.
    kernel_metadata: dict[Any, Any] = field(default_factory=dict)  # What kernels work out once and use in every layer.
    later_groups: "list[Batch]" = field(default_factory=list)  # The same step, with each further group's block tables.
    # No sequence has more than a few rows, a token and its drafts, and `logit_rows` is every token in order.
    verifies: bool = False
    # [tokens]: the slot of each one's adapter, or `NO_ADAPTER`, as padding has. None in a worker that has no slots, and
    # in a step outside the graphs that has no adapter.
    adapter_slots: Tensor | None = None
    images: ImageRows | None = None
    # What RoPE adds to `positions`, in a model whose images take positions in a plane. [tokens], or with `images`
    # [3, tokens] for time, height and width.
    rope_shifts: Tensor | None = None
    # [tokens]: the last position that each may see, where `AttentionSpec.sees_whole_images`. That is its image's last,
    # which is in the same chunk, or else its own. Only a step with `images` of such a model has it.
    last_seen: Tensor | None = None

    def of_group(self, group: int) -> "Batch":
        return self.later_groups[group - 1] if group else self

    def clear_metadata(self) -> None:
        for batch in (self, *self.later_groups):
            batch.kernel_metadata.clear()

    @property
    def wants_all_logits(self) -> bool:
        """`logit_rows` is every token, in order."""
        return len(self.logit_rows) == len(self.token_ids) and (
            self.verifies or self.num_decodes == len(self.token_ids)
        )


def to_device(array: npt.NDArray[Any], device: torch.device) -> Tensor:
    """Copies through pinned memory, which unlike a plain copy does not make the host wait for the GPU."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def copy_to(target: Tensor, array: npt.NDArray[Any]) -> None:
    """Likewise, into a tensor that exists."""
    tensor = torch.from_numpy(array)
    target.copy_(tensor.pin_memory() if target.is_cuda else tensor, non_blocking=True)


def to_host(tensor: Tensor) -> Tensor:
    """A copy, which may be read only once the device has done all that is launched so far."""
    return tensor.to("cpu", non_blocking=True, copy=True)


def lay_out(
    sequences: list[tuple[int, int, list[int]]],
    block_size: int,
    device: torch.device,
    graph: tuple[int, int] | None = None,
) -> Batch:
    """A batch for checks, from each sequence's (start, end, blocks). `graph` pads it to (tokens, sequences).

    For a recurrent group, `block_size` is 0, as its tokens have no slots.
    """
    rows = [end - start for start, end, _ in sequences]
    tokens, count = graph or (sum(rows), len(rows))
    decodes_only = tokens == count and max(rows) == 1
    row_starts = [0, *accumulate(rows + [int(decodes_only)] * (count - len(rows)))]
    block_starts = [0, *accumulate(len(blocks) for *_, blocks in sequences)][:-1]
    places = [(at, blocks) for start, end, blocks in sequences for at in range(start, end)]
    columns = [
        [0] * tokens,
        [at for at, _ in places] + [0] * (tokens - len(places)),
        [blocks[at // block_size] * block_size + at % block_size if block_size else NO_SLOT for at, blocks in places]
        + [NO_SLOT] * (tokens - len(places)),
        [end - 1 for end in row_starts[1:]],
        [end for _, end, _ in sequences] + [0] * (count - len(rows)),
        row_starts,
        block_starts + [0] * (count - len(rows)),
        [block for *_, blocks in sequences for block in blocks],
    ]
    a, b, c, d, e, f, g, h = (to_device(np.array(column, np.int32), device) for column in columns)
    if graph:
        return Batch(a, b, c, d, e, f, g, h, [], count if decodes_only else 0)
    spans = list(map(Span, row_starts, rows, [end for _, end, _ in sequences], block_starts))
    return Batch(a, b, c, d, e, f, g, h, spans, next((i for i, n in enumerate(rows) if n > 1), len(rows)))
