"""Quantises a plain weight as it loads, for --quantization."""

import math

import torch
from torch import Tensor

from kvrelay.workers.models.formats.scheme import Scheme
from kvrelay.workers.tensors.packed import Packed
from kvrelay.workers.tensors.shard import ShardSlice

_VALUES_AT_A_TIME = 2**22


def quantise(rows: Tensor, inputs: ShardSlice, scheme: Scheme, device: torch.device) -> Packed:
    """To the nearest value, with one scale a row.

    `rows` is [..., outputs, all inputs]. A scale comes from its whole row, so every rank count makes the same model.
    """
    codes = torch.empty(*rows.shape[:-1], inputs.length, dtype=torch.uint8, device=device)
    scales = torch.empty(*rows.shape[:-1], 1, dtype=torch.float32, device=device)
    step, largest = math.ceil(_VALUES_AT_A_TIME / inputs.total), 448 if scheme.element == "fp8" else 127
    for expert in range(len(rows)) if rows.dim() == 3 else [...]:
        for first in range(0, rows.shape[-2], step):
            at = expert, slice(first, first + step), slice(None)
            values = rows[at].to(device).float()
            scale = (values.abs().amax(-1, keepdim=True) * (1 / largest)).clamp(min=torch.finfo(torch.float32).tiny)
            values = (values[:, inputs.start : inputs.stop] / scale).clamp_(-largest, largest)
            is_float = scheme.element == "fp8"
            codes[at] = values.to(torch.float8_e4m3fn).view(torch.uint8) if is_float else values.round_().add_(128)
            scales[at] = scale
    return Packed(scheme.element, inputs.length, codes, scales, inputs.length, fp8_inputs=scheme.fp8_inputs)
