"""Loads a checkpoint, with the native decoder where that supports it, and otherwise through transformers."""

import logging
from typing import Any

import torch
import transformers

from kvrelay.core.checkpoints.checkpoint import Checkpoint
from kvrelay.core.checkpoints.context_length import context_length
from kvrelay.core.errors import UnsupportedModelError
from kvrelay.workers.collectives.collectives import Collectives
from kvrelay.workers.kernels.reference import Kernels
from kvrelay.workers.models.model import Model
from kvrelay.workers.models.native import NativeDecoder
from kvrelay.workers.models.native_spec import native_spec
from kvrelay.workers.models.refusals import ONLY_NATIVE_SPLITS, check_supported, runs_own_code
from kvrelay.workers.models.weights import RandomWeights, StoredWeights, warn_of_unused
from kvrelay.workers.tensors.shard import WHOLE, Shard, size_obstacle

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
    ) -> None:
        check_supported(checkpoint)
        self._checkpoint = checkpoint
        self._dummy = dummy
        self._shard = shard
        self._quantization = quantization
        config = _read_config(checkpoint, trust_remote_code)
        self.max_model_len = _max_model_len(config.get_text_config())
        self._spec = None if runs_own_code(checkpoint, trust_remote_code) else native_spec(config)
        if shard.size > 1:
            reason: str | None = ONLY_NATIVE_SPLITS
            if self._spec:
                reason = size_obstacle(shard.size, config.num_attention_heads, config.num_key_value_heads)
            if reason:
                raise UnsupportedModelError(f"{checkpoint.name} with a tensor-parallel size of {shard.size}", reason)
        if self._spec:
            self.num_parameters = self._spec.count_parameters(shard)
        else:
            # Importing transformers' model classes takes seconds, which the native path is spared.
            from kvrelay.workers.models.generic import GenericLoader

            self._generic = GenericLoader(checkpoint, config, trust_remote_code)
            self.num_parameters = self._generic.num_parameters

    def load(
        self, device: torch.device, dtype: torch.dtype, kernels: Kernels, ranks: Collectives | None = None
    ) -> Model:
        if self._spec is None:
            return self._generic.load(device, dtype, kernels, dummy=self._dummy)
        weights = (RandomWeights if self._dummy else StoredWeights)(self._checkpoint, device, dtype, self._quantization)
        model = NativeDecoder(self._spec, weights, kernels, self._shard, ranks)
        if isinstance(weights, StoredWeights) and self._shard.rank == 0:  # The others skip some biases.
            warn_of_unused(self._checkpoint.name, weights.unread)
        if self._spec.has_stray_window and self._shard.rank == 0:
            logger.warning("The sliding_window of %s has no effect: its family has none.", self._checkpoint.name)
        return model


def _max_model_len(config: Any) -> int:
    stated = getattr(config, "max_position_embeddings", None)  # Some families store it under another name.
    return context_length(config.to_dict() | {"max_position_embeddings": stated}) or _DEFAULT_MAX_MODEL_LEN


def _read_config(checkpoint: Checkpoint, trust_remote_code: bool) -> Any:
    """transformers' reading of config.json, which fills in each family's defaults."""
    try:
        # --dtype decides, so the file's own value need not be valid.
        return transformers.AutoConfig.from_pretrained(
            checkpoint.path, trust_remote_code=trust_remote_code, dtype=torch.float32
        )
    except Exception as error:  # Each family validates its config in its own way.
        kind = checkpoint.config.get("model_type")
        if kind in transformers.CONFIG_MAPPING or trust_remote_code:
            reason = f"its config.json is not valid: {' '.join(str(error).split())}"
        elif "auto_map" in checkpoint.config:
            reason = "it ships its own model code, which runs only with --trust-remote-code"
        else:
            reason = f"transformers {transformers.__version__} does not know the model type {kind!r}"
        raise UnsupportedModelError(checkpoint.name, reason) from error
