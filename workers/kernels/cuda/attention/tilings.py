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
# Wider heads, where a card holds more than those would shrink to. sm_90's fastest matmul needs 64 rows.
_WIDE_ON_SM_90 = {256: Tiling(128, 32, 8, 3, 1, 512, 4), 512: Tiling(64, 16, 8, 3, 1, 512, 4)}
_LATENT_RANK = 512
_LATENT_TILINGS = {
    (8, 0): (Tiling(16, 16, 4, 3, 2, 128, 2), Tiling(32, 64, 8, 2, 1, 512, 4)),
    (9, 0): (Tiling(16, 64, 8, 3, 1, 128, 2), Tiling(64, 32, 8, 3, 1, 512, 4)),
    (10, 0): (Tiling(16, 64, 8, 3, 1, 128, 2), Tiling(32, 64, 8, 3, 1, 512, 4)),
}
_NARROW_FP8_LATENT = Tiling(16, 32, 8, 3, 1, 128, 2)
_DRAFT_ROWS = 64
_DRAFT_MIN_KEYS = 128  # With fewer, a full tile's partial result would be as large as the KV that it reads.


def tilings(
    card: Card, tile_dim: int, itemsize: int, *, is_fp8: bool = False, latent_heads: int = 0, verifies: bool = False
) -> tuple[Tiling, Tiling]:
    """For sequences with a few rows, and for the rest, which are drafts if the step `verifies` and else prompts.

    `itemsize` is the model's, and `is_fp8` is about the pool.
    """
    narrow, wide = _for_decodes_and_prompts(card, tile_dim, itemsize, is_fp8, latent_heads)
    return narrow, _for_drafts(card, tile_dim, narrow, wide) if verifies else wide


def _for_drafts(card: Card, tile_dim: int, narrow: Tiling, wide: Tiling) -> Tiling:
    """A few queries over a long context are bound by reading it, so their keys are split as a decode's are.

    A prompt's tile would be mostly padding. Half of it on half of the warps takes the same registers a thread.
    """
    drafts = replace(wide, min_keys=_DRAFT_MIN_KEYS, waves=narrow.waves)
    if wide.rows <= _DRAFT_ROWS:
        return drafts
    two_fit = tile_dim <= 128 and card.capability in _TILINGS  # In shared memory.
    return replace(drafts, rows=wide.rows // 2, warps=wide.warps // 2, resident=2 if two_fit else 1)


def _for_decodes_and_prompts(
    card: Card, tile_dim: int, itemsize: int, is_fp8: bool, latent_heads: int
) -> tuple[Tiling, Tiling]:
    """Wider heads get smaller tiles, to fit the same memory. Widening FP8 takes registers too."""
    narrow, wide = _TILINGS.get(card.capability, _SMALL_MEMORY)
    shrink = max(1, tile_dim * itemsize // 256)
    narrow, wide = (replace(tiling, keys=max(MIN_DOT, tiling.keys // shrink)) for tiling in (narrow, wide))
    if itemsize == 4:  # Without tensor cores, both operands of a matmul are in registers.
        rows, stages = 32 if shrink <= 2 and not is_fp8 else MIN_DOT, 2 if shrink <= 4 else 1
        sizes = {"keys": MIN_DOT, "warps": 8 if shrink > 4 or is_fp8 else 4, "stages": stages}
        return replace(narrow, **sizes), replace(wide, rows=rows, **sizes)
    wide = replace(wide, rows=max(MIN_DOT, wide.rows // shrink))
    if is_fp8 and tile_dim <= 64:  # Or too few bytes would be on their way at once.
        narrow = replace(narrow, keys=2 * narrow.keys)
    if shrink > 2:  # The keys can be no fewer, so a program takes more memory.
        narrow = replace(narrow, resident=narrow.resident - 1)
    if latent_heads and tile_dim == _LATENT_RANK:
        narrow, wide = (_NARROW_FP8_LATENT, wide) if is_fp8 else _LATENT_TILINGS.get(card.capability, (narrow, wide))
        if latent_heads > narrow.rows:  # Each tile of a token's heads reads all of its keys.
            narrow = replace(wide, min_keys=narrow.min_keys, waves=narrow.waves)
    elif card.capability == (9, 0) and not is_fp8 and not latent_heads:
        wide = _WIDE_ON_SM_90.get(tile_dim, wide)
    return narrow, wide
