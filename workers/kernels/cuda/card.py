"""What depends on the GPU's architecture: its size, and overlapped kernel launches."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

MIN_DOT = 16  # The shortest side that `tl.dot` takes.


def dot_side(length: int) -> int:
    """The side of a tile that holds so many elements, and that `tl.dot` takes."""
    return max(MIN_DOT, 1 << (length - 1).bit_length())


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
