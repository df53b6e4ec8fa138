"""The decoder of every native family: embeddings, the family's blocks, and the head.

A Llama-like layer takes four matmuls and five kernels. Across several ranks, each computes its own heads and its slice
of the MLP, and the ranks add up their results after each block. The head is split by token id.
"""

from torch import Tensor

from kvrelay.workers.collectives.collectives import Collectives
from kvrelay.workers.kernels.reference import Kernels
from kvrelay.workers.kernels.specs import SILU, DenseLayer, Layers
from kvrelay.workers.models.adapters.linear import AdaptedLinear
from kvrelay.workers.models.layers.attention import Attention
from kvrelay.workers.models.layers.block import Block, PoolMixer, Residual, Stack
from kvrelay.workers.models.layers.builder import Builder
from kvrelay.workers.models.layers.embeddings import Embeddings
from kvrelay.workers.models.layers.forward_pass import ForwardPass
from kvrelay.workers.models.layers.mlp import Mlp
from kvrelay.workers.models.layers.rope import Rope
from kvrelay.workers.models.linear import Linear, pack_weights
from kvrelay.workers.tensors.batch import Batch
from kvrelay.workers.tensors.kv_cache import KVPool


class NativeDecoder:
    capturable = True

    def __init__(self, builder: Builder, stack: Stack, kernels: Kernels, ranks: Collectives | None) -> None:
        assert (ranks is None) == (builder.shard.size == 1)
        self.kernels = kernels
        self.layer_states = builder.states
        self.vocab_size: int = builder.config.vocab_size
        self.adapters = builder.adapters
        self._ranks = ranks
        self._stack = stack
        self._embeddings, self._head = load_vocabulary(builder, stack)
        pack_weights(builder.linears, kernels)
        if self.adapters:
            self.adapters.finish()
        self._mixers = {
            index: block.mixer
            for index, block in enumerate(stack.blocks)
            if isinstance(block, Residual) and isinstance(block.mixer, PoolMixer)
        }
        # The last block that writes to the pool, and the last that reads it. They differ where layers share KV.
        self._last_writer = min(it for it, mixer in self._mixers.items() if mixer.state == len(builder.states) - 1)
        self._last_reader = max(self._mixers)
        self._early_layers = None if ranks else self._own_layers(builder.eps)

    def tune(self, pool: KVPool, max_step_tokens: int, max_model_len: int) -> None:
        if plain := [it for it in self._mixers.values() if isinstance(it, Attention) and it.spec.is_plain]:
            group, _ = pool.layout.places[plain[0].state]
            self.kernels.tune(pool.views[group], plain[0].heads.length, plain[0].spec, max_step_tokens, max_model_len)

    def forward(self, batch: Batch, pool: KVPool) -> Tensor:
        batch.clear_metadata()  # A graph must capture the building of this too, even for a batch that has run.
        run, stack = ForwardPass(self.kernels, self._ranks, batch, pool), self._stack
        keeps_early = not batch.wants_all_logits
        if self.adapters:
            self.adapters.rows.begin(self.kernels, batch)
            # A layer tells the kept rows from the rest by their number, which a small graph's padding makes equal.
            keeps_early &= batch.adapter_slots is None or len(batch.logit_rows) != len(batch.token_ids)
        x = self._embeddings(run)  # [tokens, hidden]
        residual: Tensor | None = None
        first = 0
        if self._early_layers and not run.has_features_for_layers(x.shape[1]):
            layers, rope = self._early_layers
            (x, residual), first = layers(x, pool.views[0], batch, run.rotation(rope)), self._last_writer
        for index, block in enumerate(stack.blocks[first:], first):
            if index == self._last_writer and len(batch.logit_rows) == 0:
                assert isinstance(block, Residual)
                self._mixers[index].store(block.norm.add(x, residual, run)[0], run)
                return x.new_empty(0, self.vocab_size)
            if index == self._last_reader and keeps_early:
                run.kept_rows = batch.logit_rows
            x, residual = block(x, residual, run)
        x = stack.norm.add(x, residual, run)[0]
        logits = self._head(x if keeps_early or batch.wants_all_logits else x.index_select(0, batch.logit_rows))
        if cap := stack.logit_softcap:
            logits = logits.div_(cap).tanh_().mul_(cap)
        return self._ranks.join_columns(logits, self.vocab_size) if self._ranks else logits

    def _own_layers(self, eps: float) -> tuple[Layers, Rope] | None:
        """All but the last layer in one call, if they are Llama-like and the kernels have such a call."""
        early = self._stack.blocks[: self._last_writer]
        layers = [layer for pair in zip(early[::2], early[1::2], strict=False) if (layer := _as_dense(*pair))]
        ropes = {it.rope for it in self._mixers.values() if isinstance(it, Attention) and it.rope}
        if not layers or 2 * len(layers) != len(early) or len(ropes) != 1 or len(set(self.layer_states)) != 1:
            return None
        own = self.kernels.own_layers(layers, eps)
        return (own, ropes.pop()) if own else None


def _as_dense(first: Block, second: Block) -> DenseLayer | None:
    match first, second:
        case Residual(_, Attention() as attention, None) as one, Residual(_, Mlp() as mlp, None) as two if (
            type(attention) is Attention and mlp.activation == SILU
        ):
            linears = attention.qkv, attention.out, mlp.gate_up, mlp.down
            matmuls = [linear.matmul for linear in linears]
            loras = [linear.lora for linear in linears if isinstance(linear, AdaptedLinear)]
            rope, spec = attention.rope is not None, attention.spec
            return DenseLayer(one.norm.weight, attention.head_norms, rope, spec, two.norm.weight, matmuls, loras)
    return None


def load_vocabulary(builder: Builder, stack: Stack) -> tuple[Embeddings, Linear]:
    """The embeddings and the head. A tied pair may be stored under either name, or under both."""
    weights, ids = builder.weights, builder.shard.slice_of(builder.config.vocab_size)
    table = f"{builder.prefix}.{stack.embeddings}"
    head = "language_model.lm_head" if builder.prefix == "language_model.model" else "lm_head"
    is_tied = getattr(builder.config, "tie_word_embeddings", False)  # Qwen3-VL's text config has no default.
    if is_tied and not weights.has(f"{head}.weight"):
        head = table
    elif is_tied and not weights.has(f"{table}.weight"):
        table = head
    rows = builder.table(table, ids, builder.hidden, is_head=table == head)
    linear = rows if table == head else builder.linear(head, ids, builder.hidden)
    return Embeddings.of(builder, rows, ids, stack.embedding_scale), linear
