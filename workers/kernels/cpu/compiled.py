"""The CPU's fastest path: calls the float32 kernels of compiled.c."""

import ctypes
import logging
import threading
from ctypes import byref, c_float, c_int64, c_void_p
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from kvrelay.workers.kernels.cases.attention import CASES, check_case
from kvrelay.workers.kernels.checked import CheckedKernels, KernelMismatchError
from kvrelay.workers.kernels.cpu.compiler import BuildError, load_library
from kvrelay.workers.kernels.cpu.kernels import CpuKernels
from kvrelay.workers.kernels.reference import Kernels
from kvrelay.workers.kernels.sampling import GREEDY_BELOW
from kvrelay.workers.kernels.specs import (
    SILU,
    UNSCALED,
    Activation,
    AttentionSpec,
    DenseLayer,
    HeadNorms,
    KVScales,
    Layers,
    OwnMatmul,
    Rotation,
)
from kvrelay.workers.tensors.batch import Batch
from kvrelay.workers.tensors.memory import map_pages
from kvrelay.workers.tensors.packed import Weight

logger = logging.getLogger(__name__)

_SOURCE = Path(__file__).with_name("compiled.c")
_ARGUMENTS = {  # p: a pointer. i: an int64. f: a float.
    "matmul": "pppi",
    "add_norm": "ppppiif",
    "silu_mul": "ppii",
    "rope_store": "pppiippp",
    "attend": "pppiip",
    "greedy": "ppii",
    "dense_layers": "pppppipppf",
}
_INDICES = ("slots", "seq_lens", "row_starts", "block_starts", "block_ids")
_POOL_SIZES = ("block_stride", "kv_heads", "layers", "block_size", "dim")
_MAPPING_BYTES = 2**26  # Small weights share a mapping, so that huge pages cover them too.


def _fields(kind: type, *names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names]


class _Paging(ctypes.Structure):
    _fields_ = _fields(c_void_p, "pool", *_INDICES) + _fields(c_int64, "sequences", *_POOL_SIZES)


class _Linear(ctypes.Structure):
    _fields_ = _fields(c_void_p, "weight", "bias") + _fields(c_int64, "depth", "width")


class _HeadNorms(ctypes.Structure):
    _fields_ = _fields(c_void_p, "query", "key") + _fields(c_float, "eps")


class _Attention(ctypes.Structure):
    _fields_ = _fields(c_void_p, "sinks") + _fields(c_int64, "window") + _fields(c_float, "scale", "softcap")


class _Layer(ctypes.Structure):
    _fields_ = [
        *_fields(c_void_p, "attention_norm", "mlp_norm"),
        *_fields(_Linear, "qkv", "out", "gate_up", "down"),
        ("head_norms", _HeadNorms),
        ("attention", _Attention),
        ("rope", c_int64),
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
        scores = torch.randn(3, 3001, generator=torch.Generator().manual_seed(0))
        CheckedKernels(kernels).sample(scores, torch.zeros(3, 4), torch.zeros(3, 2, dtype=torch.int32))
        return kernels
    except BuildError as error:
        reason = f"could not be built, which takes GCC as `cc` or in $CC: {error}"
    except KernelMismatchError as error:
        reason = f"failed their self-check: {error}"
    logger.warning("Using torch's slower CPU operators. kvrelay's own kernels %s.", reason)
    return CpuKernels()


class _Matmul:
    def __init__(self, library: ctypes.CDLL, panels: Tensor, bias: Tensor, width: int) -> None:
        self._c = library
        self._tensors = panels, bias  # `linear` holds only their addresses.
        self.linear = _Linear(_address(panels), _address(bias), panels.shape[1], width)

    def __call__(self, x: Tensor) -> Tensor:
        rows, depth = x.shape
        assert depth == self.linear.depth
        out = x.new_empty(rows, self.linear.width)
        self._c.matmul(out.data_ptr(), _address(x), byref(self.linear), rows)
        return out

    def rows(self, indices: Tensor, like: Tensor) -> Tensor:
        panels = self._tensors[0]
        return panels[indices // panels.shape[2], :, indices % panels.shape[2]]


class CompiledKernels(Kernels):
    def __init__(self) -> None:
        self._c = load_library(_SOURCE)
        for name, letters in _ARGUMENTS.items():
            function = getattr(self._c, name)
            function.argtypes = [{"p": c_void_p, "i": c_int64, "f": c_float}[letter] for letter in letters]
            function.restype = None
        self._room = torch.empty(0)  # What is left of the weights' latest mapping.
        self._room_lock = threading.Lock()

    @torch.inference_mode()  # A mapping that was made in this mode can be written only in it.
    def own_matmul(self, weight: Weight, bias: Tensor | None) -> OwnMatmul | None:
        if not isinstance(weight, Tensor):
            return None
        (width, depth), columns = weight.shape, self._c.panel_width()
        whole, rest = divmod(width, columns)
        panels = self._zeros((whole + bool(rest)) * depth * columns).view(-1, depth, columns)
        panels[:whole] = weight[: width - rest].reshape(whole, columns, depth).mT
        panels[whole:, :, :rest] = weight[width - rest :].T
        padded_bias = functional.pad(weight.new_zeros(width) if bias is None else bias, (0, -width % columns))
        return _Matmul(self._c, panels, padded_bias, width)

    def _zeros(self, count: int) -> Tensor:
        with self._room_lock:
            if count > len(self._room):
                self._room = map_pages(max(4 * count, _MAPPING_BYTES), torch.float32)
            taken, self._room = self._room[:count], self._room[-(-count // 16) * 16 :]  # Each begins a cache line.
        return taken

    def own_layers(self, layers: list[DenseLayer], eps: float) -> Layers:
        table = (_Layer * len(layers))(*map(_layer, layers))  # Only addresses. `run` keeps `layers` alive.
        widest = max(max(at.qkv.depth, at.qkv.width, at.gate_up.width) for at in table)

        def run(total: Tensor, pool: Tensor, batch: Batch, rotation: Rotation) -> tuple[Tensor, Tensor]:
            paging, x, room = _paging(pool, batch), torch.empty_like(total), total.new_empty(2, len(total), widest)
            assert len(layers) <= paging.layers
            self._c.dense_layers(
                x.data_ptr(), _address(total), *map(_address, room), table, len(layers), byref(paging),
                *map(_address, rotation), eps,
            )  # fmt: skip
            return x, total

        return run

    def add_norm(self, x: Tensor, residual: Tensor | None, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        out = torch.empty_like(x)
        total, added = (x, None) if residual is None else (residual, x)
        self._c.add_norm(out.data_ptr(), _address(total), _address(added), _address(weight), *x.shape, eps)
        return out, total

    def activate(self, gate_up: Tensor, activation: Activation) -> Tensor:
        if activation != SILU:
            return super().activate(gate_up, activation)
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
        rotation: Rotation | None,
        norms: HeadNorms | None,
        scales: KVScales = UNSCALED,
    ) -> Tensor:
        if pool.dtype != qkv.dtype:
            return super().rope_store(qkv, pool, layer, batch, rotation, norms, scales)
        paging, (rows, all_heads, dim) = _paging(pool, batch), qkv.shape
        heads = all_heads - 2 * paging.kv_heads
        query = qkv.new_empty(rows, heads, dim)
        cos, sin = rotation or (None, None)
        self._c.rope_store(
            query.data_ptr(), _address(qkv), byref(paging), layer, heads, _address(cos), _address(sin),
            byref(_head_norms(norms)),
        )  # fmt: skip
        return query

    def attend(self, query: Tensor, pool: Tensor, layer: int, batch: Batch, spec: AttentionSpec) -> Tensor:
        if pool.dtype != query.dtype or spec.window.is_chunked:
            return super().attend(query, pool, layer, batch, spec)
        out, paging = torch.empty_like(query), _paging(pool, batch)
        self._c.attend(out.data_ptr(), _address(query), byref(paging), layer, query.shape[1], byref(_attention(spec)))
        return out

    def sample(self, scores: Tensor, settings: Tensor, keys: Tensor) -> Tensor:
        if scores.dtype != torch.float32 or (settings.numpy()[:, 0] >= GREEDY_BELOW).any():
            return super().sample(scores, settings, keys)
        scores, ids = scores.contiguous(), torch.empty(len(scores), dtype=torch.int32)
        self._c.greedy(ids.data_ptr(), _address(scores), *scores.shape)
        return ids


def _head_norms(norms: HeadNorms | None) -> _HeadNorms:
    return _HeadNorms(_address(norms.query), _address(norms.key), norms.eps) if norms else _HeadNorms()


def _attention(spec: AttentionSpec) -> _Attention:
    return _Attention(_address(spec.sinks), spec.window.size, spec.scale, spec.softcap)


def _layer(layer: DenseLayer) -> _Layer:
    qkv, out, gate_up, down = (matmul.linear for matmul in layer.matmuls if isinstance(matmul, _Matmul))
    return _Layer(
        _address(layer.attention_norm), _address(layer.mlp_norm), qkv, out, gate_up, down,
        _head_norms(layer.head_norms), _attention(layer.attention), layer.rope,
    )  # fmt: skip


def _address(tensor: Tensor | None) -> int | None:
    if tensor is None:
        return None
    assert tensor.dtype is torch.float32 and tensor.is_contiguous()
    return tensor.data_ptr()


def _paging(pool: Tensor, batch: Batch) -> _Paging:
    if (paging := batch.kernel_metadata.get("paging")) is None:
        blocks, kv_heads, layers, _, block_size, dim = pool.shape
        assert pool.dtype is torch.float32
        assert batch.block_ids.numpy().max() < blocks  # C checks no bounds.
        indices = (getattr(batch, name).data_ptr() for name in _INDICES)
        paging = _Paging(pool.data_ptr(), *indices, len(batch.spans), pool.stride(0), kv_heads, layers, block_size, dim)
        batch.kernel_metadata["paging"] = paging
    return paging
