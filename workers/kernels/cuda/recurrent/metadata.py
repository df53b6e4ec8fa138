"""A step's sequences, listed by the kernel that takes them. It is built on the device, so a graph can hold it."""

from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor

from kvrelay.workers.kernels.cuda.card import MIN_DOT, Card
from kvrelay.workers.tensors.batch import Batch

# A list is int32 records, after one record whose first field is their count.
_RECORD = tl.constexpr(5)  # A sequence's first token, tokens, first block and earlier tokens, and a chunk's start.
_LANES = tl.constexpr(256)
_LOOSE_PROGRAMS = 8  # For each multiprocessor, where a graph's bound may be far above the work.


@dataclass(frozen=True, slots=True)
class WorkList:
    records: Tensor
    most: int  # Of the records.
    max_programs: int | None  # Each program takes every n-th piece of work, so any number is right.

    def grid(self, pieces: int) -> tuple[int]:
        """For so many pieces of work a record."""
        return (min(self.most * pieces, self.max_programs or 2**31 - 1),)


@dataclass(frozen=True, slots=True)
class RecurrentMetadata:
    decodes: WorkList  # The sequences of one token. Each padding token is listed as a sequence of none.
    prompts: WorkList  # The longer ones,
    chunks: WorkList  # and each of those again for every `chunk` tokens.
    chunk: int


def recurrent_metadata(batch: Batch, itemsize: int, card: Card) -> RecurrentMetadata:
    if "recurrent" not in batch.kernel_metadata:
        batch.kernel_metadata["recurrent"] = _build(batch, _chunk(itemsize, card), card)
    metadata: RecurrentMetadata = batch.kernel_metadata["recurrent"]
    return metadata


def _chunk(itemsize: int, card: Card) -> int:
    """Only sm_90's and sm_100's tensor cores read operands from shared memory. Elsewhere registers set the limit."""
    if itemsize == 4:
        return MIN_DOT
    return 64 if card.capability[0] in (9, 10) else 32


def _build(batch: Batch, chunk: int, card: Card) -> RecurrentMetadata:
    tokens, sequences, max_programs = len(batch.positions), len(batch.seq_lens), None
    if batch.num_decodes == sequences:
        bounds = tokens, 0, 0
    elif batch.spans:
        longer = [span.num_rows for span in batch.spans if span.num_rows > 1]
        bounds = sequences - len(longer), len(longer), sum(-(-rows // chunk) for rows in longer)
    else:  # These hold for every step that the graph may replay.
        prompts, max_programs = min(sequences, tokens // 2), _LOOSE_PROGRAMS * card.multiprocessors
        bounds = tokens, prompts, prompts + tokens // chunk
    a, b, c = (WorkList(batch.seq_lens.new_empty(1 + most, _RECORD.value), most, max_programs) for most in bounds)
    list_sequences_kernel[(1,)](
        batch.seq_lens, batch.row_starts, batch.block_starts, a.records, b.records, c.records, sequences, tokens, chunk
    )
    return RecurrentMetadata(a, b, c, chunk)


@triton.jit
def read_record(list_ptr: tl.tensor, index: tl.tensor) -> tl.tuple:
    ptr = list_ptr + (1 + index) * _RECORD
    return tl.load(ptr), tl.load(ptr + 1), tl.load(ptr + 2), tl.load(ptr + 3), tl.load(ptr + 4)


@triton.jit
def _write_records(list_ptr: tl.tensor, indices: tl.tensor, fields: tl.tuple, mask: tl.tensor) -> None:
    for field in tl.static_range(_RECORD):
        tl.store(list_ptr + (1 + indices) * _RECORD + field, fields[field], mask)


@triton.jit(
    do_not_specialize=["num_sequences", "num_tokens"],
    do_not_specialize_on_alignment=["seq_lens_ptr", "row_starts_ptr", "block_starts_ptr"],
)
def list_sequences_kernel(
    seq_lens_ptr: tl.tensor,
    row_starts_ptr: tl.tensor,
    block_starts_ptr: tl.tensor,
    decodes_ptr: tl.tensor,
    prompts_ptr: tl.tensor,
    chunks_ptr: tl.tensor,
    num_sequences: tl.tensor,
    num_tokens: tl.tensor,
    CHUNK: tl.constexpr,
) -> None:
    """One program lists them all."""
    lanes, zeros = tl.arange(0, _LANES), tl.zeros((_LANES,), tl.int32)
    decodes, prompts, chunks = tl.zeros((), tl.int32), tl.zeros((), tl.int32), tl.zeros((), tl.int32)
    for first in range(0, num_sequences, _LANES):
        sequences = first + lanes
        real = sequences < num_sequences
        first_token, seq_len = tl.load(row_starts_ptr + sequences, real, 0), tl.load(seq_lens_ptr + sequences, real, 0)
        rows = tl.load(row_starts_ptr + sequences + 1, real, 0) - first_token
        tokens, first_block = tl.minimum(rows, seq_len), tl.load(block_starts_ptr + sequences, real, 0)
        fields = first_token, tokens, first_block, seq_len - tokens, zeros
        is_decode, is_prompt = (rows == 1).to(tl.int32), (rows > 1).to(tl.int32)
        _write_records(decodes_ptr, decodes + tl.cumsum(is_decode) - 1, fields, rows == 1)
        _write_records(prompts_ptr, prompts + tl.cumsum(is_prompt) - 1, fields, rows > 1)
        counts = is_prompt * tl.cdiv(rows, CHUNK)
        first_chunk = chunks + tl.cumsum(counts) - counts
        for chunk in range(tl.max(counts)):
            chunk_fields = first_token, tokens, first_block, seq_len - tokens, zeros + chunk * CHUNK
            _write_records(chunks_ptr, first_chunk + chunk, chunk_fields, chunk < counts)
        decodes, prompts, chunks = decodes + tl.sum(is_decode), prompts + tl.sum(is_prompt), chunks + tl.sum(counts)

    real_tokens = tl.load(row_starts_ptr + num_sequences)
    for first in range(real_tokens, num_tokens, _LANES):
        padding = first + lanes
        _write_records(
            decodes_ptr, decodes + padding - real_tokens, (padding, zeros, zeros, zeros, zeros), padding < num_tokens
        )
    tl.store(decodes_ptr, decodes + num_tokens - real_tokens)
    tl.store(prompts_ptr, prompts)
    tl.store(chunks_ptr, chunks)
