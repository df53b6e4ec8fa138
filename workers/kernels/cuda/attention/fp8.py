"""An FP8 pool's e4m3 values. Kernels take such a pool as int8, since before sm_89 Triton refuses the type."""

import triton
import triton.language as tl


@triton.jit
def to_pool(x: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """The bits of x / scale, clamped and rounded to the nearest even. With no `scale`, the pool is not FP8.

    A store is small, so every card uses integer operations.
    """
    if scale is not None:
        wide = x.to(tl.float32) / scale
        size = tl.minimum(tl.abs(wide), 448.0)
        bits = size.to(tl.int32, bitcast=True)
        normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - ((127 - 7) << 3)
        subnormal = (size + 2.0**14).to(tl.int32, bitcast=True) & 0xF  # The sum's last bit is worth 2**-9.
        sign = (wide.to(tl.int32, bitcast=True) >> 24) & 0x80
        x = (tl.where(size < 2.0**-6, subnormal, normal) | sign).to(tl.int8)
    return x


@triton.jit
def from_pool(x: tl.tensor, dtype: tl.constexpr, HAS_FP8: tl.constexpr) -> tl.tensor:
    """What was loaded from any pool, exactly and without its scale. `HAS_FP8` says that the card converts it."""
    if x.dtype == tl.int8:
        if HAS_FP8:
            x = x.to(tl.float8e4nv, bitcast=True).to(tl.float16)
        else:  # float16's exponent has one more bit, which is cleared, and a bias that is larger by 8.
            x = ((x.to(tl.int16) << 7) & ~0x4000).to(tl.float16, bitcast=True) * 256.0
    return x.to(dtype)
