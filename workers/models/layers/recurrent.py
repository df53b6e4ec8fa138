"""The gated delta net and Mamba-2: a projection, a short convolution, a scan, a gated norm, and a projection back.

Ranks divide the *groups*: the delta net's key heads, or Mamba's groups. A checkpoint lays the convolution's channels
out by kind, such as all queries and then all keys. Here a group's lie together, so its state is one head of the pool.
"""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from kvrelay.workers.kernels.recurrence import convolution_rows
from kvrelay.workers.kernels.specs import Scan
from kvrelay.workers.models.layers.block import PoolMixer
from kvrelay.workers.models.layers.builder import Builder, Projection
from kvrelay.workers.models.layers.forward_pass import ForwardPass
from kvrelay.workers.tensors.kv_cache import RecurrentState
from kvrelay.workers.tensors.shard import ShardSlice


def _by_group(groups: ShardSlice, widths: Sequence[int]) -> Tensor:
    """This rank's rows, group by group, of a tensor that has one run of `widths[i]` rows a group after another."""
    firsts = accumulate((groups.total * width for width in widths), initial=0)
    own = torch.arange(groups.start, groups.stop)[:, None]
    runs = [first + own * width + torch.arange(width) for first, width in zip(firsts, widths, strict=False)]
    return torch.cat(runs, 1).flatten()


class _Convolution:
    def __init__(
        self, builder: Builder, module: str, groups: ShardSlice, widths: Sequence[int], taps: int, bias: bool
    ) -> None:
        self._groups = groups.length
        rows, total, get = _by_group(groups, widths), groups.total * sum(widths), builder.weights.get
        self._weight = get(f"{module}.weight", total, 1, taps)[rows].view(groups.length, -1, taps)
        self._bias = get(f"{module}.bias", total)[rows].view(groups.length, -1) if bias else None

    def __call__(self, x: Tensor, state: int, run: ForwardPass) -> Tensor:
        grouped = x.view(len(x), self._groups, -1)
        return run.kernels.convolve(grouped, self._weight, self._bias, *run.pool.of_layer(state, run.batch))


def _per_head(builder: Builder, module: str, heads: ShardSlice, *names: str) -> list[Tensor]:
    return [builder.weights.get(f"{module}.{name}", heads, dtype=torch.float32) for name in names]


class DeltaNet(PoolMixer):
    def __init__(self, builder: Builder, module: str, *, is_grouped: bool) -> None:
        """`is_grouped`: the checkpoint has two projections whose rows are by key head, and not four by kind."""
        c = builder.config
        groups = builder.shard.slice_of(c.linear_num_key_heads)
        heads = groups.times(members := c.linear_num_value_heads // groups.total)
        key_dim, value_dim, taps = c.linear_key_head_dim, c.linear_value_head_dim, c.linear_conv_kernel_dim
        widths = key_dim, key_dim, members * value_dim
        load = _grouped_projections if is_grouped else _separate_projections
        self._in = builder.merge(*load(builder, module, groups, widths, members))
        self._sizes = [groups.length * sum(widths), heads.length * value_dim, heads.length, heads.length]
        self._convolution = _Convolution(builder, f"{module}.conv1d", groups, widths, taps, bias=False)
        log_rate, bias = _per_head(builder, module, heads, "A_log", "dt_bias")
        self._scan = Scan(log_rate.exp(), bias, key_dim, value_dim)
        self._norm, self._eps = builder.norm(f"{module}.norm", value_dim).weight.repeat(heads.length, 1), builder.eps
        self._out = builder.output(f"{module}.out_proj", heads.times(value_dim))
        self._scan_row = convolution_rows(sum(widths), taps, value_dim)
        self.state = builder.add_state(RecurrentState(groups.total, self._scan_row + members * key_dim, value_dim))

    def store(self, x: Tensor, run: ForwardPass) -> tuple[Tensor, Tensor]:
        qkv, gate, beta, decay = self._in(x).split(self._sizes, 1)
        qkv = self._convolution(qkv, self.state, run)
        pool, row, batch = run.pool.of_layer(self.state, run.batch)
        return run.kernels.delta_scan(qkv, decay, beta, self._scan, pool, row + self._scan_row, batch), gate

    def __call__(self, x: Tensor, run: ForwardPass) -> Tensor:
        x, gate = (run.keep(part).view(-1, *self._norm.shape) for part in self.store(x, run))
        return self._out(run.kernels.gated_norm(x, gate, self._norm, self._eps, gate_first=False).flatten(1))


def _separate_projections(
    builder: Builder, module: str, groups: ShardSlice, widths: Sequence[int], members: int
) -> list[Projection]:
    def load(name: str, rows: int | ShardSlice) -> Projection:
        return builder.projection(f"{module}.in_proj_{name}", rows, builder.hidden)

    qkv = load("qkv", groups.total * sum(widths)).take(_by_group(groups, widths))
    return [qkv, load("z", groups.times(widths[2])), load("b", groups.times(members)), load("a", groups.times(members))]


def _grouped_projections(
    builder: Builder, module: str, groups: ShardSlice, widths: Sequence[int], members: int
) -> list[Projection]:
    def load(name: str, first: int, second: int) -> Projection:
        stored = builder.projection(f"{module}.in_proj_{name}", groups.times(first + second), builder.hidden)
        rows = torch.arange(groups.length * (first + second)).view(groups.length, -1)
        return stored.take(torch.cat([rows[:, :first].flatten(), rows[:, first:].flatten()]))

    return [load("qkvz", sum(widths), widths[2]), load("ba", members, members)]


class Mamba(PoolMixer):
    def __init__(self, builder: Builder, module: str) -> None:
        c = builder.config
        groups = builder.shard.slice_of(c.n_groups)
        heads = groups.times(members := c.mamba_num_heads // groups.total)
        inner, state_size = heads.times(c.mamba_head_dim), c.ssm_state_size
        widths = members * c.mamba_head_dim, state_size, state_size
        steps = inner.total + groups.total * sum(widths)  # The rows are the gate, the channels, and then the steps.
        rows = [
            torch.arange(inner.start, inner.stop),
            inner.total + _by_group(groups, widths),
            steps + torch.arange(heads.start, heads.stop),
        ]
        stored = builder.projection(f"{module}.in_proj", steps + heads.total, builder.hidden, c.use_bias)
        self._in, self._sizes = builder.merge(stored.take(torch.cat(rows))), [len(part) for part in rows]
        self._convolution = _Convolution(builder, f"{module}.conv1d", groups, widths, c.conv_kernel, c.use_conv_bias)
        log_rate, bias, skip = _per_head(builder, module, heads, "A_log", "dt_bias", "D")
        least, most = map(float, c.time_step_limit)
        self._scan = Scan(log_rate.exp(), bias, state_size, c.mamba_head_dim, skip, (least, most))
        self._norm, self._eps = builder.norm(f"{module}.norm", inner).weight.view(groups.length, -1), builder.eps
        self._out = builder.output(f"{module}.out_proj", inner, c.use_bias)
        self._scan_row = convolution_rows(sum(widths), c.conv_kernel, state_size)
        self.state = builder.add_state(RecurrentState(groups.total, self._scan_row + widths[0], state_size))

    def store(self, x: Tensor, run: ForwardPass) -> tuple[Tensor, Tensor]:
        gate, xbc, step = self._in(x).split(self._sizes, 1)
        xbc = self._convolution(xbc, self.state, run)
        pool, row, batch = run.pool.of_layer(self.state, run.batch)
        return run.kernels.mamba_scan(xbc, step, self._scan, pool, row + self._scan_row, batch), gate

    def __call__(self, x: Tensor, run: ForwardPass) -> Tensor:
        x, gate = (run.keep(part).view(-1, *self._norm.shape) for part in self.store(x, run))
        return self._out(run.kernels.gated_norm(x, gate, self._norm, self._eps, gate_first=True).flatten(1))
