"""The recurrent layers' reference, one token at a time, and how their state lies in the pool.

A state is a list of rows for each of the pool's heads, and a layer has a run of those rows. Its convolution keeps its
last inputs, oldest first, and flattened over as many rows as they need. Its scan keeps a matrix for each head:
[key, value] in the delta net, and [value, key] in Mamba.

A chunk reads one state and writes another, which may be the same. So the prefix cache keeps a state with no copy. A
chunk that starts a sequence reads nothing.
"""

import torch
from torch import Tensor
from torch.nn import functional

from kvrelay.workers.kernels.specs import Scan
from kvrelay.workers.tensors.batch import Batch, Span

_READ, _WRITE = 0, 1


def convolution_rows(channels: int, taps: int, width: int) -> int:
    """For one of the pool's heads, with so many channels."""
    return -(-channels * (taps - 1) // width)


def state_rows(
    pool: Tensor, first_row: int, count: int, batch: Batch, span: Span, *, written: bool
) -> tuple[Tensor, ...]:
    """The blocks of some of a state's rows, and their rows in those."""
    rows = torch.arange(first_row, first_row + count, device=pool.device)
    entries = span.first_block + 2 * (rows // pool.shape[2]) + (_WRITE if written else _READ)
    return batch.block_ids[entries].long(), rows % pool.shape[2]


def read_state(pool: Tensor, first_row: int, count: int, batch: Batch, span: Span) -> Tensor:
    """[the pool's heads, count, width]"""
    if span.seq_len == span.num_rows:
        return pool.new_zeros(pool.shape[1], count, pool.shape[3])
    blocks, rows = state_rows(pool, first_row, count, batch, span, written=False)
    return pool[blocks, :, rows].transpose(0, 1).contiguous()


def write_state(pool: Tensor, first_row: int, batch: Batch, span: Span, state: Tensor) -> None:
    blocks, rows = state_rows(pool, first_row, state.shape[1], batch, span, written=True)
    pool[blocks, :, rows] = state.transpose(0, 1)


def convolve(
    x: Tensor, weight: Tensor, bias: Tensor | None, pool: Tensor, first_row: int, batch: Batch, span: Span
) -> Tensor:
    (units, channels, taps), width = weight.shape, pool.shape[3]
    count, kept = convolution_rows(channels, taps, width), channels * (taps - 1)
    earlier = read_state(pool, first_row, count, batch, span).flatten(1)[:, :kept].reshape(units, taps - 1, channels)
    inputs = torch.cat([earlier, x[span.rows].float().transpose(0, 1)], 1)  # [units, tokens, channels]
    last = functional.pad(inputs[:, span.num_rows :].flatten(1), (0, count * width - kept))
    write_state(pool, first_row, batch, span, last.view(units, count, width))
    out = (inputs.unfold(1, taps, 1) * weight[:, None].float()).sum(-1).transpose(0, 1)
    return functional.silu(out if bias is None else out + bias).to(x.dtype)


def delta_scan(
    qkv: Tensor, decay: Tensor, beta: Tensor, scan: Scan, pool: Tensor, first_row: int, batch: Batch, span: Span
) -> Tensor:
    units, heads, key_dim = qkv.shape[1], len(scan.rate), scan.key_dim
    query, key, values = qkv[span.rows].float().tensor_split([key_dim, 2 * key_dim], -1)
    query, key = (it * torch.rsqrt(it.square().sum(-1, keepdim=True) + 1e-6) for it in (query, key))
    queries, keys = (it.repeat_interleave(heads // units, 1) for it in (query * key_dim**-0.5, key))
    decays = torch.exp(-scan.rate * functional.softplus(decay[span.rows].float() + scan.bias))
    betas = beta[span.rows].float().sigmoid()
    state = read_state(pool, first_row, heads // units * key_dim, batch, span).view(heads, key_dim, -1)
    out = []
    for q, k, v, d, b in zip(queries, keys, values.reshape(span.num_rows, heads, -1), decays, betas, strict=True):
        state = state * d[:, None, None]
        state = state + k[:, :, None] * (b[:, None] * (v - (state * k[:, :, None]).sum(1)))[:, None]
        out.append((state * q[:, :, None]).sum(1))
    write_state(pool, first_row, batch, span, state.view(units, -1, scan.value_dim))
    return torch.stack(out).to(qkv.dtype)


def mamba_scan(xbc: Tensor, step: Tensor, scan: Scan, pool: Tensor, first_row: int, batch: Batch, span: Span) -> Tensor:
    assert scan.skip is not None
    units, heads = xbc.shape[1], len(scan.rate)
    values, key, query = xbc[span.rows].float().tensor_split([-2 * scan.key_dim, -scan.key_dim], -1)
    queries, keys = (it.repeat_interleave(heads // units, 1) for it in (query, key))
    steps = functional.softplus(step[span.rows].float() + scan.bias).clamp(*scan.step_limits)
    state = read_state(pool, first_row, heads // units * scan.value_dim, batch, span).view(heads, scan.value_dim, -1)
    out = []
    for c, b, x, d in zip(queries, keys, values.reshape(span.num_rows, heads, -1), steps, strict=True):
        state = state * torch.exp(-scan.rate * d)[:, None, None] + (d[:, None] * x)[:, :, None] * b[:, None]
        out.append((state * c[:, None]).sum(-1) + scan.skip[:, None] * x)
    write_state(pool, first_row, batch, span, state.view(units, -1, scan.key_dim))
    return torch.stack(out).to(xbc.dtype)
