"""What depends on the GPU's architecture: overlapped kernel launches, and the sizes of attention's tiles."""

from dataclasses import dataclass, replace

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

MIN_DOT = 16  # The shortest side that `tl.dot` takes.


@dataclass(frozen=True, slots=True)
class Card:
    multiprocessors: int
    capability: tuple[int, int] = (8, 0)

    @classmethod
    def of(cls, device: torch.device) -> "Card":
        """Off a GPU, where Triton's interpreter runs the kernels, a small card."""
        if device.type != "cuda":
            return cls(4)
        properties = torch.cuda.get_device_properties(device)
        return cls(properties.multi_processor_count, (properties.major, properties.minor))

    @property
    def overlap(self) -> dict[str, bool]:
        """Options for programmatic dependent launch (PDL): a kernel starts while the last one ends. Not yet timed."""
        return {"PDL": True, "launch_pdl": True} if self.capability == (9, 0) else {"PDL": False}


@triton.jit
def wait_for_inputs(PDL: tl.constexpr) -> None:
    """Under PDL, waits for the kernel before, and lets the next one start.

    Every program must call it. Before that it may read only weights, and write nothing.
    """
    if PDL:
        gdc_wait()
        gdc_launch_dependents()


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
