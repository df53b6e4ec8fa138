"""LoRA in Triton: each row's own adapter is added to a linear layer's result, in two launches.

Once a pass, the rows are listed in tiles that have one slot each. The host never learns how many tiles there are, so
a CUDA graph can hold it all. `shrink` multiplies a tile by A of all the layer's parts, with the depth split if the
tiles are few. `expand` adds the splits in a fixed order, multiplies by B, and adds that to the result.

A layer's sizes are runtime arguments, so layers with as many parts share their compiled kernels.
"""

from dataclasses import dataclass
from itertools import pairwise
from math import prod
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvrelay.workers.engine.step import NO_ADAPTER
from kvrelay.workers.kernels.checked import compare
from kvrelay.workers.kernels.cuda.card import MIN_DOT, Card, dot_side, wait_for_inputs
from kvrelay.workers.kernels.specs import AdapterRows, LoraWeights

MOST_SHORT_ROWS = 256  # Of a product that takes short tiles.
_MOST_SPLITS = 8  # Each tile of columns reads all of them again.
_EXPANDING_EACH = 8  # Programs for each multiprocessor.
_LISTED_AT_ONCE, _COUNTED_AT_ONCE = 1024, 4096
_REGISTERS = 255  # With no limit given, ptxas spills a few to reach a round number.
_RANK_STEP = tl.constexpr(MIN_DOT)  # A part's sums are padded to a multiple, which keeps their loads aligned.


@dataclass(frozen=True, slots=True)
class _Tiles:
    rows: int
    depth: int  # Read in each turn of `shrink`.
    sums: int  # The most that a program of `shrink` works out for a row.
    stages: int
    rank: int  # The most that is read in each turn of `expand`.
    columns: int  # Of the result.
    splits: int  # Whose sums `expand` loads at once.
    registers: int = _REGISTERS  # Of `expand`. Tall tiles are bound by memory, so four should fit a multiprocessor.


# They fit each architecture with no spill, and are not timed.
_SHORT = _Tiles(rows=16, depth=128, sums=64, stages=4, rank=32, columns=256, splits=8)
_TALL = _Tiles(rows=64, depth=128, sums=64, stages=3, rank=16, columns=64, splits=2, registers=128)
# For operands that stay in registers: those of exact float32 matmuls, and rows that are not aligned.
_SMALL = _Tiles(rows=16, depth=32, sums=32, stages=2, rank=16, columns=64, splits=2)


class RowTiles(NamedTuple):
    """int32. Only the first `used` tiles are written."""

    used: Tensor  # [1]
    slots: Tensor  # [most tiles]
    rows: Tensor  # [most tiles, height], with -1 after a slot's last row.


class GroupedLora:
    """The first call for a layer's shape, which is the warm-up's, compiles and checks the kernels for each height."""

    def __init__(self, card: Card) -> None:
        self._card = card
        self._checked: set[object] = set()

    def add(self, out: Tensor, x: Tensor, weights: LoraWeights, rows: AdapterRows) -> Tensor:
        assert x.stride(1) == out.stride(1) == 1 and len(x) == len(out) == len(rows.slots)
        if (kind := (weights.a.shape[1:], weights.edges, x.dtype)) not in self._checked:
            self._check(out, x, weights)
            self._checked.add(kind)
        return self._add(out, x, weights, rows) if len(x) else out

    def _add(self, out: Tensor, x: Tensor, weights: LoraWeights, rows: AdapterRows) -> Tensor:
        (num_slots, parts, most_rank, depth), card = weights.a.shape, self._card
        tiles = _SMALL if x.itemsize == 4 or depth % 16 else _SHORT if len(x) <= MOST_SHORT_ROWS else _TALL
        if (key := ("lora", num_slots, tiles.rows)) not in rows.kernel_metadata:
            rows.kernel_metadata[key] = list_tiles(rows.slots, num_slots, tiles.rows)
        listed: RowTiles = rows.kernel_metadata[key]

        width = parts * triton.cdiv(most_rank, MIN_DOT) * MIN_DOT
        tile_sums, turns = min(dot_side(width), tiles.sums), triton.cdiv(depth, tiles.depth)
        wanted = card.multiprocessors * 3 // 2 // triton.cdiv(len(x), tiles.rows)
        each = triton.cdiv(turns, max(1, min(wanted, _MOST_SPLITS)))
        sums = x.new_empty((triton.cdiv(turns, each), len(x), width), dtype=torch.float32)
        shrink_kernel[len(listed.slots), triton.cdiv(width, tile_sums), len(sums)](
            x, weights.a, weights.ranks, sums, *listed, len(x), each, parts, most_rank, depth, x.stride(0), width,
            tiles.rows, tile_sums, tiles.depth, num_stages=tiles.stages, maxnreg=_REGISTERS, **card.overlap,
        )  # fmt: skip
        column_tiles = sum(triton.cdiv(end - first, tiles.columns) for first, end in pairwise(weights.edges))
        # Columns that are not aligned are loaded one by one, each into a register of its own.
        registers = _REGISTERS if any(it % 16 for it in (*weights.edges, out.stride(0))) else tiles.registers
        expand_kernel[(min(len(listed.slots) * column_tiles, _EXPANDING_EACH * card.multiprocessors),)](
            sums, weights.b, weights.ranks, out, *listed, len(x), len(sums), column_tiles, most_rank, weights.edges,
            weights.b.shape[2], out.stride(0), width, tiles.rows, min(dot_side(most_rank), tiles.rank), tiles.columns,
            tiles.splits, num_stages=1, maxnreg=registers, **card.overlap,
        )  # fmt: skip
        return out

    def _check(self, out: Tensor, x: Tensor, like: LoraWeights) -> None:
        """On made-up adapters, as the real slots are still empty. Each height has few rows, and so splits the most."""
        generator = torch.Generator(x.device).manual_seed(0)

        def normal(tensor: Tensor, count: int, deviation: float) -> Tensor:
            _, *shape = tensor.shape  # A tensor of one row may give any stride for its rows.
            strides = max(tensor.stride(0), prod(shape)), *tensor.stride()[1:]
            made_up = tensor.new_empty_strided((count, *shape), strides)
            return made_up.normal_(0, deviation, generator=generator)

        _, _, rank, depth = like.a.shape
        a, b = normal(like.a, 2, depth**-0.5), normal(like.b, 2, rank**-0.5)
        weights = LoraWeights(a, b, like.ranks.new_full((2,), rank), like.edges)
        for count in 3, MOST_SHORT_ROWS + 1:
            inputs, actual = normal(x, count, 1), normal(out, count, 1)
            slots, expected = like.ranks.new_full((count,), NO_ADAPTER), actual.to(torch.float32, copy=True)
            for slot, row in enumerate((count - 1, 0)):
                slots[row].fill_(slot)
                for part, (first, end) in enumerate(pairwise(like.edges)):
                    shrunk = inputs[row].float() @ a[slot, part].float().T
                    expected[row, first:end] += shrunk @ b[slot, :, first:end].float()
            self._add(actual, inputs, weights, AdapterRows(slots))
            # As one row, since a layer may have so few outputs that all of a row's are near zero.
            name = f"the adapters' product of {out.shape[1]} by {depth}"
            compare(name, actual.reshape(1, -1), expected.reshape(1, -1), x.dtype)


def list_tiles(slots: Tensor, num_slots: int, height: int) -> RowTiles:
    assert slots.is_contiguous()
    most = min(len(slots), (len(slots) + num_slots * (height - 1)) // height)  # Each slot's last may have one row.
    listed = RowTiles(slots.new_empty(1), slots.new_empty(most), slots.new_empty(most, height))
    tile_slots = triton.next_power_of_2(num_slots)
    counted = min(_LISTED_AT_ONCE, _COUNTED_AT_ONCE // tile_slots)
    list_tiles_kernel[(num_slots,)](
        slots, *listed, len(slots), height, tile_slots, counted, _LISTED_AT_ONCE, maxnreg=_REGISTERS
    )
    return listed


@triton.jit(do_not_specialize=["num_rows", "height"], do_not_specialize_on_alignment=["slots_ptr"])
def list_tiles_kernel(
    slots_ptr: tl.tensor,
    used_ptr: tl.tensor,
    tile_slots_ptr: tl.tensor,
    tile_rows_ptr: tl.tensor,
    num_rows: tl.tensor,
    height: tl.tensor,
    TILE_SLOTS: tl.constexpr,
    COUNTED: tl.constexpr,
    LISTED: tl.constexpr,
) -> None:
    """One program a slot. It counts every slot's rows, and lists its own after the tiles of the slots before it."""
    me, every, lanes = tl.program_id(0), tl.arange(0, TILE_SLOTS), tl.arange(0, LISTED)
    matches = tl.zeros((TILE_SLOTS, COUNTED), tl.int32)
    for first in range(0, num_rows, COUNTED):
        counted = first + tl.arange(0, COUNTED)
        matches += (tl.load(slots_ptr + counted, counted < num_rows, -1)[None, :] == every[:, None]).to(tl.int32)
    tiles = tl.cdiv(tl.sum(matches, 1), height)
    if me == 0:
        tl.store(used_ptr, tl.sum(tiles))
    place = tl.sum(tl.where(every < me, tiles, 0)) * height
    end = place + tl.sum(tl.where(every == me, tiles, 0)) * height
    for first in range(0, num_rows, LISTED):
        is_mine = tl.load(slots_ptr + first + lanes, first + lanes < num_rows, -1) == me
        places = place + tl.cumsum(is_mine.to(tl.int32), 0) - 1
        tl.store(tile_rows_ptr + places, first + lanes, is_mine)
        tl.store(tile_slots_ptr + places // height, me, is_mine & (places % height == 0))
        place += tl.sum(is_mine.to(tl.int32))
    tl.store(tile_rows_ptr + place + lanes, -1, place + lanes < end)


@triton.jit(do_not_specialize=["num_rows", "turns", "parts", "most_rank"], do_not_specialize_on_alignment=["ranks_ptr"])
def shrink_kernel(
    x_ptr: tl.tensor,
    a_ptr: tl.tensor,
    ranks_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    used_ptr: tl.tensor,
    tile_slots_ptr: tl.tensor,
    tile_rows_ptr: tl.tensor,
    num_rows: tl.tensor,
    turns: tl.tensor,
    parts: tl.tensor,
    most_rank: tl.tensor,
    depth: tl.tensor,
    x_stride: tl.tensor,
    sums_stride: tl.tensor,
    TILE_ROWS: tl.constexpr,
    TILE_SUMS: tl.constexpr,
    TILE_DEPTH: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program for a tile, some of its sums, and `turns` of the depth.

    A row's sums have the parts end to end at the slot's own rank, so a low rank costs no more in a slot for high ones.
    """
    tile, first_sum, split = tl.program_id(0), tl.program_id(1) * TILE_SUMS, tl.program_id(2)
    wait_for_inputs(PDL)
    if tile < tl.load(used_ptr):
        slot = tl.load(tile_slots_ptr + tile)
        rows = tl.load(tile_rows_ptr + tile * TILE_ROWS + tl.arange(0, TILE_ROWS)).to(tl.int64)[:, None]
        rank = tl.load(ranks_ptr + slot)
        padded = tl.cdiv(rank, _RANK_STEP) * _RANK_STEP
        if first_sum < parts * padded:
            sums, depths = first_sum + tl.arange(0, TILE_SUMS)[None, :], tl.arange(0, TILE_DEPTH)
            a_rows = ((slot * parts + sums // padded) * most_rank + sums % padded).to(tl.int64)
            is_used = (sums < parts * padded) & (sums % padded < rank)
            x_ptrs, a_ptrs = x_ptr + rows * x_stride + depths[None, :], a_ptr + a_rows * depth + depths[:, None]
            total = tl.zeros((TILE_ROWS, TILE_SUMS), tl.float32)
            for turn in range(split * turns, tl.minimum((split + 1) * turns, tl.cdiv(depth, TILE_DEPTH))):
                start = turn * TILE_DEPTH
                x = tl.load(x_ptrs + start, mask=(rows >= 0) & (start + depths < depth)[None, :], other=0.0)
                a = tl.load(a_ptrs + start, mask=is_used & (start + depths < depth)[:, None], other=0.0)
                total = tl.dot(x, a, total, input_precision="ieee")
            sums_ptrs = sums_ptr + (split * num_rows + rows) * sums_stride + sums
            tl.store(sums_ptrs, total, mask=(rows >= 0) & (sums < parts * padded))


@triton.jit
def _find_columns(index: tl.tensor, edges: tl.tuple, TILE_COLUMNS: tl.constexpr) -> tl.tuple:
    """The part that has that tile of columns, the tile's first column, and the part's end."""
    part, first, end = tl.zeros((), tl.int32), edges[0] + index * TILE_COLUMNS, edges[1]
    for later in tl.static_range(1, len(edges) - 1):
        index -= (edges[later] - edges[later - 1] + TILE_COLUMNS - 1) // TILE_COLUMNS
        part = tl.where(index >= 0, later, part)
        first = tl.where(index >= 0, edges[later] + index * TILE_COLUMNS, first)
        end = tl.where(index >= 0, edges[later + 1], end)
    return part, first, end


@triton.jit(
    do_not_specialize=["num_rows", "splits", "column_tiles", "most_rank"], do_not_specialize_on_alignment=["ranks_ptr"]
)
def expand_kernel(
    sums_ptr: tl.tensor,
    b_ptr: tl.tensor,
    ranks_ptr: tl.tensor,
    out_ptr: tl.tensor,
    used_ptr: tl.tensor,
    tile_slots_ptr: tl.tensor,
    tile_rows_ptr: tl.tensor,
    num_rows: tl.tensor,
    splits: tl.tensor,
    column_tiles: tl.tensor,
    most_rank: tl.tensor,
    edges: tl.tuple,
    b_stride: tl.tensor,
    out_stride: tl.tensor,
    sums_stride: tl.tensor,
    TILE_ROWS: tl.constexpr,
    TILE_RANK: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
    TILE_SPLITS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A piece of work is a tile of rows and one of a part's columns. The sums are rounded to the model's dtype."""
    wait_for_inputs(PDL)
    for work in tl.range(tl.program_id(0), tl.load(used_ptr) * column_tiles, tl.num_programs(0), disable_licm=True):
        tile = work // column_tiles
        slot = tl.load(tile_slots_ptr + tile)
        rows = tl.load(tile_rows_ptr + tile * TILE_ROWS + tl.arange(0, TILE_ROWS)).to(tl.int64)[:, None]
        rank = tl.load(ranks_ptr + slot)
        if rank > 0:
            part, first, end = _find_columns(work % column_tiles, edges, TILE_COLUMNS)
            columns, padded = first + tl.arange(0, TILE_COLUMNS)[None, :], tl.cdiv(rank, _RANK_STEP) * _RANK_STEP
            out_ptrs, inside = out_ptr + rows * out_stride + columns, (rows >= 0) & (columns < end)
            before = tl.load(out_ptrs, mask=inside, other=0.0)
            total = tl.zeros((TILE_ROWS, TILE_COLUMNS), tl.float32)
            for turn in range(tl.cdiv(rank, TILE_RANK)):
                ranks = turn * TILE_RANK + tl.arange(0, TILE_RANK)
                b_ptrs = b_ptr + (slot * most_rank + ranks).to(tl.int64)[:, None] * b_stride + columns
                b = tl.load(b_ptrs, mask=(ranks < rank)[:, None] & (columns < end), other=0.0)
                sums_ptrs = sums_ptr + rows * sums_stride + (part * padded + ranks)[None, :]
                is_written = (rows >= 0) & (ranks < padded)[None, :]
                shrunk = tl.zeros((TILE_ROWS, TILE_RANK), tl.float32)
                for first_split in range(0, splits, TILE_SPLITS):
                    for split in tl.static_range(TILE_SPLITS):
                        shrunk += tl.load(sums_ptrs, mask=is_written & (first_split + split < splits), other=0.0)
                        sums_ptrs += num_rows * sums_stride
                total = tl.dot(shrunk.to(b.dtype), b, total, input_precision="ieee")
            tl.store(out_ptrs, (before.to(tl.float32) + total).to(before.dtype), mask=inside)
