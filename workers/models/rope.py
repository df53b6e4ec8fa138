"""Rotary position embeddings. The frequencies are transformers' own, for every kind of scaling."""

from typing import Any

import torch
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from kvrelay.workers.kernels.reference import Kernels
from kvrelay.workers.kernels.specs import Rotation


class Rope:
    def __init__(self, config: Any, head_dim: int, device: torch.device) -> None:
        kind = config.rope_parameters["rope_type"]
        if kind == "default":
            exponents = torch.arange(0, head_dim, 2, dtype=torch.float32) / head_dim
            frequencies, self._scale = 1.0 / config.rope_parameters["rope_theta"] ** exponents, 1.0
        else:
            frequencies, self._scale = ROPE_INIT_FUNCTIONS[kind](config)
        # Negative angles for the first half negate its sines, as `Kernels.rope_store` wants them.
        self._frequencies = torch.cat([-frequencies, frequencies]).to(device)

    def rotation(self, positions: torch.Tensor, kernels: Kernels) -> Rotation:
        return kernels.rotation(positions, self._frequencies, self._scale)
