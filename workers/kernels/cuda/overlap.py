"""Programmatic dependent launch: a kernel starts while the one before it ends. See `Card.overlap`.

Its gain has not been measured.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@triton.jit
def wait_for_inputs(PDL: tl.constexpr) -> None:
    """Waits for the kernel before, and lets the next one start.

    Every program must call it. Before that it may read only weights, and write nothing.
    """
    if PDL:
        gdc_wait()
        gdc_launch_dependents()
