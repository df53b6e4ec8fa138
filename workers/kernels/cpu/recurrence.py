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
_MOST_DECODES = 16  # At once. Their states are copied out of the pool, and each may be several megabytes.
_NEGLIGIBLE = -60.0  # A decay's logarithm. Below it lie subnormal numbers, which are slow.


@dataclass(frozen=True, slots=True)
class _Run:
    """Neighbouring sequences with equally many tokens."""

    rows: slice
    is_new: Tensor  # [sequences]
    first_blocks: Tensor  # [sequences, 1]
    block_ids: Tensor

    def take(self, x: Tensor) -> Tensor:
        """From [all tokens, heads, ...] to float32 [sequences, heads, tokens, ...]."""
        return x[self.rows].float().unflatten(0, (len(self.is_new), -1)).transpose(1, 2)

    def put(self, out: Tensor, result: Tensor) -> None:
        out[self.rows] = result.transpose(1, 2).flatten(0, 1)

    def read(self, pool: Tensor, first_row: int, count: int) -> Tensor:
        """[sequences, the pool's heads, count, width]"""
        state = pool[self._places(pool, first_row, count, written=False)]
        return state.masked_fill_(self.is_new[:, None, None, None], 0)

    def write(self, pool: Tensor, first_row: int, state: Tensor) -> None:
        pool[self._places(pool, first_row, state.shape[2], written=True)] = state

    def _places(self, pool: Tensor, first_row: int, count: int, *, written: bool) -> tuple[Tensor, ...]:
        rows = torch.arange(first_row, first_row + count)
        blocks = self.block_ids[self.first_blocks + 2 * (rows // pool.shape[2]) + written]
        return blocks[:, None], torch.arange(pool.shape[1])[:, None], rows % pool.shape[2]


def _runs(batch: Batch) -> list[_Run]:
    def run(spans: list[Span]) -> _Run:
        _, tokens, seq_lens, first_blocks = torch.tensor(spans).T
        rows = slice(spans[0].first_row, spans[-1].rows.stop)
        return _Run(rows, tokens == seq_lens, first_blocks[:, None], batch.block_ids.long())

    if "runs" not in batch.kernel_metadata:
        decodes, prompts = batch.spans[: batch.num_decodes], batch.spans[batch.num_decodes :]
        together = [decodes[first : first + _MOST_DECODES] for first in range(0, len(decodes), _MOST_DECODES)]
        batch.kernel_metadata["runs"] = [*map(run, together), *(run([span]) for span in prompts)]
    runs: list[_Run] = batch.kernel_metadata["runs"]
    return runs


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, pool: Tensor, row: int, batch: Batch) -> Tensor:
    (_, channels, taps), width, out = weight.shape, pool.shape[3], x.new_empty(x.shape)
    count, kept = convolution_rows(channels, taps, width), channels * (taps - 1)
    by_tap = weight.permute(2, 0, 1)[:, :, None].float().contiguous()
    for run in _runs(batch):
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
    for run in _runs(batch):
        state = run.read(pool, row, members * key_dim).contiguous()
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
    for run in _runs(batch):
        state = run.read(pool, row, members * scan.value_dim).contiguous()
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
    state.mul_(since_start[:, :, -1:]).add_((key.mT * between[:, :, -1:]) @ value)
    return out


def _exp(logarithm: Tensor) -> Tensor:
    return functional.threshold(logarithm.float().clamp(max=0), _NEGLIGIBLE, -torch.inf).exp()
