"""Random quantised weights, for --load-format dummy. On a device that holds no data, only their shapes are made."""

import math
import zlib
from dataclasses import replace

import torch
from torch import Tensor

from kvrelay.workers.models.formats.scheme import Scheme
from kvrelay.workers.tensors.packed import Packed, cut_codes, cut_groups, group_after_cut
from kvrelay.workers.tensors.shard import ShardSlice

DEVIATION = 0.02
_ELEMENT_DEVIATION = {"int8": 74.0, "int4": 4.3, "fp8": 0.6, "fp4": 2.9}


def generator_for(name: str, device: torch.device) -> torch.Generator | None:
    """None on the meta device, and where tensors are fake."""
    if torch.empty(0, device=device).untyped_storage().device.type == "meta":
        return None
    return torch.Generator(device).manual_seed(zlib.crc32(name.encode()))


def random_packed(
    scheme: Scheme,
    experts: tuple[int, ...],
    outputs: ShardSlice,
    inputs: ShardSlice,
    device: torch.device,
    generator: torch.Generator | None,
) -> Packed:
    """Drawn whole, and then cut."""
    start, stop, depth = inputs
    if generator is None:
        group = group_after_cut(scheme.group or depth, start, stop)
        return _empty(scheme, (*experts, outputs.length), inputs.length, group, device)
    whole = _empty(scheme, (*experts, outputs.total), depth, scheme.group or depth, device)
    _fill(whole, generator)
    rows = whole.map(lambda part: part.narrow(len(experts), outputs.start, outputs.length))
    scales, group = cut_groups(rows.scales, rows.group, start, stop)
    zeros = None if rows.zeros is None else cut_groups(rows.zeros, rows.group, start, stop)[0]
    codes = cut_codes(rows.codes, rows.bits, start, stop)
    views = replace(rows, depth=inputs.length, codes=codes, scales=scales, group=group, zeros=zeros)
    return views.map(lambda view: view.clone(memory_format=torch.contiguous_format))


def _empty(scheme: Scheme, rows: tuple[int, ...], depth: int, group: int, device: torch.device) -> Packed:
    def empty(dtype: torch.dtype, *width: int) -> Tensor:
        return torch.empty(*rows, *width, dtype=dtype, device=device)

    groups = math.ceil(depth / group)
    codes, scales = (
        empty(torch.uint8, math.ceil(depth * scheme.bits / 8)),
        empty(getattr(torch, scheme.scale_dtype), groups),
    )
    zeros = empty(torch.uint8, groups) if scheme.has_zeros else None
    row_scales = empty(torch.float32) if scheme.is_nvfp4 else None
    return Packed(scheme.element, depth, codes, scales, group, zeros, row_scales, scheme.fp8_inputs)


def _fill(weight: Packed, generator: torch.Generator) -> None:
    """With values whose mean is 0, and whose deviation is about that of plain random weights."""
    codes, scales = weight.codes, weight.scales
    if weight.element == "int4":
        codes.random_(1, 16, generator=generator).add_(
            torch.empty_like(codes).random_(1, 16, generator=generator), alpha=16
        )
    else:
        codes.random_(int(weight.element == "int8"), 256, generator=generator)
    if weight.element == "fp8":
        codes &= 0b10111111  # Under 2, and so never NaN.
    scale = DEVIATION / _ELEMENT_DEVIATION[weight.element]
    if weight.row_scales is not None:
        weight.row_scales.fill_(scale)
        scale = 1.0
    drawn = torch.empty_like(scales, dtype=torch.float32).uniform_(0.6 * scale, 1.4 * scale, generator=generator)
    scales.copy_(drawn.log2().round() + 127 if scales.dtype == torch.uint8 else drawn)
    if weight.zeros is not None:
        weight.zeros.random_(2 ** (weight.bits - 1) - 1, 2 ** (weight.bits - 1) + 2, generator=generator)
