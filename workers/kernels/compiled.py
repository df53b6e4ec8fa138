"""The CPU's fastest path: calls the float32 kernels of compiled.c, one call an operation."""

import ctypes
import logging
from ctypes import c_float, c_int64, c_void_p
from functools import cache
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional

from kvrelay.workers.batch import Batch
from kvrelay.workers.kernels.cases import CASES, check_case
from kvrelay.workers.kernels.checked import KernelMismatchError
from kvrelay.workers.kernels.compiler import BuildError, load_library
from kvrelay.workers.kernels.cpu import CpuKernels
from kvrelay.workers.kernels.reference import AttentionSpec, HeadNorms, Kernels, Product

logger = logging.getLogger(__name__)

_SOURCE = Path(__file__).with_name("compiled.c")
_ARGUMENTS = {  # p: a pointer. i: an int64. f: a float.
    "product": "ppppiii",
    "add_norm": "ppppiif",
    "silu_mul": "ppii",
    "rope_store": "pppiippppf",
    "attend": "pppiififp",
}
_INDICES = ("slots", "seq_lens", "row_starts", "block_starts", "block_ids")


class _Paging(ctypes.Structure):
    _fields_ = [
        *((name, c_void_p) for name in ("pool", *_INDICES)),
        *((name, c_int64) for name in ("sequences", "kv_heads", "layers", "block_size", "dim")),
    ]


@cache
def fastest_cpu_kernels(dtype: torch.dtype) -> Kernels:
    """The compiled kernels if they can be built here and equal the reference, else torch's operators."""
    if dtype != torch.float32:
        return CpuKernels()
    try:
        kernels = CompiledKernels()
        for case in CASES.values():
            if not case.skipped_elements:  # Not every system lets a process map that much.
                check_case(kernels, case, torch.device("cpu"), dtype)
        return kernels
    except BuildError as error:
        reason = f"could not be built, which takes GCC as `cc` or in $CC: {error}"
    except KernelMismatchError as error:
        reason = f"failed their self-check: {error}"
    logger.warning("Using torch's slower CPU operators. kvrelay's own kernels %s.", reason)
    return CpuKernels()


class CompiledKernels(Kernels):
    def __init__(self) -> None:
        self._c = load_library(_SOURCE)
        for name, letters in _ARGUMENTS.items():
            function = getattr(self._c, name)
            function.argtypes = [{"p": c_void_p, "i": c_int64, "f": c_float}[letter] for letter in letters]
            function.restype = None

    def own_product(self, weight: Tensor, bias: Tensor | None) -> Product:
        (width, depth), columns, product = weight.shape, self._c.panel_width(), self._c.product
        padded = functional.pad(weight, (0, 0, 0, -width % columns)) if width % columns else weight
        panels = padded.reshape(-1, columns, depth).mT.contiguous()

        def multiply(x: Tensor) -> Tensor:
            rows, x_depth = x.shape
            assert x_depth == depth
            out = x.new_empty(rows, width)
            product(out.data_ptr(), _address(x), _address(panels), _address(bias), rows, depth, width)
            return out

        return multiply

    def add_norm(self, x: Tensor, residual: Tensor | None, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        out = torch.empty_like(x)
        total, added = (x, None) if residual is None else (residual, x)
        self._c.add_norm(out.data_ptr(), _address(total), _address(added), _address(weight), *x.shape, eps)
        return out, total

    def silu_mul(self, gate_up: Tensor) -> Tensor:
        rows, both = gate_up.shape
        out = gate_up.new_empty(rows, both // 2)
        self._c.silu_mul(out.data_ptr(), _address(gate_up), rows, both // 2)
        return out

    def rope_store(
        self,
        qkv: Tensor,
        pool: Tensor,
        layer: int,
        batch: Batch,
        rotation: tuple[Tensor, Tensor] | None = None,
        norms: HeadNorms | None = None,
    ) -> Tensor:
        paging, (rows, all_heads, dim) = _paging(pool, batch), qkv.shape
        heads = all_heads - 2 * paging.kv_heads
        query = qkv.new_empty(rows, heads, dim)
        cos, sin = rotation or (None, None)
        self._c.rope_store(
            query.data_ptr(), _address(qkv), ctypes.byref(paging), layer, heads, _address(cos), _address(sin),
            *((_address(norms.query), _address(norms.key), norms.eps) if norms else (None, None, 0.0)),
        )  # fmt: skip
        return query

    def attend(self, query: Tensor, pool: Tensor, layer: int, batch: Batch, spec: AttentionSpec) -> Tensor:
        out = torch.empty_like(query)
        self._c.attend(
            out.data_ptr(), _address(query), ctypes.byref(_paging(pool, batch)), layer, query.shape[1],
            spec.scale, spec.window, spec.softcap, _address(spec.sinks),
        )  # fmt: skip
        return out


def _address(tensor: Tensor | None) -> int | None:
    if tensor is None:
        return None
    assert tensor.dtype is torch.float32 and tensor.is_contiguous()
    return tensor.data_ptr()


def _paging(pool: Tensor, batch: Batch) -> _Paging:
    if (paging := batch.plans.get("paging")) is None:
        blocks, kv_heads, layers, _, block_size, dim = pool.shape
        assert batch.block_ids.numpy().max() < blocks  # C checks no bounds.
        indices = (getattr(batch, name).data_ptr() for name in _INDICES)
        paging = _Paging(_address(pool), *indices, len(batch.spans), kv_heads, layers, block_size, dim)
        batch.plans["paging"] = paging
    return paging
