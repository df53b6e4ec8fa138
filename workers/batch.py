"""A step as tensors. All of its sequences lie end to end along one token axis."""

from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from kvrelay.workers.sequence import Step

NO_SLOT = -1  # The slot of a padding token, whose KV is not stored.
_ALIGNMENT = 4  # In int32s. Triton compiles a kernel again for a pointer that is not 16-byte aligned.


class Span(NamedTuple):
    """One sequence's part of a batch, for code on the host."""

    first_row: int
    num_rows: int
    seq_len: int  # With this step's tokens.
    first_block: int  # Where its blocks begin in `block_ids`.

    @property
    def rows(self) -> slice:
        return slice(self.first_row, self.first_row + self.num_rows)


@dataclass(slots=True)
class Batch:
    """Views of one int32 buffer, so that a step reaches the device in one copy. One-row sequences come first.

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
    block_ids: Tensor  # The block tables, end to end. Its length is not meaningful.
    spans: list[Span]
    num_decodes: int  # The leading sequences that have one row each.
    plans: dict[Any, Any] = field(default_factory=dict)  # What kernels work out once and use in every layer.

    @property
    def wants_all_logits(self) -> bool:
        """`logit_rows` is every token, in order."""
        return self.num_decodes == len(self.logit_rows) == len(self.token_ids)


@dataclass(slots=True)
class PackedStep:
    """A batch on the host."""

    data: npt.NDArray[np.int32]
    sections: list[slice]
    spans: list[Span]

    def to(self, device: torch.device) -> Batch:
        return self.view(to_device(self.data, device))

    def view(self, buffer: Tensor) -> Batch:
        """The batch that `buffer` holds once `data` has been copied to its start."""
        tokens, positions, slots, logit_rows, seq_lens, row_starts, block_starts, block_ids = (
            buffer[section] for section in self.sections
        )
        num_decodes = next((i for i, span in enumerate(self.spans) if span.num_rows > 1), len(self.spans))
        return Batch(
            tokens, positions, slots, logit_rows, seq_lens, row_starts, block_starts, block_ids,
            self.spans, num_decodes,
        )  # fmt: skip


def pack(step: Step, block_size: int, pad_to: int = 0) -> PackedStep:
    """Lays a step out. `pad_to` adds empty one-row sequences, to fit a CUDA graph of that size.

    A section's offset depends only on the counts of tokens, sequences and sampled rows. The block
    tables come last, so that one graph serves sequences of any length.
    """
    tokens: list[int] = []
    positions: list[int] = []
    block_ids: list[int] = []
    scored_rows: list[int] = []
    logit_rows, spans = [], []
    for chunk in step:
        spans.append(Span(len(tokens), chunk.end - chunk.start, chunk.end, len(block_ids)))
        tokens += chunk.sequence.tokens[chunk.start : chunk.end]
        positions += range(chunk.start, chunk.end)
        block_ids += chunk.sequence.blocks[: -(-chunk.end // block_size)]
        if chunk.scored:
            scored_rows += range(
                len(tokens) - chunk.end + chunk.scored.start, len(tokens) - chunk.end + chunk.scored.stop
            )
        if chunk.samples:
            logit_rows.append(len(tokens) - 1)

    table = np.array(block_ids, np.int32)
    block, offset = np.divmod(np.array(positions, np.int32), block_size)
    first_blocks = np.array([span.first_block for span in spans], np.int32)
    slots = table[first_blocks.repeat([span.num_rows for span in spans]) + block] * block_size + offset

    padding = range(len(tokens), len(tokens) + pad_to - len(step))
    spans += [Span(row, 1, 0, 0) for row in padding]
    columns: list[Any] = [
        tokens + [0] * len(padding),
        positions + [0] * len(padding),
        np.append(slots, [NO_SLOT] * len(padding)),
        [*sorted(logit_rows + scored_rows), *padding],
        [span.seq_len for span in spans],
        [0, *accumulate(span.num_rows for span in spans)],
        [span.first_block for span in spans],
        table,
    ]
    starts = [0, *accumulate(-(-len(column) // _ALIGNMENT) * _ALIGNMENT for column in columns)]
    sections = [slice(start, start + len(column)) for start, column in zip(starts, columns, strict=False)]
    data = np.zeros(starts[-1], np.int32)
    for section, column in zip(sections, columns, strict=True):
        data[section] = column
    return PackedStep(data, [*sections[:-1], slice(sections[-1].start, None)], spans)


def to_device(array: npt.NDArray[Any], device: torch.device) -> Tensor:
    """Copies through pinned memory, which unlike a plain copy does not make the host wait for the GPU."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def lay_out(
    sequences: list[tuple[int, int, list[int]]],
    block_size: int,
    device: torch.device,
    graph: tuple[int, int] | None = None,
) -> Batch:
    """A batch for checks, from each sequence's (start, end, blocks). `graph` pads it to (tokens, sequences)."""
    rows = [end - start for start, end, _ in sequences]
    tokens, count = graph or (sum(rows), len(rows))
    decodes_only = tokens == count and max(rows) == 1
    row_starts = [0, *accumulate(rows + [int(decodes_only)] * (count - len(rows)))]
    block_starts = [0, *accumulate(len(blocks) for *_, blocks in sequences)][:-1]
    places = [(at, blocks) for start, end, blocks in sequences for at in range(start, end)]
    columns = [
        [0] * tokens,
        [at for at, _ in places] + [0] * (tokens - len(places)),
        [blocks[at // block_size] * block_size + at % block_size for at, blocks in places]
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
