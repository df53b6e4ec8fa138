"""Chooses the path that a checkpoint takes."""

from typing import Any

import torch
import transformers

from kvrelay.core.checkpoint import Checkpoint
from kvrelay.core.errors import UnsupportedModelError
from kvrelay.workers.kernels.reference import Kernels
from kvrelay.workers.models import rope
from kvrelay.workers.models.model import Model
from kvrelay.workers.models.native import NativeDecoder
from kvrelay.workers.models.native_spec import native_spec
from kvrelay.workers.models.support import check_supported
from kvrelay.workers.models.weights import RandomWeights, StoredWeights


class ModelLoader:
    """Knows a model's size and limits before its weights are read."""

    def __init__(self, checkpoint: Checkpoint, dummy: bool = False, trust_remote_code: bool = False) -> None:
        check_supported(checkpoint)
        self._checkpoint = checkpoint
        self._dummy = dummy
        config = _read_config(checkpoint, trust_remote_code)
        self.max_model_len = rope.max_positions(config.get_text_config())
        own_code = trust_remote_code and "AutoModelForCausalLM" in checkpoint.config.get("auto_map", {})
        self._spec = None if own_code else native_spec(config)
        if self._spec:
            self.num_parameters = self._spec.num_parameters
        else:
            # Importing transformers' model classes takes seconds, which the native path is spared.
            from kvrelay.workers.models.generic import GenericLoader

            self._generic = GenericLoader(checkpoint, config, trust_remote_code)
            self.num_parameters = self._generic.num_parameters

    def load(self, device: torch.device, dtype: torch.dtype, kernels: Kernels) -> Model:
        if self._spec is None:
            return self._generic.load(device, dtype, kernels, dummy=self._dummy)
        weights = RandomWeights(device, dtype) if self._dummy else StoredWeights(self._checkpoint, device, dtype)
        return NativeDecoder(self._spec, weights, kernels)


def _read_config(checkpoint: Checkpoint, trust_remote_code: bool) -> Any:
    """transformers' reading of config.json, which fills in each family's defaults."""
    try:
        return transformers.AutoConfig.from_pretrained(checkpoint.path, trust_remote_code=trust_remote_code)
    except Exception as error:  # Each family validates its config in its own way.
        kind = checkpoint.config.get("model_type")
        if kind in transformers.CONFIG_MAPPING or trust_remote_code:
            reason = f"its config.json is not valid: {' '.join(str(error).split())}"
        elif "auto_map" in checkpoint.config:
            reason = "it ships its own model code, which runs only with --trust-remote-code"
        else:
            reason = f"transformers {transformers.__version__} does not know the model type {kind!r}"
        raise UnsupportedModelError(checkpoint.name, reason) from error
