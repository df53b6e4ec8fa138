"""The recurrent layers by torch's operators: all of a step's decodes at once, and a prompt a chunk at a time.

Within a chunk, each token's output is a sum over the tokens before it, which is a few matmuls. Only the chunks follow
one another. ../recurrence.py has the state's layout.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from kvrelay.workers.kernels.recurrence import convolution_rows
from kvrelay.workers.kernels.specs import Scan
from kvrelay.workers.tensors.batch import Batch, Span

_CHUNK = 64
_MAX_RUN_BYTES = 4 * 2**20  # Of states that are copied out of the pool at once, and should stay in the cache.
_NEGLIGIBLE = -60.0  # A decay's logarithm. Below it lie subnormal numbers, which are slow.


@dataclass(frozen=True, slots=True)
class _Run:
    """Neighbouring sequences with equally many tokens."""

    rows: slice
    sequences: int
    new: list[int]  # Those that read no state.
    first_blocks: Tensor  # [sequences, 1]
    block_ids: Tensor

    def take(self, x: Tensor) -> Tensor:
        """From [all tokens, heads, ...] to float32 [sequences, heads, tokens, ...]."""
        return x[self.rows].float().view(self.sequences, -1, *x.shape[1:]).transpose(1, 2)

    def put(self, out: Tensor, result: Tensor) -> None:
        out[self.rows] = result.transpose(1, 2).flatten(0, 1)

    def read(self, pool: Tensor, first_row: int, count: int) -> Tensor:
        """[sequences, the pool's heads, count, width]"""
        rows = _table(pool).index_select(0, self._places(pool, first_row, count, written=False))
        state = rows.view(self.sequences, pool.shape[1], count, pool.shape[3])
        for sequence in self.new:
            state[sequence] = 0
        return state

    def write(self, pool: Tensor, first_row: int, state: Tensor) -> None:
        _table(pool).index_copy_(0, self._places(pool, first_row, state.shape[2], written=True), state.flatten(0, 2))

    def _places(self, pool: Tensor, first_row: int, count: int, *, written: bool) -> Tensor:
        _, heads, block_rows, width = pool.shape
        rows = torch.arange(first_row, first_row + count)
        blocks = self.block_ids[self.first_blocks + 2 * (rows // block_rows) + written]
        of_first_head = blocks * (pool.stride(0) // width) + rows % block_rows
        return (of_first_head[:, None] + torch.arange(heads)[:, None] * block_rows).flatten()


def _table(pool: Tensor) -> Tensor:
    """All of its rows, with those in the gaps between its blocks."""
    width = pool.shape[3]
    return pool.as_strided((((len(pool) - 1) * pool.stride(0) + pool[0].numel()) // width, width), (width, 1))


def _runs(pool: Tensor, batch: Batch, state_rows: int) -> list[_Run]:
    def run(spans: list[Span]) -> _Run:
        rows = slice(spans[0].first_row, spans[-1].rows.stop)
        new = [index for index, span in enumerate(spans) if span.num_rows == span.seq_len]
        return _Run(rows, len(spans), new, torch.tensor([[span.first_block] for span in spans]), batch.block_ids.long())

    most = max(1, _MAX_RUN_BYTES // max(1, state_rows * pool[0, :, 0].nbytes))
    if (key := ("runs", most)) not in batch.kernel_metadata:
        decodes, prompts = batch.spans[: batch.num_decodes], batch.spans[batch.num_decodes :]
        together = [decodes[first : first + most] for first in range(0, len(decodes), most)]
        batch.kernel_metadata[key] = [*map(run, together), *(run([span]) for span in prompts)]
    runs: list[_Run] = batch.kernel_metadata[key]
    return runs


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, pool: Tensor, row: int, batch: Batch) -> Tensor:
    (_, channels, taps), width, out = weight.shape, pool.shape[3], x.new_empty(x.shape)
    count, kept = convolution_rows(channels, taps, width), channels * (taps - 1)
    by_tap = weight.permute(2, 0, 1)[:, :, None].float().contiguous()
    for run in _runs(pool, batch, count):
        earlier = run.read(pool, row, count).flatten(2)[..., :kept].unflatten(2, (taps - 1, channels))
        inputs = torch.cat([earlier, run.take(x)], 2)
        tokens = inputs.shape[2] - (taps - 1)
        last = functional.pad(inputs[:, :, tokens:].flatten(2), (0, count * width - kept))
        run.write(pool, row, last.unflatten(2, (count, width)))
        total = inputs[:, :, :tokens] * by_tap[0]
        for tap in range(1, taps):
            total.addcmul_(inputs[:, :, tap : tap + tokens], by_tap[tap])
        run.put(out, functional.silu(total if bias is None else total.add_(bias[:, None]), inplace=True))
    return out


def delta_scan(qkv: Tensor, decay: Tensor, beta: Tensor, scan: Scan, pool: Tensor, row: int, batch: Batch) -> Tensor:
    members, key_dim = len(scan.rate) // qkv.shape[1], scan.key_dim
    query, key, values = qkv.float().tensor_split([key_dim, 2 * key_dim], -1)
    query, key = (it * torch.rsqrt(it.square().sum(-1, keepdim=True) + 1e-6) for it in (query, key))
    query, key = (it.repeat_interleave(members, 1) for it in (query * key_dim**-0.5, key))
    log_decays = -scan.rate * functional.softplus(decay.float() + scan.bias)
    inputs = query, key, values.reshape(*decay.shape, -1), log_decays, beta.float().sigmoid()
    out = qkv.new_empty(*decay.shape, scan.value_dim)
    for run in _runs(pool, batch, members * key_dim):
        state = run.read(pool, row, members * key_dim)
        run.put(out, _scan(state.view(len(state), -1, key_dim, scan.value_dim), *map(run.take, inputs)))
        run.write(pool, row, state)
    return out


def mamba_scan(xbc: Tensor, step: Tensor, scan: Scan, pool: Tensor, row: int, batch: Batch) -> Tensor:
    assert scan.skip is not None
    members = len(scan.rate) // xbc.shape[1]
    values, key, query = xbc.float().tensor_split([-2 * scan.key_dim, -scan.key_dim], -1)
    query, key = (it.repeat_interleave(members, 1) for it in (query, key))
    values = values.reshape(*step.shape, -1)
    steps = functional.softplus(step.float() + scan.bias).clamp(*scan.step_limits)
    inputs, out = (query, key, values * steps[..., None], -scan.rate * steps), values.new_empty(values.shape)
    for run in _runs(pool, batch, members * scan.value_dim):
        state = run.read(pool, row, members * scan.value_dim)
        run.put(out, _scan(state.view(len(state), -1, scan.value_dim, scan.key_dim).mT, *map(run.take, inputs)))
        run.write(pool, row, state)
    return out.addcmul_(values, scan.skip[:, None]).to(xbc.dtype)


def _scan(state: Tensor, *inputs: Tensor) -> Tensor:
    chunks = zip(*(it.split(_CHUNK, 2) for it in inputs), strict=True)
    return torch.cat([_scan_chunk(state, *chunk) for chunk in chunks], 2)


def _scan_chunk(
    state: Tensor, query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor | None = None
) -> Tensor:
    """Advances `state`, [sequences, heads, key, value], in place. The rest are [sequences, heads, tokens, ...].

    Each token adds key ⊗ value to the decayed state. With `beta`, the value is first replaced by that share of what
    the state does not yet recall for the key.
    """
    total = log_decay.double().cumsum(-1)[..., None]  # In float32, a difference of two large totals would be coarse.
    since_start, between = _exp(total), _exp(total - total.mT).tril_()  # The second is [to, from].
    if beta is not None:
        value = (value - since_start * (key @ state)) * beta[..., None]
        if key.shape[2] > 1:
            overlaps = key @ key.mT * between * beta[..., None]
            value = torch.linalg.solve_triangular(overlaps, value, upper=False, unitriangular=True)
    out = (query @ key.mT * between) @ value + since_start * (query @ state)
    state.mul_(since_start[:, :, -1:]).flatten(0, 1).baddbmm_(
        (key.mT * between[:, :, -1:]).flatten(0, 1), value.flatten(0, 1)
    )
    return out


def _exp(logarithm: Tensor) -> Tensor:
    return functional.threshold(logarithm.float().clamp(max=0), _NEGLIGIBLE, -torch.inf).exp()
