"""A sum across ranks in one launch: each rank writes its values into every rank's inbox, and adds up its own.

A 64-bit word holds 32 bits of values beside the number of the call, as in NCCL's low-latency protocol. A word arrives
whole, so a reader that sees the number has the values, and no fence or flag is needed.

Calls alternate between two halves of the inbox. A rank can start call n + 2 only when it has every peer's words of
n + 1, which each sent after it had read n. Nothing unread is therefore overwritten.

It has run only in Triton's interpreter, between processes that share host memory.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

DTYPES = (torch.bfloat16, torch.float16, torch.float32)

_TILE = 512  # Words a program.
_MOST_SENT = 2**19  # Bytes of values, to all peers together. A ring sends less, so large sums are left to NCCL.
_ENDLESS = 2**31 - 1  # Polls: many minutes.


def inbox_bytes(ranks: int) -> int:
    """An inbox is int64 [tiles, 2 halves, ranks, words a tile], and starts as zeros."""
    return _tiles(ranks) * 2 * ranks * _TILE * 8


def _tiles(ranks: int) -> int:
    return _MOST_SENT // max(ranks - 1, 1) // (4 * _TILE)


class OneShotSum:
    def __init__(self, inboxes: list[int], rank: int, device: torch.device) -> None:
        """`inboxes` has each rank's address, as this process sees it."""
        self.most_bytes = _tiles(len(inboxes)) * _TILE * 4
        self._rank = rank
        self._inboxes = torch.tensor(inboxes, device=device)
        # Counted on the device, so that a graph's replays count too.
        self._calls = torch.zeros(_tiles(len(inboxes)), dtype=torch.int32, device=device)

    def takes(self, x: Tensor) -> bool:
        return x.dtype in DTYPES and x.numel() * x.itemsize <= self.most_bytes

    def __call__(self, x: Tensor, polls: int = _ENDLESS) -> Tensor:
        """In place, in float32 and in the ranks' order. It gives NaN where a peer is still missing after `polls`."""
        assert x.is_contiguous() and self.takes(x)
        ranks = len(self._inboxes)
        all_reduce_kernel[(triton.cdiv(x.numel() * x.itemsize, 4 * _TILE),)](
            x, self._inboxes, self._calls, x.numel(), self._rank, polls, ranks, _TILE, num_warps=8
        )
        return x


@triton.jit(do_not_specialize=["count", "rank", "polls"], do_not_specialize_on_alignment=["x_ptr"])
def all_reduce_kernel(
    x_ptr: tl.tensor,
    inboxes_ptr: tl.tensor,
    calls_ptr: tl.tensor,
    count: tl.tensor,
    rank: tl.tensor,
    polls: tl.tensor,
    RANKS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Each program always sends its whole tile, so no word is old enough to match a number that has wrapped round."""
    dtype: tl.constexpr = x_ptr.dtype.element_ty
    PAIRED: tl.constexpr = dtype.primitive_bitwidth == 16  # A word then holds two values, a tile apart.
    unsigned: tl.constexpr = tl.uint16 if PAIRED else tl.uint32
    tile, words = tl.program_id(0), tl.arange(0, TILE)
    places = tile * (2 * TILE if PAIRED else TILE) + words
    call = tl.load(calls_ptr + tile).to(tl.uint32, bitcast=True) + 1
    slots = (tile * 2 + (call & 1).to(tl.int32)) * RANKS * TILE + words

    sent = tl.load(x_ptr + places, mask=places < count, other=0.0).to(unsigned, bitcast=True).to(tl.uint64)
    if PAIRED:
        second = tl.load(x_ptr + places + TILE, mask=places + TILE < count, other=0.0)
        sent |= second.to(unsigned, bitcast=True).to(tl.uint64) << 16
    sent |= call.to(tl.uint64) << 32
    for peer in tl.static_range(RANKS):
        inbox_ptr = tl.load(inboxes_ptr + peer).to(tl.pointer_type(tl.uint64))
        tl.store(inbox_ptr + slots + rank * TILE, sent, cache_modifier=".wt")

    own_ptrs = tl.load(inboxes_ptr + rank).to(tl.pointer_type(tl.uint64)) + slots
    low, high, missing = tl.zeros((TILE,), tl.float32), tl.zeros((TILE,), tl.float32), tl.full((), 1, tl.int32)
    while (missing > 0) & (polls > 0):
        low, high, late = tl.zeros_like(low), tl.zeros_like(high), tl.zeros((TILE,), tl.int32)
        for peer in tl.static_range(RANKS):
            got = tl.load(own_ptrs + peer * TILE, volatile=True)
            late |= ((got >> 32).to(tl.uint32) != call).to(tl.int32)
            low += got.to(unsigned).to(dtype, bitcast=True).to(tl.float32)
            if PAIRED:
                high += (got >> 16).to(unsigned).to(dtype, bitcast=True).to(tl.float32)
        missing, polls = tl.max(late), polls - 1
    tl.store(x_ptr + places, tl.where(missing > 0, float("nan"), low).to(dtype), mask=places < count)
    if PAIRED:
        tl.store(x_ptr + places + TILE, tl.where(missing > 0, float("nan"), high).to(dtype), mask=places + TILE < count)
    tl.store(calls_ptr + tile, call.to(tl.int32, bitcast=True))
