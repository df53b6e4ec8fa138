"""Other libraries' causal attention, for one long prompt at a time.

Its KV is first copied out of the pool, so a library sees no block table and no slot that was never written.
The adapters for FlashAttention 3 and FlashInfer only follow their sources, and have not run on a GPU. Start-up
checks each before it is used.
"""

from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec

import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from kvrelay.workers.tensors.batch import Span
from kvrelay.workers.tensors.torch_internals import cudnn_attention, flash_attention

LENGTH_STEP = 1024
_GATHERED_KEYS = 32


@dataclass(frozen=True, slots=True)
class Library:
    name: str
    module: str
    # (query, keys, values, scale), each tensor [tokens, heads, dim]. The last query sees every key.
    attend: Callable[[Tensor, Tensor, Tensor, float], Tensor]
    # It compiles for each new shape, which no request may wait for. So it gets only shapes that start-up
    # has run: as many queries as keys, and a multiple of LENGTH_STEP.
    fixed_shapes: bool = False

    def padded(self, seq_len: int) -> int:
        return -(-seq_len // LENGTH_STEP) * LENGTH_STEP if self.fixed_shapes else seq_len


def _flash_3(query: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
    attend = import_module("flash_attn_interface").flash_attn_func
    out = attend(query[None], keys[None], values[None], softmax_scale=scale, causal=True)
    result: Tensor = out[0] if isinstance(out, tuple) else out  # Some versions add the softmax's sums.
    return result[0]


def _flashinfer(query: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
    attend = import_module("flashinfer").single_prefill_with_kv_cache
    out: Tensor = attend(query, keys, values, causal=True, sm_scale=scale)
    return out


_LIBRARIES = [
    Library("cuDNN", "torch", cudnn_attention, fixed_shapes=True),
    Library("torch's FlashAttention", "torch", flash_attention),
    Library("FlashAttention 3", "flash_attn_interface", _flash_3),
    Library("FlashInfer", "flashinfer", _flashinfer),
]


def installed() -> list[Library]:
    return [library for library in _LIBRARIES if find_spec(library.module)]


def attend_span(
    library: Library, query: Tensor, cache: Tensor, block_ids: Tensor, span: Span, scale: float, room: Tensor
) -> Tensor:
    """`cache` is one layer of the pool, and `room` is [2, keys, kv_heads, dim] for the copy."""
    length, (_, kv_heads, _, block_size, dim) = library.padded(span.seq_len), cache.shape
    keys, values = room[:, :length]
    gather_kernel[triton.cdiv(length, _GATHERED_KEYS), kv_heads](
        cache, block_ids[span.first_block :], keys, values, span.seq_len, length,
        cache.stride(0), cache.stride(1), block_size, kv_heads, dim, triton.next_power_of_2(dim), _GATHERED_KEYS,
    )  # fmt: skip
    if not library.fixed_shapes or span.num_rows == length:
        return library.attend(query[span.rows], keys, values, scale)
    context = span.seq_len - span.num_rows
    padded = functional.pad(query[span.rows], (0, 0, 0, 0, context, length - span.seq_len))
    return library.attend(padded, keys, values, scale)[context : span.seq_len]


@triton.jit(do_not_specialize=["seq_len", "length"], do_not_specialize_on_alignment=["table_ptr"])
def gather_kernel(
    cache_ptr: tl.tensor,
    table_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    values_ptr: tl.tensor,
    seq_len: tl.tensor,
    length: tl.tensor,
    BLOCK_STRIDE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    TILE_DIM: tl.constexpr,
    TILE_KEYS: tl.constexpr,
) -> None:
    """One program for a tile of positions and a KV head. From `seq_len` to `length` it writes zeros."""
    positions, head = (tl.program_id(0) * TILE_KEYS + tl.arange(0, TILE_KEYS))[:, None], tl.program_id(1)
    dims = tl.arange(0, TILE_DIM)[None, :]
    blocks = tl.load(table_ptr + positions // BLOCK_SIZE, mask=positions < seq_len, other=0).to(tl.int64)
    source = cache_ptr + blocks * BLOCK_STRIDE + head * HEAD_STRIDE + positions % BLOCK_SIZE * DIM + dims
    target = (positions * KV_HEADS + head) * DIM + dims
    present, wanted = (positions < seq_len) & (dims < DIM), (positions < length) & (dims < DIM)
    keys, values = tl.load(source, mask=present, other=0.0), tl.load(source + BLOCK_SIZE * DIM, mask=present, other=0.0)
    tl.store(keys_ptr + target, keys, mask=wanted)
    tl.store(values_ptr + target, values, mask=wanted)
