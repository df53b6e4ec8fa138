"""Loads a checkpoint, with the native decoder where that supports it, and otherwise through transformers."""

import logging
from importlib import import_module
from typing import Any

import torch
import transformers

from kvrelay.core.checkpoints.checkpoint import Checkpoint
from kvrelay.core.checkpoints.context_length import context_length
from kvrelay.core.errors import UnsupportedModelError
from kvrelay.workers.collectives.collectives import Collectives
from kvrelay.workers.kernels.reference import Kernels
from kvrelay.workers.models.adapters.bank import AdapterBank
from kvrelay.workers.models.adapters.refusals import adapters_refusal
from kvrelay.workers.models.architectures import FOREIGN, Architecture, architecture_of, fallback_cause, unhandled
from kvrelay.workers.models.decoder import NativeDecoder, load_vocabulary
from kvrelay.workers.models.layers.block import Stack
from kvrelay.workers.models.layers.builder import Builder
from kvrelay.workers.models.layers.rope import unhandled_rope
from kvrelay.workers.models.model import Model
from kvrelay.workers.models.refusals import (
    ONLY_NATIVE_SPLITS,
    check_fallback,
    check_supported,
    refusal,
    split_obstacle,
    unhandled_field,
)
from kvrelay.workers.models.unread import check_all_read
from kvrelay.workers.models.weights import RandomWeights, StoredWeights, Weights
from kvrelay.workers.tensors.kv_cache import AttentionState
from kvrelay.workers.tensors.shard import WHOLE, Shard

logger = logging.getLogger(__name__)

_DEFAULT_MAX_MODEL_LEN = 2048


class ModelLoader:
    """Knows a model's limits, and the size of one rank's shard, before its weights are read."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        dummy: bool = False,
        trust_remote_code: bool = False,
        shard: Shard = WHOLE,
        quantization: str | None = None,
        lora: tuple[int, int] = (0, 0),
    ) -> None:
        """`lora`: the slots for adapters, and the rank that each has room for."""
        check_supported(checkpoint, trust_remote_code, quantization)
        self._checkpoint = checkpoint
        self._dummy = dummy
        self._shard = shard
        self._quantization = quantization
        self._lora = lora
        cause = fallback_cause(checkpoint, trust_remote_code)
        self._native = None if cause else architecture_of(checkpoint)
        self._config = _read_config(checkpoint, trust_remote_code, self._native)
        if self._native and (cause := unhandled_rope(self._config, may_be_partial=self._native.partial_rope)):
            check_fallback(checkpoint, cause, quantization)
            self._native, self._config = None, _read_config(checkpoint, trust_remote_code, None)
        if cause and lora[0]:
            raise adapters_refusal(checkpoint, cause)
        self.max_model_len = _max_model_len(self._config.get_text_config())
        if shard.size > 1:
            reason = split_obstacle(self._config.to_dict(), shard.size) if self._native else ONLY_NATIVE_SPLITS
            if reason:
                raise UnsupportedModelError(f"{checkpoint.name} with a tensor-parallel size of {shard.size}", reason)
        if self._native:
            own = {*dir(type(self._config)), *self._native.also_reads}
            foreign = {name: values for name, values in FOREIGN.items() if name not in own}
            if setting := unhandled(checkpoint.text_config, foreign):
                raise unhandled_field(checkpoint, setting)
        else:
            # Importing transformers' model classes takes seconds, which the native path is spared.
            from kvrelay.workers.models.generic import GenericLoader

            self._generic = GenericLoader(checkpoint, self._config, trust_remote_code)

    def weight_bytes(self, dtype: torch.dtype) -> int:
        """Of this rank's matrices and slots, which are nearly all that it holds. No file of weights is read."""
        if not self._native:
            return self._generic.num_parameters * dtype.itemsize
        builder, stack = self._build(RandomWeights(self._checkpoint, torch.device("meta"), dtype, self._quantization))
        load_vocabulary(builder, stack)
        return builder.held_bytes

    def load(
        self, device: torch.device, dtype: torch.dtype, kernels: Kernels, ranks: Collectives | None = None
    ) -> Model:
        if not self._native:
            return self._generic.load(device, dtype, kernels, dummy=self._dummy)
        weights = (RandomWeights if self._dummy else StoredWeights)(self._checkpoint, device, dtype, self._quantization)
        builder, stack = self._build(weights)
        model = NativeDecoder(builder, stack, kernels, ranks)
        if isinstance(weights, StoredWeights) and self._shard.rank == 0:  # The others skip some biases.
            spare = [module.removeprefix(f"{builder.prefix}.") for module in builder.spare]
            check_all_read(self._checkpoint, self._config, weights.unread, spare)
        if self._shard.rank == 0 and _has_stray_window(builder):
            logger.warning("The sliding_window of %s has no effect: its family has none.", self._checkpoint.name)
        return model

    def _build(self, weights: Weights) -> tuple[Builder, Stack]:
        assert self._native
        slots, rank = self._lora
        adapters = AdapterBank(self._checkpoint.name, slots, rank, weights.device, weights.dtype) if slots else None
        builder = Builder(self._config, weights, self._shard, self._native.prefix, adapters)
        stack = import_module(f"kvrelay.workers.models.families.{self._native.family}").build(builder)
        if not any(isinstance(state, AttentionState) for state in builder.states):
            raise refusal(self._checkpoint, "it has no attention layer, and the KV pool's blocks are sized by those")
        return builder, stack


def _has_stray_window(builder: Builder) -> bool:
    """The family reads no `sliding_window`, and yet transformers' cache would drop what lies beyond it."""
    stated = getattr(builder.config, "sliding_window", None) and not getattr(builder.config, "layer_types", None)
    return bool(stated) and not any(isinstance(it, AttentionState) and it.window.size for it in builder.states)


def _max_model_len(config: Any) -> int:
    stated = getattr(config, "max_position_embeddings", None)  # Some families store it under another name.
    return context_length(config.to_dict() | {"max_position_embeddings": stated}) or _DEFAULT_MAX_MODEL_LEN


def _read_config(checkpoint: Checkpoint, trust_remote_code: bool, native: Architecture | None) -> Any:
    """transformers' reading of config.json, which fills in each family's defaults. If `native`, the text model's."""
    kind = checkpoint.config.get("model_type")
    try:
        if native:
            return _text_config(checkpoint, native.text_type or str(kind))
        # --dtype decides, so the file's own value need not be valid.
        return transformers.AutoConfig.from_pretrained(
            checkpoint.path, trust_remote_code=trust_remote_code, dtype=torch.float32
        )
    except Exception as error:  # Each family validates its config in its own way.
        if native or kind in transformers.CONFIG_MAPPING or trust_remote_code:
            reason = f"its config.json is not valid: {' '.join(str(error).split())}"
        elif "auto_map" in checkpoint.config:
            reason = "it ships its own model code, which runs only with --trust-remote-code"
        else:
            reason = f"transformers {transformers.__version__} does not know the model type {kind!r}"
        raise UnsupportedModelError(checkpoint.name, reason) from error


def _text_config(checkpoint: Checkpoint, model_type: str) -> Any:
    whole, _ = transformers.PreTrainedConfig.get_config_dict(checkpoint.path)
    text = dict(whole.get("text_config") or whole)
    if (tied := whole.get("tie_word_embeddings")) is not None:  # The head belongs to the outer model.
        text["tie_word_embeddings"] = tied
    for name in ("model_type", "dtype", "torch_dtype", "quantization_config"):
        text.pop(name, None)
    config_class = transformers.CONFIG_MAPPING[model_type]
    # Types are checked strictly, which older checkpoints predate: Llama 4's have `attn_temperature_tuning: 4`.
    for name, value in text.items():
        if type(value) is int and (wanted := type(getattr(config_class, name, None))) in (bool, float):
            text[name] = wanted(value)
    return config_class(**text)
