"""Reads a rank's part of one quantised weight into `Packed`, exactly. N is the outputs, K the inputs and G the group.

The tensors show the format, and the config gives G and the blocks' size: shapes cannot, if a last block is short.
"""

import math
import re
from collections.abc import Collection
from dataclasses import dataclass

import torch
from torch import Tensor

from kvrelay.workers.models.formats.files import FLOATS, TensorFiles
from kvrelay.workers.models.formats.scheme import Quantization, Scheme
from kvrelay.workers.tensors.packed import Packed, Reordered, cut_codes, cut_groups, join_nibbles, split_nibbles
from kvrelay.workers.tensors.shard import ShardSlice

_E4M3 = (torch.float8_e4m3fn,)
_E8M0 = (torch.uint8, torch.float8_e8m0fnu)
_SCALES = (torch.float32, torch.bfloat16, torch.float16)
_WORDS = (torch.int32,)
_ELEMENTS = {
    torch.float8_e4m3fn: ("fp8",),
    torch.uint8: ("fp4",),
    torch.int8: ("int4", "int8"),
    torch.int32: ("int4", "int8"),
}


def spellings(name: str) -> list[str]:
    """The names under which the weight `name` may be stored."""
    return [name, f"{name}_packed", f"{name}_blocks", re.sub(r"\.weight$", ".qweight", name)]


@dataclass(frozen=True, slots=True)
class Part:
    """One weight in the files, and the rows and columns of it that are wanted."""

    files: TensorFiles
    name: str  # What it would be called if it were plain.
    experts: tuple[int, ...]  # Their count, if they are stored together.
    outputs: ShardSlice
    inputs: ShardSlice
    transposed: bool  # Its tensors are [..., K, N].
    device: torch.device

    @property
    def module(self) -> str:
        return self.name.removesuffix(".weight")

    @property
    def rows(self) -> slice:
        return slice(self.outputs.start, self.outputs.stop)

    def beside(self, *suffixes: str) -> str:
        return self.files.need(*(self.name + suffix for suffix in suffixes))

    def grid(self, name: str, dtypes: Collection[torch.dtype], height: int, width: int) -> Tensor:
        """A view of the whole tensor as [..., height, width]."""
        shape = (width, height) if self.transposed else (height, width)
        # modelopt's block scales have two more axes.
        tensor = self.files.checked(name, dtypes, (*self.experts, *shape), (*self.experts, shape[0], 1, shape[1], 1))
        tensor = tensor.view(*self.experts, *shape)
        return tensor.mT if self.transposed else tensor

    def codes(self, name: str, dtypes: Collection[torch.dtype], bits: int) -> Tensor:
        """From a tensor whose rows hold the inputs in order, lowest bits first."""
        per_item = 8 * next(iter(dtypes)).itemsize // bits
        tensor = self.grid(name, dtypes, self.outputs.total, math.ceil(self.inputs.total / per_item))[..., self.rows, :]
        if tensor.itemsize > 1 and self.transposed:
            tensor = tensor.contiguous()
        return cut_codes(tensor.view(torch.uint8), bits, self.inputs.start, self.inputs.stop)

    def groups(self, scheme: Scheme) -> int:
        return math.ceil(self.inputs.total / scheme.group) if scheme.group else 1

    def scales(self, name: str, dtypes: Collection[torch.dtype], scheme: Scheme) -> Tensor:
        """[..., rows, all groups]"""
        if not scheme.group or (scheme.group >= self.inputs.total and scheme.block_rows >= self.outputs.total):
            return self.row_scales(name, dtypes)[..., None]
        blocks = self.grid(name, dtypes, math.ceil(self.outputs.total / scheme.block_rows), self.groups(scheme))
        blocks = blocks.view(torch.uint8) if blocks.dtype in _E8M0 else blocks
        if scheme.block_rows == 1:
            return blocks[..., self.rows, :]
        return blocks.index_select(-2, torch.arange(self.outputs.start, self.outputs.stop) // scheme.block_rows)

    def row_scales(self, name: str, dtypes: Collection[torch.dtype] = _SCALES) -> Tensor:
        """[..., rows], from a scale for each row, for each expert, or for the whole tensor."""
        experts, height = self.experts, self.outputs.total
        by_row = [(*experts, 1, height) if self.transposed else (*experts, height, 1), (*experts, height)]
        tensor = self.files.checked(name, dtypes, *by_row, experts, (*experts, 1), (*experts, 1, 1), (), (1,))
        tensor = tensor.view(torch.uint8) if tensor.dtype in _E8M0 else tensor
        return tensor.reshape(*(experts if tensor.numel() > 1 else ()), -1).expand(*experts, height)[..., self.rows]

    def fields(self, words: Tensor, bits: int, *, is_awq: bool = False) -> Tensor:
        """uint8 [..., rows, columns], from int32 [..., columns, N * bits / 32]."""
        per_word, (start, stop, _) = 32 // bits, self.outputs
        words = words[..., start // per_word : math.ceil(stop / per_word)]
        fields = self._own(words).view(torch.uint8)
        fields = split_nibbles(fields) if bits == 4 else fields
        if is_awq:  # A word holds the outputs 0, 2, 4, 6, 1, 3, 5, 7.
            fields = fields.unflatten(-1, (-1, 2, 4)).mT.flatten(-3)
        return fields.narrow(-1, start % per_word, stop - start).mT

    def packed(
        self,
        scheme: Scheme,
        codes: Tensor,
        scales: Tensor,
        zeros: Tensor | None = None,
        row_scales: Tensor | None = None,
    ) -> Packed:
        """`codes` is already cut to the inputs. `scales` and `zeros` have all of the rows' groups."""
        start, stop, depth = self.inputs
        scales, group = cut_groups(scales, scheme.group or depth, start, stop)
        if zeros is not None:
            zeros = cut_groups(zeros, scheme.group or depth, start, stop)[0]
        views = Packed(scheme.element, stop - start, codes, scales, group, zeros, row_scales, scheme.fp8_inputs)
        return views.map(self._own)

    def _own(self, view: Tensor) -> Tensor:
        return view.to(self.device, copy=True, memory_format=torch.contiguous_format)


def read_packed(part: Part, declared: Quantization | None) -> Packed | None:
    """None if the weight is plain."""
    name = part.files.need(*spellings(part.name))
    dtype, is_qweight = part.files.peek(name).dtype, name.endswith(".qweight")
    if dtype in FLOATS:
        return None

    def fits(scheme: Scheme) -> bool:
        return scheme.element in _ELEMENTS.get(dtype, ()) and is_qweight == bool(scheme.packing)

    if (scheme := declared.stored(part.module, fits) if declared else None) is None:
        raise part.files.refusal(f"{name} is quantised ({dtype}), and no quantization_config says how")
    if scheme.packing:
        return _awq(part, scheme, name) if scheme.packing == "awq" else _gptq(part, scheme, name)
    if name.endswith("_blocks"):
        return _mxfp4_blocks(part, scheme, name)
    return {"fp8": _fp8, "fp4": _fp4}.get(scheme.element, _compressed_int)(part, scheme, name)


def _fp8(part: Part, scheme: Scheme, name: str) -> Packed:
    """Per tensor, per channel, in blocks, and MXFP8. `scale_inv` is a factor too, despite its name."""
    suffixes = ("_scale_inv", "_scale") if scheme.block_rows > 1 else ("_scale", "_scale_inv")
    scales = part.scales(part.beside(*suffixes, "_weight_scale"), _SCALES + _E8M0, scheme)
    return part.packed(scheme, part.codes(name, _E4M3, 8), scales)


def _fp4(part: Part, scheme: Scheme, name: str) -> Packed:
    """MXFP4 and NVFP4, whose second scale is a divisor in compressed-tensors, and a factor in modelopt."""
    scales = part.scales(part.beside("_scale", "_weight_scale"), _E4M3 if scheme.is_nvfp4 else _E8M0, scheme)
    row_scales = None
    if scheme.is_nvfp4 and name.endswith("_packed"):
        row_scales = part.row_scales(part.beside("_global_scale")).float().reciprocal()
    elif scheme.is_nvfp4:
        row_scales = part.row_scales(part.beside("_scale_2", "_weight_scale_2")).float()
    return part.packed(scheme, part.codes(name, (torch.uint8,), 4), scales, row_scales=row_scales)


def _mxfp4_blocks(part: Part, scheme: Scheme, name: str) -> Packed:
    """gpt-oss's experts: [experts, N, K / 32, 16], whichever way round the plain tensor would be."""
    shape = (*part.experts, part.outputs.total, part.groups(scheme))
    blocks = part.files.checked(name, (torch.uint8,), (*shape, 16)).flatten(-2)[..., part.rows, :]
    scales = part.files.checked(part.beside("_scales"), _E8M0, shape).view(torch.uint8)[..., part.rows, :]
    return part.packed(scheme, cut_codes(blocks, 4, part.inputs.start, part.inputs.stop), scales)


def _compressed_int(part: Part, scheme: Scheme, name: str) -> Packed:
    """pack-quantized has unsigned fields in words. int-quantized has a signed byte for each, even with 4 bits."""
    files, bits, height, groups = part.files, scheme.bits, part.outputs.total, part.groups(scheme)
    middle = 2 ** (bits - 1)
    if name.endswith("_packed"):
        codes = part.codes(name, _WORDS, bits)
    else:
        codes = part.codes(name, (torch.int8,), 8) + middle
        codes = join_nibbles(codes) if bits == 4 else codes
    zeros = None
    if scheme.has_zeros and files.peek(points := part.beside("_zero_point")).dtype == torch.int32:
        zeros = part.fields(part.grid(points, _WORDS, math.ceil(height * bits / 32), groups).mT, bits)
    elif scheme.has_zeros:
        zeros = part.grid(points, (torch.int8,), height, groups)[..., part.rows, :].view(torch.uint8) + middle
    weight = part.packed(scheme, codes, part.scales(part.beside("_scale"), _SCALES, scheme), zeros)
    return _in_group_order(part, scheme, weight, f"{part.name}_g_idx")


def _awq(part: Part, scheme: Scheme, name: str) -> Packed:
    """`qweight` is [K, N / 8]."""
    words = part.files.checked(name, _WORDS, (part.inputs.total, math.ceil(part.outputs.total / 8)))
    codes = join_nibbles(part.fields(words[part.inputs.start : part.inputs.stop], 4, is_awq=True))
    scales, zeros = _scales_and_zero_words(part, scheme)
    return part.packed(scheme, codes, scales, part.fields(zeros, 4, is_awq=True))


def _gptq(part: Part, scheme: Scheme, name: str) -> Packed:
    """`qweight` is [K * bits / 32, N]."""
    bits, per_word, (start, stop, depth) = scheme.bits, 32 // scheme.bits, part.inputs
    words = part.files.checked(name, _WORDS, (math.ceil(depth / per_word), part.outputs.total))
    words = words[start // per_word : math.ceil(stop / per_word), part.rows].T
    codes = words.clone(memory_format=torch.contiguous_format).view(torch.uint8)
    codes = cut_codes(codes, bits, start % per_word, start % per_word + stop - start)
    scales, zero_words = _scales_and_zero_words(part, scheme)
    if scheme.packing == "gptq":  # Each field is one less. A zero point of 0 has borrowed from the next field.
        zero_words = zero_words + (0x11111111 if bits == 4 else 0x01010101)
    zeros = part.fields(zero_words, bits)
    needs_zeros = scheme.has_zeros or bool((zeros != 2 ** (bits - 1)).any())
    weight = part.packed(scheme, codes, scales, zeros if needs_zeros else None)
    return _in_group_order(part, scheme, weight, f"{part.module}.g_idx")


def _scales_and_zero_words(part: Part, scheme: Scheme) -> tuple[Tensor, Tensor]:
    groups, height = part.groups(scheme), part.outputs.total
    scales = part.files.checked(f"{part.module}.scales", _SCALES, (groups, height))
    zero_words = part.files.checked(f"{part.module}.qzeros", _WORDS, (groups, math.ceil(height * scheme.bits / 32)))
    return scales.T[part.rows], zero_words


def _in_group_order(part: Part, scheme: Scheme, weight: Packed, g_idx: str) -> Packed:
    """`g_idx` gives each input's group. compressed-tensors fills one that is not used with -1."""
    files, depth = part.files, part.inputs.total
    if not files.find(g_idx):
        return weight
    groups = files.checked(g_idx, (torch.int32, torch.int64), (depth,)).long()
    in_order = torch.arange(depth) // (scheme.group or depth)
    if torch.equal(groups, in_order) or bool((groups == -1).all()):
        return weight
    order = groups.argsort(stable=True)
    if not torch.equal(groups[order], in_order):
        raise files.refusal(f"{g_idx} does not give each group {scheme.group or depth} inputs")
    if ".experts." in g_idx:
        raise files.refusal(f"{g_idx} reorders an expert's inputs (desc_act), which is not supported")
    if part.inputs.length < depth:
        raise files.refusal(f"{g_idx} reorders the inputs (desc_act), so the only tensor-parallel size that works is 1")
    order = order.to(part.device)
    codes = join_nibbles(split_nibbles(weight.codes)[:, order]) if weight.bits == 4 else weight.codes[:, order]
    return Reordered(
        weight.element, depth, codes, weight.scales, weight.group, weight.zeros, None, weight.fp8_inputs, order=order
    )
