"""Packed weights that between them take every branch of a fast path's matmul."""

from dataclasses import dataclass

import torch
from torch import Tensor

from kvrelay.workers.kernels.reference import FP8, Kernels
from kvrelay.workers.tensors.packed import Element, Packed

_TYPICAL = {"int8": 74.0, "int4": 4.6, "fp8": 100.0, "fp4": 2.9}  # The root mean square of random elements.


@dataclass(frozen=True, slots=True)
class Format:
    element: Element
    scales: torch.dtype
    group: int = 0  # 0 is a whole row.
    zeros: bool = False
    row_scales: bool = False
    fp8_inputs: bool = False


FP8_BY_ROW = Format("fp8", torch.float32, fp8_inputs=True)
FP8_BLOCKS = Format("fp8", torch.float32, 128, fp8_inputs=True)
MXFP8 = Format("fp8", torch.uint8, 32)
MXFP4 = Format("fp4", torch.uint8, 32)
NVFP4 = Format("fp4", FP8, 16, row_scales=True)
INT8 = Format("int8", torch.float32)
INT4 = Format("int4", torch.bfloat16, 32)
AWQ = Format("int4", torch.float16, 128, zeros=True)


@dataclass(frozen=True, slots=True)
class MatmulCase:
    format: Format
    outputs: int
    depth: int
    bias: bool = False
    rows: tuple[int, ...] = (1, 5, 40, 300)


MATMUL_CASES = {
    "FP8 by row": MatmulCase(FP8_BY_ROW, 80, 272, bias=True),
    "FP8 blocks, the last short": MatmulCase(FP8_BLOCKS, 72, 320),
    "MXFP8": MatmulCase(MXFP8, 48, 160),
    "MXFP4": MatmulCase(MXFP4, 72, 352, bias=True),
    "NVFP4": MatmulCase(NVFP4, 40, 304),
    "INT8 by row": MatmulCase(INT8, 96, 192),
    "INT8 with zeros": MatmulCase(Format("int8", torch.float16, 64, zeros=True), 33, 256),
    "INT4": MatmulCase(INT4, 64, 288),
    "INT4 with zeros, deep": MatmulCase(AWQ, 24, 2176, bias=True),
    "INT4 by row, odd sizes": MatmulCase(Format("int4", torch.float32, zeros=True), 37, 131, bias=True),
    "INT4 in odd groups": MatmulCase(Format("int4", torch.float32, 7, zeros=True, row_scales=True), 19, 75),
    "FP8 in groups of 48, odd sizes": MatmulCase(Format("fp8", torch.bfloat16, 48, fp8_inputs=True), 21, 133),
}


def random_packed(form: Format, shape: tuple[int, ...], generator: torch.Generator, device: torch.device) -> Packed:
    """Every finite code occurs, and neighbouring scales differ. An output is about as large as an input."""
    *leading, depth = shape
    bits, group = 8 if form.element in ("int8", "fp8") else 4, form.group or depth
    by_group = (*leading, -(-depth // group))

    def integers(low: int, high: int, size: tuple[int, ...]) -> Tensor:
        return torch.randint(low, high, size, generator=generator, dtype=torch.uint8)

    def near_one(size: tuple[int, ...]) -> Tensor:
        return torch.exp2(torch.rand(size, generator=generator) * 3 - 2)

    codes = integers(0, 256, (*leading, -(-depth * bits // 8)))
    if form.element == "fp8":
        codes = torch.where(codes & 127 == 127, codes - 127, codes)  # Those two are NaN.
    typical = depth**-0.5 / _TYPICAL[form.element]
    scales = near_one(by_group) * (64 if form.row_scales else typical)
    scales = (scales.log2().round() + 127 if form.scales == torch.uint8 else scales).to(form.scales)
    zeros = integers(0, 2**bits, by_group) if form.zeros else None
    row_scales = near_one(tuple(leading)) * (typical / 64) if form.row_scales else None
    weight = Packed(form.element, depth, codes, scales, group, zeros, row_scales, form.fp8_inputs)
    return weight.map(lambda part: part.to(device))


def exact_in_fp8(shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
    """Inputs that are powers of two. A path that scales them to FP8's range and rounds them loses nothing."""
    exponents, signs = (torch.randint(count, shape, generator=generator) for count in (6, 2))
    return torch.exp2(exponents - 4.0) * (2 * signs - 1)


def run_matmul_case(kernels: Kernels, case: MatmulCase, device: torch.device, dtype: torch.dtype) -> None:
    """Multiplies, and looks up rows. Give it `CheckedKernels` to have the results compared."""
    generator = torch.Generator().manual_seed(0)

    def randn(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator).to(device, dtype)

    weight = random_packed(case.format, (case.outputs, case.depth), generator, device)
    matmul = kernels.own_matmul(weight, randn(case.outputs) if case.bias else None)
    assert matmul is not None, "these kernels have no matmul for the weight"
    for rows in case.rows:
        x = randn(rows, case.depth)
        if case.format.fp8_inputs:  # Runs of 64 differ in size, and so do their scales.
            sizes = exact_in_fp8((rows, -(-case.depth // 64)), generator).repeat_interleave(64, 1)[:, : case.depth]
            x = (exact_in_fp8((rows, case.depth), generator) * sizes).to(device, dtype)
        matmul(x)
    matmul.rows(torch.tensor([case.outputs - 1, 0, 3, 3]).to(device), x)
