"""The fused decoder for Llama-like models: four matmuls and five kernels a dense layer.

Across several ranks, each computes its own heads and its slice of the MLP, and the ranks add up their results
after each half of a layer. The embeddings and the head are split by token id.
"""

from dataclasses import dataclass

from torch import Tensor

from kvrelay.workers.collectives.collectives import Collectives
from kvrelay.workers.engine.cache.groups import Window
from kvrelay.workers.kernels.reference import Kernels
from kvrelay.workers.kernels.specs import AttentionSpec, DenseLayer, HeadNorms
from kvrelay.workers.models.linear import Linear, pack_weights
from kvrelay.workers.models.mlp import DenseMlp, MoEMlp
from kvrelay.workers.models.native_spec import NativeSpec
from kvrelay.workers.models.rope import Rope
from kvrelay.workers.models.weights import Weights, load_linear
from kvrelay.workers.tensors.batch import Batch
from kvrelay.workers.tensors.kv_cache import AttentionState, KVPool, LayerState
from kvrelay.workers.tensors.shard import Shard


@dataclass(slots=True)
class _Layer:
    attention_norm: Tensor
    qkv: Linear
    head_norms: HeadNorms | None
    rope: bool
    attention: AttentionSpec
    out: Linear
    mlp_norm: Tensor
    mlp: DenseMlp | MoEMlp

    def as_dense(self) -> DenseLayer:
        matmuls = [linear.matmul for linear in (self.qkv, self.out, *self.mlp.linears)]
        return DenseLayer(self.attention_norm, self.head_norms, self.rope, self.attention, self.mlp_norm, matmuls)


class NativeDecoder:
    capturable = True

    def __init__(
        self, spec: NativeSpec, weights: Weights, kernels: Kernels, shard: Shard, ranks: Collectives | None
    ) -> None:
        assert (ranks is None) == (shard.size == 1)
        config = spec.config
        self.kernels = kernels
        self.layer_states: list[LayerState] = [
            AttentionState(config.num_key_value_heads, spec.head_dim, Window(it.window)) for it in spec.layers
        ]
        self._head_dim = spec.head_dim
        self.vocab_size: int = config.vocab_size
        self._ranks = ranks
        self._heads = shard.slice_of(config.num_attention_heads).length
        self._eps: float = config.rms_norm_eps
        self._rope = Rope(config, spec.head_dim, weights.device)
        self._vocab = vocab = shard.slice_of(config.vocab_size)
        embeddings, head = _vocabulary_names(weights, config.tie_word_embeddings)
        self._embeddings = weights.get(embeddings, vocab, config.hidden_size)
        self._layers = [_load_layer(spec, index, weights, shard) for index in range(len(spec.layers))]
        self._norm = weights.get("model.norm.weight", config.hidden_size)
        self._head = Linear(self._embeddings if head == embeddings else weights.get(head, vocab, config.hidden_size))
        matmuls = [linear for at in self._layers for linear in (at.qkv, at.out, *at.mlp.linears)]
        pack_weights([*matmuls, self._head], kernels)
        early = self._layers[:-1]  # The last layer is apart, as it drops the rows that need no logits.
        dense = (
            early
            and not ranks
            and len(set(self.layer_states)) == 1
            and all(isinstance(layer.mlp, DenseMlp) for layer in early)
        )
        self._early_layers = kernels.own_layers([layer.as_dense() for layer in early], self._eps) if dense else None

    def tune(self, pool: KVPool, max_step_tokens: int, max_model_len: int) -> None:
        if spec := next((layer.attention for layer in self._layers if layer.attention.is_plain), None):
            self.kernels.tune(pool.views[0], self._heads, spec, max_step_tokens, max_model_len)

    def forward(self, batch: Batch, pool: KVPool) -> Tensor:
        kernels, ranks, eps, head_dim = self.kernels, self._ranks, self._eps, self._head_dim
        batch.clear_metadata()  # A graph must capture the building of this too, even for a batch that has run.
        rotation = self._rope.rotation(batch.positions, kernels)
        x = self._embed(batch.token_ids)  # [tokens, hidden]
        residual: Tensor | None = None
        first = 0
        if self._early_layers:
            (x, residual), first = self._early_layers(x, pool.views[0], batch, rotation), len(self._layers) - 1
        for index, layer in enumerate(self._layers[first:], first):
            x, residual = kernels.add_norm(ranks.sum(x) if ranks else x, residual, layer.attention_norm, eps)
            qkv = layer.qkv(x).view(x.shape[0], -1, head_dim)
            place = pool.of_layer(index, batch)
            query = kernels.rope_store(qkv, *place, rotation if layer.rope else None, layer.head_norms)
            last = layer is self._layers[-1]
            if last and len(batch.logit_rows) == 0:
                return x.new_empty(0, self.vocab_size)
            x = kernels.attend(query, *place, layer.attention).flatten(1)
            if last and not batch.wants_all_logits:  # All KV is stored, so the other rows are done.
                x, residual = x.index_select(0, batch.logit_rows), residual.index_select(0, batch.logit_rows)
            x = layer.out(x)
            x, residual = kernels.add_norm(ranks.sum(x) if ranks else x, residual, layer.mlp_norm, eps)
            x = layer.mlp.forward(x, kernels)
        logits = self._head(kernels.add_norm(ranks.sum(x) if ranks else x, residual, self._norm, eps)[0])
        return ranks.join_columns(logits, self.vocab_size) if ranks else logits

    def _embed(self, token_ids: Tensor) -> Tensor:
        """Zeros for the tokens that another rank holds."""
        if self._ranks is None:
            return self._embeddings.index_select(0, token_ids)
        rows = token_ids - self._vocab.start
        held = rows.clamp(0, self._vocab.length - 1)
        return self._embeddings.index_select(0, held).masked_fill_((held != rows)[:, None], 0)


def _vocabulary_names(weights: Weights, tied: bool) -> tuple[str, str]:
    """Of the embeddings and of the head. A tied pair may be stored under either name, or under both."""
    embeddings, head = "model.embed_tokens.weight", "lm_head.weight"
    if tied and not weights.has(head):
        return embeddings, embeddings
    if tied and not weights.has(embeddings):
        return head, head
    return embeddings, head


def _load_layer(spec: NativeSpec, index: int, weights: Weights, shard: Shard) -> _Layer:
    config, traits, head_dim = spec.config, spec.layers[index], spec.head_dim
    layer, hidden = f"model.layers.{index}", config.hidden_size
    attention = f"{layer}.self_attn"
    queries = shard.slice_of(config.num_attention_heads).times(head_dim)
    keys = shard.kv_heads(config.num_key_value_heads).times(head_dim)
    head_norms = None
    if traits.head_norms:
        query_norm, key_norm = (weights.get(f"{attention}.{name}.weight", head_dim) for name in ("q_norm", "k_norm"))
        head_norms = HeadNorms(query_norm, key_norm, config.rms_norm_eps)
    return _Layer(
        attention_norm=weights.get(f"{layer}.input_layernorm.weight", hidden),
        qkv=load_linear(weights, attention, hidden, traits.qkv_bias, q_proj=queries, k_proj=keys, v_proj=keys),
        head_norms=head_norms,
        rope=traits.rope,
        attention=AttentionSpec(head_dim**-0.5, Window(traits.window)),
        # The ranks' results are added up, so only one of them may add the bias.
        out=load_linear(weights, attention, queries, traits.out_bias and shard.rank == 0, o_proj=hidden),
        mlp_norm=weights.get(f"{layer}.post_attention_layernorm.weight", hidden),
        mlp=MoEMlp(weights, layer, hidden, traits.moe, shard)
        if traits.moe
        else DenseMlp(weights, layer, hidden, config.intermediate_size, traits.mlp_bias, shard),
    )
