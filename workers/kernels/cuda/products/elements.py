"""Turns [rows, pairs] of codes, each pair in a uint32, into [rows, inputs] of a 16-bit float type `half`.

A card converts integers and small floats more slowly than its memory delivers them. So the codes' bits are moved to
their places in two 16-bit floats at once, and one subtraction or product makes those the exact elements. This needs no
FP8 instructions. Three steps are written in PTX, or LLVM would work on each half by itself. Triton's interpreter cannot
run PTX, so each has an equal in plain Triton.
"""

import triton
import triton.language as tl

_IS_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def _halves(pairs: tl.tensor, half: tl.constexpr) -> tl.tensor:
    """Each uint32 as the two 16-bit floats that it holds, which are then already in one register."""
    if _IS_INTERPRETED:
        low, high = pairs.to(tl.int16), (pairs >> 16).to(tl.int16)
    else:
        low, high = tl.inline_asm_elementwise(
            "mov.b32 {$0, $1}, $2;", "=h,=h,r", [pairs], (tl.int16, tl.int16), True, 1
        )
    return tl.join(low, high).to(half, bitcast=True).reshape(pairs.shape[0], 2 * pairs.shape[1])


@triton.jit
def _and_xor(bits: tl.tensor, KEPT: tl.constexpr, flipped: tl.tensor) -> tl.tensor:
    """`bits & KEPT ^ flipped` in one instruction."""
    if _IS_INTERPRETED:
        out = bits & KEPT ^ flipped
    else:
        operands = bits, tl.full((), KEPT, tl.uint32), tl.cast(flipped, tl.uint32)
        out = tl.inline_asm_elementwise("lop3.b32 $0, $1, $2, $3, 0x6a;", "=r,r,r,r", operands, tl.uint32, True, 1)
    return out


@triton.jit
def _spread(codes: tl.tensor) -> tl.tensor:
    """Each two bytes, with their signs extended, in the two halves of a uint32."""
    if _IS_INTERPRETED:
        spread = (codes & 0xFF).to(tl.int8).to(tl.uint32) & 0xFFFF | (codes >> 8).to(tl.int8).to(tl.uint32) << 16
    else:
        spread = tl.inline_asm_elementwise("prmt.b32 $0, $1, 0, 0x9180;", "=r,r", [codes], tl.uint32, True, 1)
    return spread


@triton.jit
def int4(codes: tl.tensor, zeros: tl.tensor, half: tl.constexpr) -> tl.tensor:
    """In the last bits of 128 in bfloat16, or of 1024 in float16, an integer is added to that number."""
    BASE: tl.constexpr = 0x4300 if half == tl.bfloat16 else 0x6400
    values = _halves(_and_xor(codes * 0x1001, 0x000F000F, BASE * 0x10001), half)
    if zeros is None:
        values -= 136.0 if half == tl.bfloat16 else 1032.0
    else:
        values -= by_input((zeros.to(tl.int16) | BASE).to(half, bitcast=True), values.shape[1])
    return values


@triton.jit
def int8(codes: tl.tensor, half: tl.constexpr) -> tl.tensor:
    """Likewise, less 128. bfloat16 has room for only seven bits, so the eighth chooses between 128 and 256."""
    spread = _spread(codes)
    if half == tl.bfloat16:
        offsets = _halves(_and_xor(spread, 0x00800080, 0x43804380), half)
        values = _halves(_and_xor(spread, 0x007F007F, 0x43004300), half) - offsets
    else:
        values = _halves(_and_xor(spread, 0x00FF00FF, 0x64006400), half) - 1152.0
    return values


@triton.jit
def fp4(codes: tl.tensor, half: tl.constexpr) -> tl.tensor:
    """Read as a wider float, the same exponent and mantissa are too small by a power of two, subnormals included."""
    SHIFT: tl.constexpr = 6 if half == tl.bfloat16 else 9
    spread = codes * 0x1001
    pairs = _and_xor(spread << 12, 0x80008000, _and_xor(spread << SHIFT, 0x00070007 << SHIFT, 0))
    return _halves(pairs, half) * (2.0**126 if half == tl.bfloat16 else 2.0**14)


@triton.jit
def fp8(codes: tl.tensor, half: tl.constexpr) -> tl.tensor:
    """Likewise, but a 256th of the value."""
    SHIFT: tl.constexpr = 4 if half == tl.bfloat16 else 7
    values = _halves(_and_xor(_spread(codes) << SHIFT, (0x8000 | 0x7F << SHIFT) * 0x10001, 0), half)
    if half == tl.bfloat16:
        values *= 2.0**112
    return values


@triton.jit
def by_input(by_run: tl.tensor, DEPTH: tl.constexpr) -> tl.tensor:
    """Repeats each of [rows, runs] for the inputs of its run."""
    ROWS: tl.constexpr = by_run.shape[0]
    RUNS: tl.constexpr = by_run.shape[1]
    return by_run[:, :, None].broadcast_to(ROWS, RUNS, DEPTH // RUNS).reshape(ROWS, DEPTH)
