"""Runs a fast path and the reference side by side, and raises where they disagree."""

import torch
from torch import Tensor
from torch.nn import functional

from kvrelay.workers.kernels import sampling
from kvrelay.workers.kernels.reference import AttentionSpec, Experts, HeadNorms, Kernels, Matmul, Rotation
from kvrelay.workers.tensors.batch import NO_SLOT, Batch

# Of a row's largest value: a few roundings in the half formats, a different order of sums in float32.
_TOLERANCE = {torch.float32: 1e-3, torch.float16: 1e-2, torch.bfloat16: 4e-2}


class KernelMismatchError(Exception):
    pass


class CheckedKernels(Kernels):
    """Returns the fast path's results, so a model that runs on it checks exactly the shapes that it will use."""

    def __init__(self, fast: Kernels) -> None:
        self._fast = fast

    def own_matmul(self, weight: Tensor, bias: Tensor | None) -> Matmul | None:
        if (fast := self._fast.own_matmul(weight, bias)) is None:
            return None
        return lambda x: compare("the matmul", fast(x), functional.linear(x, weight, bias))

    def add_norm(self, x: Tensor, residual: Tensor | None, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        normed, total = super().add_norm(x, residual, weight, eps)
        fast_normed, fast_total = self._fast.add_norm(x, residual, weight, eps)
        return compare("the norm", fast_normed, normed), compare("the residual sum", fast_total, total)

    def silu_mul(self, gate_up: Tensor) -> Tensor:
        expected = super().silu_mul(gate_up)
        return compare("the activation", self._fast.silu_mul(gate_up), expected)

    def route(self, logits: Tensor, per_token: int, normalised: bool) -> tuple[Tensor, Tensor]:
        chosen, shares = self._fast.route(logits, per_token, normalised)
        expected, expected_shares = super().route(logits, per_token, normalised)
        # Experts that tie may change places, so their logits are compared and not their numbers.
        if not torch.equal(logits.gather(1, chosen), logits.gather(1, expected)):
            raise KernelMismatchError("the router chooses other experts than its reference")
        return chosen, compare("the router", shares, expected_shares)

    def mix_experts(self, x: Tensor, experts: Experts, chosen: Tensor, shares: Tensor) -> Tensor:
        expected = super().mix_experts(x, experts, chosen, shares)
        return compare("the mixture of experts", self._fast.mix_experts(x, experts, chosen, shares), expected)

    def rotation(self, positions: Tensor, frequencies: Tensor, scale: float) -> Rotation:
        cos, sin = super().rotation(positions, frequencies, scale)
        fast_cos, fast_sin = self._fast.rotation(positions, frequencies, scale)
        return compare("RoPE's cosine", fast_cos, cos), compare("RoPE's sine", fast_sin, sin)

    def rope_store(
        self, qkv: Tensor, pool: Tensor, layer: int, batch: Batch, rotation: Rotation | None, norms: HeadNorms | None
    ) -> Tensor:
        slots = batch.slots[batch.slots != NO_SLOT]
        written = slots // pool.shape[4], slice(None), layer, slice(None), slots % pool.shape[4]
        query = super().rope_store(qkv, pool, layer, batch, rotation, norms).clone()
        stored = pool[written]
        pool[written] = torch.nan  # So that a store that goes elsewhere shows.
        fast_query = self._fast.rope_store(qkv, pool, layer, batch, rotation, norms)
        compare("the KV store", pool[written], stored)
        return compare("RoPE", fast_query, query)

    def attend(self, query: Tensor, pool: Tensor, layer: int, batch: Batch, spec: AttentionSpec) -> Tensor:
        expected = super().attend(query, pool, layer, batch, spec)
        return compare("attention", self._fast.attend(query, pool, layer, batch, spec), expected)

    def sample(self, scores: Tensor, settings: Tensor, keys: Tensor) -> Tensor:
        ids = self._fast.sample(scores, settings, keys)
        if fault := sampling.fault_in(ids, scores, settings, keys):
            raise KernelMismatchError(f"the sampler differs from its reference: {fault}")
        return ids


def compare(name: str, actual: Tensor, expected: Tensor) -> Tensor:
    if not len(expected):  # A batch of nothing but padding stores no KV.
        return actual
    error = (actual.float() - expected.float()).flatten(1).abs().amax(1)
    worst = (error / expected.float().flatten(1).abs().amax(1).clamp(min=1e-4)).max().item()
    if not worst <= _TOLERANCE[expected.dtype]:
        raise KernelMismatchError(f"{name} differs from its reference by {worst:.2g} of a row's largest value")
    return actual
