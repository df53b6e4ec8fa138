"""Rotary position embeddings. The frequencies are transformers' own, for every kind of scaling."""

from typing import Any

import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from kvrelay.workers.kernels.reference import Kernels

_DEFAULT_MAX_POSITIONS = 2048


def max_positions(config: Any) -> int:
    """The longest sequence whose cached keys stay valid.

    Past its trained length, `dynamic` scaling changes the frequencies of earlier tokens too, and so
    does `longrope` past its original length. No cache can follow that, so the limit stops there.
    """
    limit = getattr(config, "max_position_embeddings", None) or _DEFAULT_MAX_POSITIONS
    parameters = getattr(config, "rope_parameters", None) or {}
    for rope in [parameters, *(value for value in parameters.values() if isinstance(value, dict))]:
        original = rope.get("original_max_position_embeddings") or limit
        if rope.get("rope_type") == "longrope":
            return int(min(limit, original))
        if rope is parameters and rope.get("rope_type") == "yarn":
            limit = max(limit, original * (rope.get("factor") or 1)) if original == limit else limit
    return int(limit)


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

    def rotation(self, positions: Tensor, kernels: Kernels) -> tuple[Tensor, Tensor]:
        return kernels.rotation(positions, self._frequencies, self._scale)
