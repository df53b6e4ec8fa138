"""The fused decoder for Llama-like models: four matrix products and five kernels a layer."""

from dataclasses import dataclass

import torch
from torch import Tensor

from kvrelay.workers.batch import Batch
from kvrelay.workers.kernels.reference import AttentionSpec, HeadNorms, Kernels
from kvrelay.workers.kv_cache import KVShape
from kvrelay.workers.models.linear import Linear, pack_weights
from kvrelay.workers.models.native_spec import NativeSpec
from kvrelay.workers.models.rope import Rope
from kvrelay.workers.models.weights import Weights


@dataclass(slots=True)
class _Layer:
    attention_norm: Tensor
    qkv: Linear
    head_norms: HeadNorms | None
    rope: bool
    attention: AttentionSpec
    out: Linear
    mlp_norm: Tensor
    gate_up: Linear
    down: Linear


class NativeDecoder:
    capturable = True

    def __init__(self, spec: NativeSpec, weights: Weights, kernels: Kernels) -> None:
        config = spec.config
        self.kernels = kernels
        self.kv_shape = KVShape(len(spec.layers), config.num_key_value_heads, spec.head_dim)
        self.vocab_size: int = config.vocab_size
        self._eps: float = config.rms_norm_eps
        self._rope = Rope(config, spec.head_dim, weights.device)
        self._embeddings = weights.get("model.embed_tokens.weight", config.vocab_size, config.hidden_size)
        self._layers = [_load_layer(spec, index, weights) for index in range(len(spec.layers))]
        self._norm = weights.get("model.norm.weight", config.hidden_size)
        tied = config.tie_word_embeddings and not weights.has("lm_head.weight")
        self._head = Linear(self._embeddings if tied else weights.get("lm_head.weight", *self._embeddings.shape))
        products = [linear for at in self._layers for linear in (at.qkv, at.out, at.gate_up, at.down)]
        pack_weights([*products, self._head], kernels)

    def forward(self, batch: Batch, pool: Tensor) -> Tensor:
        kernels, eps, head_dim = self.kernels, self._eps, self.kv_shape.head_dim
        rotation = self._rope.rotation(batch.positions)
        x = self._embeddings.index_select(0, batch.token_ids)  # [tokens, hidden]
        residual: Tensor | None = None
        for index, layer in enumerate(self._layers):
            x, residual = kernels.add_norm(x, residual, layer.attention_norm, eps)
            qkv = layer.qkv(x).view(x.shape[0], -1, head_dim)
            query = kernels.rope_store(qkv, pool, index, batch, rotation if layer.rope else None, layer.head_norms)
            last = layer is self._layers[-1]
            if last and len(batch.logit_rows) == 0:
                return x.new_empty(0, self.vocab_size)
            x = kernels.attend(query, pool, index, batch, layer.attention).flatten(1)
            if last and len(batch.logit_rows) < len(x):  # All KV is stored, so the other rows are done.
                x, residual = x.index_select(0, batch.logit_rows), residual.index_select(0, batch.logit_rows)
            x, residual = kernels.add_norm(layer.out(x), residual, layer.mlp_norm, eps)
            x = layer.down(kernels.silu_mul(layer.gate_up(x)))
        return self._head(kernels.add_norm(x, residual, self._norm, eps)[0])


def _load_layer(spec: NativeSpec, index: int, weights: Weights) -> _Layer:
    config, traits, head_dim = spec.config, spec.layers[index], spec.head_dim
    hidden, inner = config.hidden_size, config.intermediate_size
    queries, keys = config.num_attention_heads * head_dim, config.num_key_value_heads * head_dim

    def get(name: str, *shape: int) -> Tensor:
        return weights.get(f"model.layers.{index}.{name}", *shape)

    def merged(module: str, inputs: int, bias: bool, **outputs: int) -> Linear:
        weight = torch.cat([get(f"{module}.{name}.weight", size, inputs) for name, size in outputs.items()])
        biases = [get(f"{module}.{name}.bias", size) for name, size in outputs.items() if bias]
        return Linear(weight, torch.cat(biases) if biases else None)

    head_norms = None
    if traits.head_norms:
        query_norm, key_norm = (get(f"self_attn.{name}.weight", head_dim) for name in ("q_norm", "k_norm"))
        head_norms = HeadNorms(query_norm, key_norm, config.rms_norm_eps)
    return _Layer(
        attention_norm=get("input_layernorm.weight", hidden),
        qkv=merged("self_attn", hidden, traits.qkv_bias, q_proj=queries, k_proj=keys, v_proj=keys),
        head_norms=head_norms,
        rope=traits.rope,
        attention=AttentionSpec(head_dim**-0.5, traits.window),
        out=merged("self_attn", queries, traits.out_bias, o_proj=hidden),
        mlp_norm=get("post_attention_layernorm.weight", hidden),
        gate_up=merged("mlp", hidden, traits.mlp_bias, gate_proj=inner, up_proj=inner),
        down=merged("mlp", inner, traits.mlp_bias, down_proj=hidden),
    )
