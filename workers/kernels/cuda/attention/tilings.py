"""The sizes of attention's tiles on each kind of card."""

from dataclasses import dataclass, replace

from kvrelay.workers.kernels.cuda.card import MIN_DOT, Card


@dataclass(frozen=True, slots=True)
class Tiling:
    """How one attention launch divides its work."""

    rows: int  # Of a tile of queries. A row is one head of one token.
    keys: int  # Read in each turn of the loop.
    warps: int
    stages: int  # Tiles of keys and values in shared memory. All but one are loading.
    resident: int  # Programs that a multiprocessor holds at once.
    min_keys: int  # A shorter range does not pay for its merge.
    waves: int  # Splitting makes at most this many times as many programs as the card holds.


# (narrow, wide) for 16-bit heads of 128. They are chosen to fit without a spill, and none has been timed.
_SMALL_MEMORY = Tiling(16, 32, 4, 3, 2, 128, 2), Tiling(128, 32, 8, 3, 1, 512, 4)  # 99 KiB, as on sm_89 and sm_120.
_TILINGS = {
    (8, 0): (Tiling(16, 64, 4, 3, 2, 128, 2), Tiling(128, 32, 8, 3, 1, 512, 4)),
    (9, 0): (Tiling(16, 64, 4, 3, 3, 64, 2), Tiling(128, 64, 8, 3, 1, 512, 4)),
    (10, 0): (Tiling(16, 64, 4, 3, 3, 64, 2), Tiling(128, 32, 8, 3, 1, 512, 4)),
}


def tilings(card: Card, tile_dim: int, itemsize: int) -> tuple[Tiling, Tiling]:
    """For sequences with a few rows, and for the rest. Wider heads get smaller tiles, to fit the same memory."""
    narrow, wide = _TILINGS.get(card.capability, _SMALL_MEMORY)
    shrink = max(1, tile_dim * itemsize // 256)
    narrow, wide = (replace(tiling, keys=max(MIN_DOT, tiling.keys // shrink)) for tiling in (narrow, wide))
    if itemsize == 4:  # Without tensor cores, both operands of a matmul are in registers.
        rows = 32 if shrink <= 2 else MIN_DOT
        return replace(narrow, keys=MIN_DOT, stages=2), replace(wide, rows=rows, keys=MIN_DOT, warps=4, stages=2)
    return narrow, replace(wide, rows=max(MIN_DOT, wide.rows // shrink))
