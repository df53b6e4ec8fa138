"""Attention's metadata: a step's work as items of similar size. It is built on the device, so a graph can hold it.

A sequence's queries for one KV head are packed as rows of (token, head in the group), and divided into tiles. An
item is a tile and one part of its keys, and stands for a program for each KV head. A sequence is split into parts
in proportion to its share of the step's work. The parts' results go to rows of `partials`, and are then merged.

Sequences that fit a narrow tile have one list of items, and the rest another. Each list has the longest items first.

Lengths of contexts are read only on the device. In a step with drafts, the host's may be too high.
"""

from collections.abc import Collection
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvrelay.workers.kernels.cuda.attention.tilings import Tiling
from kvrelay.workers.kernels.cuda.card import Card
from kvrelay.workers.tensors.batch import Batch

# A list is int32 records, after one record whose first field is their count.
ITEM = tl.constexpr(8)  # first token, tokens, seq_len, first block, tile, part, parts, first partial
MERGE = tl.constexpr(4)  # token, first partial, parts. A padding token has no parts.
_CHUNK = tl.constexpr(256)
_PARTS_FOR_BALANCE = tl.constexpr(4)  # Parts are whole, so with fewer, rounding leaves much of the card idle.


@dataclass(frozen=True, slots=True)
class Launch:
    tiling: Tiling
    items: Tensor
    programs: int  # Each takes every `programs`-th piece of work, so any number is right.


@dataclass(frozen=True, slots=True)
class AttentionMetadata:
    launches: list[Launch]
    merges: Tensor
    partials: Tensor  # [rows, heads, dim], float32. A token's parts are adjacent rows.
    log_totals: Tensor  # [rows, heads]: log2 of each part's sum of weights.


def build_attention_metadata(
    batch: Batch,
    out: Tensor,
    kv_heads: int,
    window: int,
    card: Card,
    tilings: tuple[Tiling, Tiling],
    left_out: Collection[int] = (),
) -> AttentionMetadata:
    """For a result like `out`. `left_out` are sequences, by index, that a library attends to."""
    tokens, heads, dim = out.shape
    group, sequences = heads // kv_heads, len(batch.seq_lens)
    narrow, wide = tilings
    few = max(1, narrow.rows // group)
    if batch.spans:
        rows = [span.num_rows for index, span in enumerate(batch.spans) if index not in left_out]
        narrow_tiles = sum(-(-count * group // narrow.rows) for count in rows if count <= few)
        wide_tiles = sum(-(-count * group // wide.rows) for count in rows if count > few)
    else:  # Bounds that hold for every step that the graph may replay.
        narrow_tiles = sequences * -(-group // narrow.rows)
        most_wide = 0 if batch.num_decodes == sequences else min(sequences, tokens // (few + 1))
        wide_tiles = tokens * group // wide.rows + most_wide if most_wide else 0

    launches, settings, partial_rows = [], [], 0
    for tiling, tiles in (narrow, narrow_tiles), (wide, wide_tiles):
        resident = card.multiprocessors * tiling.resident
        wave = max(1, resident // kv_heads)
        parts = wave * tiling.waves * (tiling.min_keys + 1) // tiling.min_keys
        most = tiles + parts
        # A graph's bound on wide tiles is loose, and an idle program holds a multiprocessor for a microsecond.
        programs = resident if tiling is wide and not batch.spans else most * kv_heads
        launches.append(Launch(tiling, batch.seq_lens.new_empty(1 + most, ITEM.value), programs if tiles else 0))
        settings += [tiling.rows, tiling.min_keys, wave, tiling.waves]
        if tiles or batch.spans:  # Every eager step takes the same room, so that the warm-up has reserved it.
            partial_rows += -(-parts * tiling.rows // group)
    merges = batch.seq_lens.new_empty(1 + tokens, MERGE.value)
    seq_lens = batch.seq_lens.clone() if left_out else batch.seq_lens
    for index in left_out:
        seq_lens[index].fill_(-1)
    metadata_kernel[(sequences,)](
        seq_lens, batch.row_starts, batch.block_starts, launches[0].items, launches[1].items, merges,
        tokens, window or 2**30, group, few, *settings,
    )  # fmt: skip
    partials = out.new_empty((partial_rows, heads, dim), dtype=torch.float32)
    log_totals = partials.new_empty(partial_rows, heads)
    # No graph has an image, so the warm-up's step with one must compile both tilings, which an empty launch does.
    launches = [launch for launch in launches if launch.programs or batch.last_seen is not None]
    return AttentionMetadata(launches, merges, partials, log_totals)


@triton.jit
def _measure(
    sequences: tl.tensor, seq_lens_ptr: tl.tensor, row_starts_ptr: tl.tensor, shape: tl.tuple
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Whether each sequence is wide, its tokens, its tiles, and the keys that a tile reads on average."""
    window, group, few, narrow_rows, wide_rows = shape
    real = sequences < tl.num_programs(0)
    tokens = tl.load(row_starts_ptr + sequences + 1, real, 0) - tl.load(row_starts_ptr + sequences, real, 0)
    seq_lens = tl.load(seq_lens_ptr + sequences, real, 0)
    tokens = tl.where(seq_lens < 0, 0, tokens)  # Left out.
    keys = tl.minimum(seq_lens - tokens // 2, window)
    is_wide = tokens > few
    return is_wide, tokens, tl.cdiv(tokens * group, tl.where(is_wide, wide_rows, narrow_rows)), keys


@triton.jit
def _count_parts(is_wide: tl.tensor, keys: tl.tensor, narrow_keys: tl.tensor, wide_keys: tl.tensor) -> tl.tensor:
    return tl.maximum(keys // tl.where(is_wide, wide_keys, narrow_keys), 1)


@triton.jit
def _part_length(
    tiles: tl.tensor, work: tl.tensor, min_keys: tl.tensor, wave: tl.tensor, waves: tl.tensor
) -> tl.tensor:
    """The fewest keys in a part, such that the parts of split sequences fill a whole number of waves.

    It is rounded down, so that a lone sequence gets all of them. `min_keys` bounds the excess.
    """
    items = wave * tl.minimum(tl.maximum(tl.cdiv(tl.sum(tiles) * _PARTS_FOR_BALANCE, wave), 1), waves)
    return tl.maximum(tl.sum(work) // items, min_keys).to(tl.int32)


@triton.jit(
    do_not_specialize=[
        "num_tokens", "window", "group", "few", "narrow_rows", "narrow_min_keys", "narrow_wave", "narrow_waves",
        "wide_rows", "wide_min_keys", "wide_wave", "wide_waves",
    ],
    do_not_specialize_on_alignment=["seq_lens_ptr", "row_starts_ptr", "block_starts_ptr"],
)  # fmt: skip
def metadata_kernel(
    seq_lens_ptr: tl.tensor,
    row_starts_ptr: tl.tensor,
    block_starts_ptr: tl.tensor,
    narrow_ptr: tl.tensor,
    wide_ptr: tl.tensor,
    merges_ptr: tl.tensor,
    num_tokens: tl.tensor,
    window: tl.tensor,
    group: tl.tensor,
    few: tl.tensor,
    narrow_rows: tl.tensor,
    narrow_min_keys: tl.tensor,
    narrow_wave: tl.tensor,
    narrow_waves: tl.tensor,
    wide_rows: tl.tensor,
    wide_min_keys: tl.tensor,
    wide_wave: tl.tensor,
    wide_waves: tl.tensor,
) -> None:
    """One program a sequence. Each works out every sequence's parts, to find where its own records go."""
    me, count, lanes = tl.program_id(0), tl.num_programs(0), tl.arange(0, _CHUNK)
    shape = window, group, few, narrow_rows, wide_rows
    zeros = tl.zeros((_CHUNK,), tl.int32)

    narrow_long, wide_long, narrow_work, wide_work = zeros, zeros, zeros.to(tl.int64), zeros.to(tl.int64)
    for first in range(0, count, _CHUNK):
        is_wide, tokens, tiles, keys = _measure(first + lanes, seq_lens_ptr, row_starts_ptr, shape)
        narrow_long += tl.where(~is_wide & (keys >= 2 * narrow_min_keys), tiles, 0)
        wide_long += tl.where(is_wide & (keys >= 2 * wide_min_keys), tiles, 0)
        narrow_work += tl.where(is_wide, 0, tiles.to(tl.int64) * keys)
        wide_work += tl.where(is_wide, tiles.to(tl.int64) * keys, 0)
    narrow_keys = _part_length(narrow_long, narrow_work, narrow_min_keys, narrow_wave, narrow_waves)
    wide_keys = _part_length(wide_long, wide_work, wide_min_keys, wide_wave, wide_waves)

    i_am_wide, my_tokens, my_tiles, my_keys = _measure(me, seq_lens_ptr, row_starts_ptr, shape)
    my_parts = _count_parts(i_am_wide, my_keys, narrow_keys, wide_keys)
    items_before, merges_before, partials_before = zeros, zeros, zeros
    narrow_items, wide_items, all_merges = zeros, zeros, zeros
    for first in range(0, count, _CHUNK):
        is_wide, tokens, tiles, keys = _measure(first + lanes, seq_lens_ptr, row_starts_ptr, shape)
        parts = _count_parts(is_wide, keys, narrow_keys, wide_keys)
        earlier, longer_by = first + lanes < me, keys // parts - my_keys // my_parts
        ahead = (is_wide == i_am_wide) & ((longer_by > 0) | ((longer_by == 0) & earlier))
        merged = tl.where(parts > 1, tokens, 0)
        items_before += tl.where(ahead, tiles * parts, 0)
        merges_before += tl.where(earlier, merged, 0)
        partials_before += tl.where(earlier, merged * parts, 0)
        narrow_items += tl.where(is_wide, 0, tiles * parts)
        wide_items += tl.where(is_wide, tiles * parts, 0)
        all_merges += merged

    first_token, first_partial = tl.load(row_starts_ptr + me), tl.sum(partials_before)
    items_ptr = tl.where(i_am_wide, wide_ptr, narrow_ptr) + (1 + tl.sum(items_before)) * ITEM
    for first in range(0, my_tiles * my_parts, _CHUNK):
        item = first + lanes
        fields = (
            first_token, my_tokens, tl.load(seq_lens_ptr + me), tl.load(block_starts_ptr + me),
            my_tiles - 1 - item // my_parts, item % my_parts, my_parts, first_partial,
        )  # fmt: skip
        for field in tl.static_range(ITEM):
            tl.store(items_ptr + item * ITEM + field, fields[field], item < my_tiles * my_parts)
    if my_parts > 1:
        _list_merges(merges_ptr + tl.sum(merges_before) * MERGE, first_token, my_tokens, first_partial, my_parts)
    if me == 0:
        real_tokens, num_merges = tl.load(row_starts_ptr + count), tl.sum(all_merges)
        _list_merges(merges_ptr + num_merges * MERGE, real_tokens, num_tokens - real_tokens, 0, 0)
        tl.store(merges_ptr, num_merges + num_tokens - real_tokens)
        tl.store(narrow_ptr, tl.sum(narrow_items))
        tl.store(wide_ptr, tl.sum(wide_items))


@triton.jit
def _list_merges(
    merges_ptr: tl.tensor, first_token: tl.tensor, tokens: tl.tensor, first_partial: tl.tensor, parts: tl.tensor
) -> None:
    for first in range(0, tokens, _CHUNK):
        token = first + tl.arange(0, _CHUNK)
        record_ptr = merges_ptr + (1 + token) * MERGE
        tl.store(record_ptr, first_token + token, token < tokens)
        tl.store(record_ptr + 1, first_partial + token * parts, token < tokens)
        tl.store(record_ptr + 2, parts, token < tokens)
