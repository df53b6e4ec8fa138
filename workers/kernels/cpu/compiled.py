"""The CPU's fastest paths, which call the C kernels of c/kernels.c."""

import logging
from ctypes import byref
from functools import cache

import torch
from torch import Tensor

from kvrelay.workers.kernels.cases.attention import CASES, run_case
from kvrelay.workers.kernels.cases.layer_state import LATENT_CASES, RECURRENT_CASES, run_latent_case, run_recurrent_case
from kvrelay.workers.kernels.cases.lora import LORA_CASES, run_lora_case
from kvrelay.workers.kernels.cases.matmul import MATMUL_CASES, run_matmul_case
from kvrelay.workers.kernels.cases.moe import ACTIVATIONS, MOE_CASES, run_activation_case, run_moe_case
from kvrelay.workers.kernels.checked import CheckedKernels, KernelMismatchError
from kvrelay.workers.kernels.cpu import bindings
from kvrelay.workers.kernels.cpu.bindings import Lora, Paging, RowGroups, States, address, widened
from kvrelay.workers.kernels.cpu.compiler import BuildError
from kvrelay.workers.kernels.cpu.kernels import CpuKernels
from kvrelay.workers.kernels.cpu.products import Matmul, Products
from kvrelay.workers.kernels.reference import Kernels
from kvrelay.workers.kernels.sampling import GREEDY_BELOW
from kvrelay.workers.kernels.specs import (
    UNSCALED,
    Activation,
    AdapterRows,
    AttentionSpec,
    DenseLayer,
    Experts,
    HeadNorms,
    KVScales,
    Layers,
    LoraWeights,
    OwnMatmul,
    Rotation,
    Scan,
)
from kvrelay.workers.tensors.batch import Batch
from kvrelay.workers.tensors.packed import Packed, Weight

logger = logging.getLogger(__name__)


@cache
def fastest_cpu_kernels(dtype: torch.dtype) -> Kernels:
    """The compiled kernels if they can be built here and equal the reference, else torch's operators."""
    try:
        kernels = CompiledKernels() if dtype == torch.float32 else WideningKernels()
        _self_check(kernels, dtype)
        return kernels
    except BuildError as error:
        reason = f"could not be built, which takes GCC as `cc` or in $CC: {error}"
    except KernelMismatchError as error:
        reason = f"failed their self-check: {error}"
    logger.warning("Using torch's slower CPU operators. kvrelay's own kernels %s.", reason)
    return CpuKernels()


def _self_check(kernels: "WideningKernels", dtype: torch.dtype) -> None:
    """In float32, where the tolerance is tightest. C sees no other type, apart from an adapter's weights."""
    checked, where = CheckedKernels(kernels), (torch.device("cpu"), torch.float32)
    if isinstance(kernels, CompiledKernels):
        for case in CASES.values():
            if not case.skipped_elements:  # Not every system lets a process map that much.
                run_case(checked, case, *where)
        run_latent_case(checked, min(LATENT_CASES.values(), key=lambda case: case.rank), *where)
        scores = torch.randn(3, 3001, generator=torch.Generator().manual_seed(0))
        checked.sample(scores, torch.zeros(3, 4), torch.zeros(3, 2, dtype=torch.int32))
    for activation in ACTIVATIONS:
        run_activation_case(checked, activation, *where)
    for matmul in MATMUL_CASES.values():
        run_matmul_case(checked, matmul, *where)
    run_lora_case(checked, LORA_CASES["odd sizes"], torch.device("cpu"), dtype)
    for moe in MOE_CASES.values():
        run_moe_case(checked, moe, *where)
    for recurrent in RECURRENT_CASES.values():
        run_recurrent_case(checked, recurrent, *where)


class WideningKernels(CpuKernels):
    """For 16-bit models: torch's operators, but C in float32 for packed weights, adapters and recurrent state."""

    def __init__(self) -> None:
        self._c = bindings.load()
        self._products = Products(self._c)

    def own_matmul(self, weight: Weight, bias: Tensor | None) -> OwnMatmul | None:
        return self._products.matmul(weight, bias) if _can_multiply(weight) else None

    def add_lora(self, out: Tensor, x: Tensor, weights: LoraWeights, rows: AdapterRows) -> Tensor:
        lora, groups = Lora.of(weights), RowGroups.of(rows, len(weights.ranks))
        assert x.shape == (len(rows.slots), lora.depth) and out.shape == (len(x), lora.width)
        total, x = widened(out), widened(x)
        low = x.new_empty(len(x), lora.parts * lora.most_rank)
        self._c.add_lora(total.data_ptr(), x.data_ptr(), byref(lora), byref(groups), low.data_ptr())
        return out if total is out else out.copy_(total)

    def mix_experts(self, x: Tensor, experts: Experts, chosen: Tensor, shares: Tensor) -> Tensor:
        is_gemv = len(x) == 1 and isinstance(experts.down, Tensor)  # torch's needs no panels, and is a fifth faster.
        if is_gemv or not _can_multiply(experts.gate_up) or not _can_multiply(experts.down):
            return super().mix_experts(x, experts, chosen, shares)
        return self._products.mix_experts(x, experts, chosen, shares, self.activate)

    def activate(self, gate_up: Tensor, activation: Activation) -> Tensor:
        if gate_up.dtype != torch.float32:
            return super().activate(gate_up, activation)
        (rows, width), gate_up = gate_up.shape, gate_up.contiguous()
        out = gate_up.new_empty(rows, width // 2 if activation.is_gated else width)
        self._c.activate(out.data_ptr(), address(gate_up), *out.shape, byref(bindings.Activation.of(activation)))
        return out

    def gated_norm(self, x: Tensor, gate: Tensor, weight: Tensor, eps: float, *, gate_first: bool) -> Tensor:
        (tokens, parts, width), out = x.shape, torch.empty(x.shape, dtype=torch.float32)
        inputs = widened(x), widened(gate), widened(weight.expand(parts, width))
        assert gate.shape == x.shape
        self._c.gated_norm(out.data_ptr(), *map(address, inputs), tokens * parts, parts, width, eps, gate_first)
        return out.to(x.dtype)

    def convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None, pool: Tensor, row: int, batch: Batch) -> Tensor:
        (units, channels, taps), out = weight.shape, torch.empty(x.shape, dtype=torch.float32)
        inputs = widened(x), widened(weight), None if bias is None else widened(bias)
        assert x.shape[1:] == (units, channels) and units == pool.shape[1]
        self._c.convolve(out.data_ptr(), *map(address, inputs), channels, taps, byref(States.of(pool, batch)), row)
        return out.to(x.dtype)

    def delta_scan(
        self, qkv: Tensor, decay: Tensor, beta: Tensor, scan: Scan, pool: Tensor, row: int, batch: Batch
    ) -> Tensor:
        assert pool.shape[3] == scan.value_dim
        return self._scan(qkv, widened(decay), widened(beta), scan, States.of(pool, batch), row)

    def mamba_scan(self, xbc: Tensor, step: Tensor, scan: Scan, pool: Tensor, row: int, batch: Batch) -> Tensor:
        assert pool.shape[3] == scan.key_dim and scan.skip is not None
        return self._scan(xbc, widened(step), None, scan, States.of(pool, batch), row)

    def _scan(self, x: Tensor, steps: Tensor, betas: Tensor | None, scan: Scan, states: States, row: int) -> Tensor:
        out, inputs = steps.new_empty(*steps.shape, scan.value_dim), (widened(x), steps, betas)
        self._c.scan(out.data_ptr(), *map(address, inputs), byref(bindings.Scan.of(scan)), byref(states), row)
        return out.to(x.dtype)


class CompiledKernels(WideningKernels):
    """For float32 models: C throughout."""

    def own_layers(self, layers: list[DenseLayer], eps: float) -> Layers | None:
        linears = [[matmul.linear for matmul in layer.matmuls if isinstance(matmul, Matmul)] for layer in layers]
        if any(len(own) < 4 for own in linears):  # One reorders its inputs, or is parts of unlike formats.
            return None
        if {len(layer.loras) for layer in layers} not in ({0}, {4}):  # C takes adapters in every product, or in none.
            return None
        table = (bindings.Layer * len(layers))(*map(bindings.Layer.of, layers, linears))  # `run` keeps `layers` alive.
        widest = max(max(at.qkv.depth, at.qkv.width, at.gate_up.width) for at in table)
        widest_low = max(lora.parts * lora.most_rank for at in table for lora in at.loras)

        def run(total: Tensor, pool: Tensor, batch: Batch, rotation: Rotation) -> tuple[Tensor, Tensor]:
            paging, x, room = Paging.of(pool, batch), torch.empty_like(total), total.new_empty(2, len(total), widest)
            assert len(layers) <= paging.layers
            groups = low = None
            if batch.adapter_slots is not None:
                assert len(batch.adapter_slots) == len(total)
                groups = byref(RowGroups.of(AdapterRows(batch.adapter_slots), len(layers[0].loras[0].ranks)))
                low = total.new_empty(len(total), widest_low)
            self._c.dense_layers(
                x.data_ptr(), address(total), *map(address, room), table, len(layers), byref(paging),
                *map(address, rotation), eps, groups, address(low),
            )  # fmt: skip
            return x, total

        return run

    def add_norm(self, x: Tensor, residual: Tensor | None, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        x = x.contiguous()
        out, width = torch.empty_like(x), x.shape[-1]
        total, added = (x, None) if residual is None else (residual, x)
        self._c.add_norm(
            out.data_ptr(), address(total), address(added), address(weight), x.numel() // width, width, eps
        )
        return out, total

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
        paging, (rows, all_heads, dim), qkv = Paging.of(pool, batch), qkv.shape, qkv.contiguous()
        heads = all_heads - 2 * paging.kv_heads
        query = qkv.new_empty(rows, heads, dim)
        cos, sin = rotation or (None, None)
        self._c.rope_store(
            query.data_ptr(), address(qkv), byref(paging), layer, heads, address(cos), address(sin),
            byref(bindings.HeadNorms.of(norms)), byref(bindings.KVScales(*scales)),
        )  # fmt: skip
        return query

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
        query, latent, out = query.contiguous(), latent.contiguous(), query.new_empty(query.shape)
        assert latent.shape[1] == pool.shape[5] == len(norm) + query.shape[2]
        self._c.latent_store(
            out.data_ptr(), address(query), address(latent), byref(Paging.of(pool, batch)), layer, query.shape[1],
            *map(address, rotation), address(norm), len(norm), eps, byref(bindings.KVScales(*scales)),
        )  # fmt: skip
        return out

    def _attend(
        self, query: Tensor, pool: Tensor, layer: int, batch: Batch, spec: AttentionSpec, value_dim: int
    ) -> Tensor:
        (rows, heads, _), query = query.shape, query.contiguous()
        out, attention = query.new_empty(rows, heads, value_dim), bindings.Attention.of(spec, value_dim)
        self._c.attend(out.data_ptr(), address(query), byref(Paging.of(pool, batch)), layer, heads, byref(attention))
        return out

    def sample(self, scores: Tensor, settings: Tensor, keys: Tensor) -> Tensor:
        if scores.dtype != torch.float32 or (settings.numpy()[:, 0] >= GREEDY_BELOW).any():
            return super().sample(scores, settings, keys)
        scores, ids = scores.contiguous(), torch.empty(len(scores), dtype=torch.int32)
        self._c.greedy(ids.data_ptr(), address(scores), *scores.shape)
        return ids


def _can_multiply(weight: Weight) -> bool:
    return isinstance(weight, Packed) or weight.dtype == torch.float32
