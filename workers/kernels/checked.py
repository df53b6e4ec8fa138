"""Runs a fast path and the reference side by side, and raises where they disagree."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from kvrelay.workers.kernels import recurrence, sampling
from kvrelay.workers.kernels.reference import FP8, Kernels, choice_scores, real_spans
from kvrelay.workers.kernels.specs import (
    UNSCALED,
    Activation,
    AdapterRows,
    AttentionSpec,
    Experts,
    HeadNorms,
    KVScales,
    LoraWeights,
    OwnMatmul,
    Rotation,
    Routing,
    Scan,
)
from kvrelay.workers.tensors.batch import NO_SLOT, Batch
from kvrelay.workers.tensors.packed import Packed, Weight, unpack

# Of a row's largest value: a few roundings in the half formats, a different order of sums in float32.
_TOLERANCE: dict[torch.dtype | str, float] = {torch.float32: 1e-3, torch.float16: 1e-2, torch.bfloat16: 4e-2}
_TOLERANCE[FP8] = 0.13  # A value that lies near the middle between two may be rounded to either.
# Each of an MLP's inputs may be rounded by a 16th. Where one dominates, that enters the gate, `up` and their product.
_FP8_INPUTS = "FP8 inputs"
_TOLERANCE[_FP8_INPUTS] = 0.25


class KernelMismatchError(Exception):
    pass


class CheckedKernels(Kernels):
    """Returns the fast path's results, so a model that runs on it checks exactly the shapes that it will use."""

    def __init__(self, fast: Kernels) -> None:
        self._fast = fast

    def own_matmul(self, weight: Weight, bias: Tensor | None) -> OwnMatmul | None:
        fast = self._fast.own_matmul(weight, bias)
        return None if fast is None else _CheckedMatmul(fast, weight, bias)

    def add_norm(self, x: Tensor, residual: Tensor | None, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        normed, total = super().add_norm(x, residual, weight, eps)
        fast_normed, fast_total = self._fast.add_norm(x, residual, weight, eps)
        return compare("the norm", fast_normed, normed), compare("the residual sum", fast_total, total)

    def gated_norm(self, x: Tensor, gate: Tensor, weight: Tensor, eps: float, *, gate_first: bool) -> Tensor:
        expected = super().gated_norm(x, gate, weight, eps, gate_first=gate_first)
        return compare("the gated norm", self._fast.gated_norm(x, gate, weight, eps, gate_first=gate_first), expected)

    def add_lora(self, out: Tensor, x: Tensor, weights: LoraWeights, rows: AdapterRows) -> Tensor:
        expected = super().add_lora(out.clone(), x, weights, rows)
        return compare("the adapters' product", self._fast.add_lora(out, x, weights, rows), expected)

    def activate(self, gate_up: Tensor, activation: Activation) -> Tensor:
        expected = super().activate(gate_up, activation)
        return compare("the activation", self._fast.activate(gate_up, activation), expected)

    def route(self, logits: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
        chosen, shares = self._fast.route(logits, routing)
        expected, expected_shares = super().route(logits, routing)
        # Experts that tie may change places, so their scores are compared and not their numbers.
        scores = choice_scores(logits, routing)
        is_same = (chosen == expected).all(1, keepdim=True) if scores is not logits else True
        if not torch.allclose(scores.gather(1, chosen), scores.gather(1, expected), 0, 0 if scores is logits else 1e-5):
            raise KernelMismatchError("the router chooses other experts than its reference")
        compare("the router", shares * is_same, expected_shares * is_same)
        return chosen, shares

    def mix_experts(self, x: Tensor, experts: Experts, chosen: Tensor, shares: Tensor) -> Tensor:
        expected = super().mix_experts(x, experts, chosen, shares)
        out = self._fast.mix_experts(x, experts, chosen, shares)
        may_round = x.is_cuda and any(
            isinstance(it, Packed) and it.fp8_inputs for it in (experts.gate_up, experts.down)
        )
        return compare("the mixture of experts", out, expected, _FP8_INPUTS if may_round else None)

    def rotation(self, positions: Tensor, frequencies: Tensor, scale: float) -> Rotation:
        cos, sin = super().rotation(positions, frequencies, scale)
        fast_cos, fast_sin = self._fast.rotation(positions, frequencies, scale)
        return compare("RoPE's cosine", fast_cos, cos), compare("RoPE's sine", fast_sin, sin)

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
        arguments = qkv, pool, layer, batch, rotation, norms, scales
        return _check_store(Kernels().rope_store, self._fast.rope_store, arguments, pool, layer, batch)

    def latent_store(
        self,
        query: Tensor,
        latent: Tensor,
        pool: Tensor,
        layer: int,
        batch: Batch,
        rotation: Rotation,
        norm: Tensor,
        eps: float,
        scales: KVScales = UNSCALED,
    ) -> Tensor:
        arguments = query, latent, pool, layer, batch, rotation, norm, eps, scales
        return _check_store(Kernels().latent_store, self._fast.latent_store, arguments, pool, layer, batch)

    def attend(self, query: Tensor, pool: Tensor, layer: int, batch: Batch, spec: AttentionSpec) -> Tensor:
        expected = super().attend(query, pool, layer, batch, spec)
        return compare("attention", self._fast.attend(query, pool, layer, batch, spec), expected)

    def attend_latent(
        self, query: Tensor, pool: Tensor, layer: int, batch: Batch, spec: AttentionSpec, value_dim: int
    ) -> Tensor:
        expected = super().attend_latent(query, pool, layer, batch, spec, value_dim)
        return compare(
            "latent attention", self._fast.attend_latent(query, pool, layer, batch, spec, value_dim), expected
        )

    def convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None, pool: Tensor, row: int, batch: Batch) -> Tensor:
        _, channels, taps = weight.shape
        state = _State(
            pool, row, recurrence.convolution_rows(channels, taps, pool.shape[3]), batch, channels * (taps - 1)
        )
        return state.check("the convolution", super().convolve, self._fast.convolve, x, weight, bias)

    def delta_scan(
        self, qkv: Tensor, decay: Tensor, beta: Tensor, scan: Scan, pool: Tensor, row: int, batch: Batch
    ) -> Tensor:
        state = _State(pool, row, len(scan.rate) // pool.shape[1] * scan.key_dim, batch)
        return state.check("the delta net", super().delta_scan, self._fast.delta_scan, qkv, decay, beta, scan)

    def mamba_scan(self, xbc: Tensor, step: Tensor, scan: Scan, pool: Tensor, row: int, batch: Batch) -> Tensor:
        state = _State(pool, row, len(scan.rate) // pool.shape[1] * scan.value_dim, batch)
        return state.check("Mamba's scan", super().mamba_scan, self._fast.mamba_scan, xbc, step, scan)

    def sample(self, scores: Tensor, settings: Tensor, keys: Tensor) -> Tensor:
        ids = self._fast.sample(scores, settings, keys)
        if fault := sampling.fault_in(ids, scores, settings, keys):
            raise KernelMismatchError(f"the sampler differs from its reference: {fault}")
        return ids


@dataclass(frozen=True, slots=True)
class _CheckedMatmul:
    fast: OwnMatmul
    weight: Weight
    bias: Tensor | None

    def __call__(self, x: Tensor) -> Tensor:
        return compare("the matmul", self.fast(x), functional.linear(x, unpack(self.weight, x.dtype), self.bias))

    def rows(self, indices: Tensor, like: Tensor) -> Tensor:
        return compare("the embedding", self.fast.rows(indices, like), unpack(self.weight[indices], like.dtype))


@dataclass(frozen=True, slots=True)
class _State:
    """The rows of every sequence's recurrent state that one operation writes."""

    pool: Tensor
    row: int
    count: int
    batch: Batch
    used: int | None = None  # Of each head's values, if the last row has some to spare.

    def check(self, name: str, plain: Callable[..., Tensor], fast: Callable[..., Tensor], *inputs: Any) -> Tensor:
        pool, batch = self.pool, self.batch
        places = [
            recurrence.state_rows(pool, self.row, self.count, batch, it, written=True) for it in real_spans(batch)
        ]
        before = [pool[blocks, :, rows] for blocks, rows in places]
        expected = plain(*inputs, pool, self.row, batch)
        states = [pool[blocks, :, rows] for blocks, rows in places]
        for (blocks, rows), old in zip(places, before, strict=True):
            pool[blocks, :, rows] = old
        out = fast(*inputs, pool, self.row, batch)
        for (blocks, rows), state in zip(places, states, strict=True):
            ours, theirs = (it.transpose(0, 1).flatten(1)[:, : self.used] for it in (pool[blocks, :, rows], state))
            compare(f"the state of {name}", ours, theirs, out.dtype)
        return compare(name, out, expected)


def _check_store(
    plain: Callable[..., Tensor],
    fast: Callable[..., Tensor],
    inputs: tuple[Any, ...],
    pool: Tensor,
    layer: int,
    batch: Batch,
) -> Tensor:
    slots = batch.slots[batch.slots != NO_SLOT]
    written = slots // pool.shape[4], slice(None), layer, slice(None), slots % pool.shape[4]
    query = plain(*inputs).clone()
    stored = pool[written]
    pool[written] = torch.full_like(stored, torch.nan)  # So that a store that goes elsewhere shows.
    fast_query = fast(*inputs)
    compare("the KV store", pool[written], stored)
    return compare("RoPE", fast_query, query)


def compare(name: str, actual: Tensor, expected: Tensor, precision: torch.dtype | str | None = None) -> Tensor:
    """`precision` is the dtype that it was computed in, if not its own."""
    if not len(expected):  # A batch of nothing but padding stores no KV.
        return actual
    error = (actual.float() - expected.float()).flatten(1).abs().amax(1)
    worst = (error / expected.float().flatten(1).abs().amax(1).clamp(min=1e-4)).max().item()
    if not worst <= _TOLERANCE[precision or expected.dtype]:
        raise KernelMismatchError(f"{name} differs from its reference by {worst:.2g} of a row's largest value")
    return actual
