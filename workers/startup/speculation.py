"""Settles how a torch worker speculates, once its model's layers are known, and loads its draft model."""

from dataclasses import replace

import torch

from kvrelay.core.checkpoints.checkpoint import Checkpoint
from kvrelay.core.config import ServeConfig
from kvrelay.core.errors import StartupError, naming_draft
from kvrelay.workers.engine.cache.groups import FULL, LayerGroups
from kvrelay.workers.engine.speculation.speculator import SpeculationSettings
from kvrelay.workers.kernels.reference import Kernels
from kvrelay.workers.models.decoder import NativeDecoder
from kvrelay.workers.models.loader import ModelLoader
from kvrelay.workers.models.model import Model
from kvrelay.workers.tensors.kv_cache import AttentionState, PoolLayout

_FREE_GPU_ROWS = 200  # An H100's products for an 8B model take 5.3 ms for 1 row, 7.3 ms for 256 and 83 ms for 4,096.


def obstacle_to_speculation(config: ServeConfig, groups: LayerGroups) -> str:
    """Why `auto` is off, if it is. Raises if the user has asked for what cannot be done."""
    if config.speculation == "draft" and groups.windows[0].size:
        raise StartupError("--speculative-model needs a model with full attention in some layer, and this has none.")
    if config.speculation == "off" or not groups.state_blocks:
        return ""
    obstacle = "the model has recurrent layers, whose state cannot be rolled back yet"
    if config.speculative_model:
        raise StartupError(f"--speculative-model is refused: {obstacle}.")
    if config.speculative_method != "auto":
        raise StartupError(f"--speculative-method {config.speculative_method} is refused: {obstacle}.")
    if config.num_speculative_tokens:
        raise StartupError(f"--num-speculative-tokens has no effect: {obstacle}.")
    return obstacle


def speculation_settings(
    config: ServeConfig, max_num_seqs: int, max_step_tokens: int, device: torch.device, dtype: torch.dtype
) -> SpeculationSettings:
    settings = SpeculationSettings.for_batch(max_num_seqs, max_step_tokens, config.num_speculative_tokens)
    settings = settings._replace(has_model=config.speculation == "draft", shape_changes_bits=dtype != torch.float32)
    return settings._replace(free_rows=_FREE_GPU_ROWS) if device.type == "cuda" else settings


class DraftLoader:
    """The draft model is whole on the driver rank. It is small, and its passes then need no collective."""

    def __init__(self, config: ServeConfig, checkpoint: Checkpoint) -> None:
        self._config = config
        with naming_draft():
            self._loader = ModelLoader(checkpoint, config.load_format == "dummy", config.trust_remote_code)

    def weight_bytes(self, dtype: torch.dtype) -> int:
        with naming_draft():
            return self._loader.weight_bytes(dtype)

    def load(
        self, device: torch.device, dtype: torch.dtype, kv_dtype: torch.dtype, kernels: Kernels
    ) -> tuple[Model, PoolLayout]:
        with naming_draft():
            model = self._loader.load(device, dtype, kernels)
            # Its blocks are the model's and last as long, so its windows keep every token too.
            states = [replace(it, window=FULL) if isinstance(it, AttentionState) else it for it in model.layer_states]
            layout = PoolLayout(states, self._config.block_size, kv_dtype)
            if not isinstance(model, NativeDecoder) or len(layout.shapes) > 1:
                raise StartupError("it must run on the native decoder, with the same kind of KV in every layer.")
        return model, layout
