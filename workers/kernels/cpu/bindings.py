"""The functions and structures of c/kernels.c, as ctypes sees them. A structure holds addresses, and no tensor."""

import ctypes
from collections.abc import Sequence
from ctypes import c_float, c_int64, c_void_p
from itertools import accumulate, chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from kvrelay.workers.kernels import specs
from kvrelay.workers.kernels.cpu.compiler import load_library
from kvrelay.workers.kernels.cpu.lora import rows_by_slot
from kvrelay.workers.kernels.reference import FP8
from kvrelay.workers.tensors.batch import Batch

_ARGUMENTS = {  # p: a pointer. i: an int64. f: a float.
    "fill_panels": "pp",
    "matmul": "pppi",
    "weight_rows": "pppi",
    "expert_matmul": "pppippipi",
    "add_lora": "ppppp",
    "add_norm": "ppppiif",
    "gated_norm": "ppppiiifi",
    "activate": "ppiip",
    "rope_store": "pppiipppp",
    "latent_store": "ppppiipppifp",
    "attend": "pppiip",
    "convolve": "ppppiipi",
    "scan": "ppppppi",
    "greedy": "ppii",
    "dense_layers": "pppppipppfpp",
}
_TABLES = ("seq_lens", "row_starts", "block_starts", "block_ids")
_ACTIVATIONS = ("silu", "gelu", "clamped", "relu2")
_GROUP_ROWS = 32  # A thread takes so many of an adapter's rows at a time.
NUMBER_TYPES = (torch.float32, torch.float16, torch.bfloat16, torch.uint8, "int8", "fp8", "int4", "fp4")


def load() -> ctypes.CDLL:
    library = load_library(Path(__file__).parent / "c" / "kernels.c")
    for name, letters in _ARGUMENTS.items():
        function = getattr(library, name)
        function.argtypes = [{"p": c_void_p, "i": c_int64, "f": c_float}[letter] for letter in letters]
        function.restype = None
    return library


def address(tensor: Tensor | None) -> int | None:
    if tensor is None:
        return None
    assert tensor.dtype is torch.float32 and tensor.is_contiguous()
    return tensor.data_ptr()


def widened(tensor: Tensor) -> Tensor:
    """As `address` takes it. It may be a copy, which must be kept until C returns."""
    return tensor.float().contiguous()


def _fields(kind: type, *names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names]


def _integers(values: Sequence[int]) -> "ctypes.Array[c_int64]":
    """A structure that is given this array keeps it alive."""
    return (c_int64 * len(values))(*values)


def _tables(pool: Tensor, batch: Batch) -> list[int]:
    assert batch.block_ids.numpy().max() < len(pool)  # C checks no bounds.
    return [*(getattr(batch, name).data_ptr() for name in _TABLES), len(batch.spans), pool.stride(0), *pool.shape[1:]]


class Paging(ctypes.Structure):
    _fields_ = [
        *_fields(c_void_p, "pool", "slots", "last_seen", *_TABLES),
        *_fields(
            c_int64, "sequences", "block_stride", "kv_heads", "layers", "parts", "block_size", "dim", "item_bytes"
        ),
    ]

    @classmethod
    def of(cls, pool: Tensor, batch: Batch) -> "Paging":
        if (paging := batch.kernel_metadata.get("paging")) is None:
            assert pool.dtype in (torch.float32, FP8)
            last_seen = None if batch.last_seen is None else batch.last_seen.data_ptr()
            paging = cls(pool.data_ptr(), batch.slots.data_ptr(), last_seen, *_tables(pool, batch), pool.itemsize)
            batch.kernel_metadata["paging"] = paging
        return paging


class States(ctypes.Structure):
    _fields_ = [
        *_fields(c_void_p, "pool", *_TABLES),
        *_fields(c_int64, "sequences", "block_stride", "units", "block_rows", "width"),
    ]

    @classmethod
    def of(cls, pool: Tensor, batch: Batch) -> "States":
        if (states := batch.kernel_metadata.get("states")) is None:
            assert pool.dtype is torch.float32
            states = batch.kernel_metadata["states"] = cls(pool.data_ptr(), *_tables(pool, batch))
        return states


class Scan(ctypes.Structure):
    _fields_ = [
        *_fields(c_void_p, "rate", "bias", "skip"),
        *_fields(c_int64, "heads", "key_dim", "value_dim"),
        *_fields(c_float, "least_step", "most_step"),
    ]

    @classmethod
    def of(cls, scan: specs.Scan) -> "Scan":
        vectors = map(address, (scan.rate, scan.bias, scan.skip))
        return cls(*vectors, len(scan.rate), scan.key_dim, scan.value_dim, *scan.step_limits)


class Linear(ctypes.Structure):
    _fields_ = [
        ("parts", c_void_p * 5),
        ("row_bytes", c_int64 * 5),
        *_fields(c_int64, "depth", "width", "element", "scale_type", "group", "ahead"),
    ]


class Lora(ctypes.Structure):
    _fields_ = [
        *_fields(c_void_p, "a", "b", "ranks"),
        ("edges", ctypes.POINTER(c_int64)),
        *_fields(c_int64, "parts", "most_rank", "depth", "width", "type"),
    ]

    @classmethod
    def of(cls, weights: specs.LoraWeights) -> "Lora":
        a, b, ranks, edges = weights.a, weights.b, weights.ranks, weights.edges
        slots, parts, most_rank, depth = a.shape
        assert a.is_contiguous() and b.is_contiguous() and a.dtype is b.dtype and ranks.dtype is torch.int32
        assert b.shape[:2] == (slots, most_rank) and len(edges) == parts + 1 and edges[-1] <= b.shape[2]
        sizes = parts, most_rank, depth, b.shape[2], NUMBER_TYPES.index(a.dtype)
        return cls(a.data_ptr(), b.data_ptr(), ranks.data_ptr(), _integers(edges), *sizes)


class RowGroups(ctypes.Structure):
    _fields_ = _fields(ctypes.POINTER(c_int64), "slots", "starts", "rows") + _fields(c_int64, "count")

    @classmethod
    def of(cls, rows: specs.AdapterRows, num_slots: int) -> "RowGroups":
        if (groups := rows.kernel_metadata.get("groups")) is None:
            slots, members = [], []
            for slot, own in rows_by_slot(rows.slots).items():
                assert 0 <= slot < num_slots  # C checks no bounds.
                for first in range(0, len(own), _GROUP_ROWS):
                    slots.append(slot)
                    members.append(own[first : first + _GROUP_ROWS].tolist())
            columns = slots, [0, *accumulate(map(len, members))], [*chain(*members)]
            groups = rows.kernel_metadata["groups"] = cls(*map(_integers, columns), len(slots))
        return groups


class Activation(ctypes.Structure):
    _fields_ = _fields(c_int64, "kind") + _fields(c_float, "alpha", "limit")

    @classmethod
    def of(cls, activation: specs.Activation) -> "Activation":
        return cls(_ACTIVATIONS.index(activation.kind), activation.alpha, activation.limit)


class HeadNorms(ctypes.Structure):
    _fields_ = _fields(c_void_p, "query", "key") + _fields(c_float, "eps")

    @classmethod
    def of(cls, norms: specs.HeadNorms | None) -> "HeadNorms":
        return cls(address(norms.query), address(norms.key), norms.eps) if norms else cls()


class KVScales(ctypes.Structure):
    _fields_ = _fields(c_float, "key", "value")


class Attention(ctypes.Structure):
    _fields_ = [
        *_fields(c_void_p, "sinks"),
        *_fields(c_int64, "window", "is_chunked", "sees_whole_images", "value_dim"),
        *_fields(c_float, "scale", "softcap"),
        ("kv_scales", KVScales),
    ]

    @classmethod
    def of(cls, spec: specs.AttentionSpec, value_dim: int = 0) -> "Attention":
        mask, scales = (*spec.window, spec.sees_whole_images), KVScales(*spec.kv_scales)
        return cls(address(spec.sinks), *mask, value_dim, spec.scale, spec.softcap, scales)


class Layer(ctypes.Structure):
    _fields_ = [
        *_fields(c_void_p, "attention_norm", "mlp_norm"),
        *_fields(Linear, "qkv", "out", "gate_up", "down"),
        ("loras", Lora * 4),
        ("head_norms", HeadNorms),
        ("attention", Attention),
        ("rope", c_int64),
    ]

    @classmethod
    def of(cls, layer: specs.DenseLayer, linears: list[Linear]) -> "Layer":
        norms = address(layer.attention_norm), address(layer.mlp_norm)
        loras = (Lora * 4)(*map(Lora.of, layer.loras))
        return cls(*norms, *linears, loras, HeadNorms.of(layer.head_norms), Attention.of(layer.attention), layer.rope)
