"""Rotary position embeddings. The frequencies are transformers' own, for every kind of scaling.

The kernels rotate a whole head, and pair each value with the one half a head away. A model that pairs neighbours, or
rotates only a part of the head, has its queries' and keys' rows put into that order as they load. No dot product
changes, and the pairs that must stand still get a frequency of zero.

With M-RoPE, a token has a time, a height and a width, and each pair turns by one of them. For text the three are equal.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from kvrelay.workers.kernels.reference import Kernels
from kvrelay.workers.kernels.specs import Rotation


class Rope:
    def __init__(
        self,
        config: Any,
        dim: int,
        device: torch.device,
        *,
        layer_type: str | None = None,
        neighbours: bool = False,
        default_sections: Sequence[int] = (),
    ) -> None:
        """A family with M-RoPE gives `default_sections`, for a config that has no `mrope_section`."""
        parameters = config.rope_parameters[layer_type] if layer_type else config.rope_parameters
        if (kind := parameters["rope_type"]) == "default":
            rotated = int(dim * parameters.get("partial_rotary_factor", 1))
            exponents = torch.arange(0, rotated, 2, dtype=torch.float32) / rotated
            frequencies, self.scale = 1.0 / parameters["rope_theta"] ** exponents, 1.0
        else:
            frequencies, self.scale = ROPE_INIT_FUNCTIONS[kind](config, layer_type=layer_type)
        pairs, still = len(frequencies), dim // 2 - len(frequencies)
        moving = torch.arange(2 * pairs)
        halves = moving.view(pairs, 2).T if neighbours else moving.view(2, pairs)
        # For each place in the kernels' head, the place in the checkpoint's.
        self.order = torch.cat([halves, torch.arange(2 * pairs, dim).view(2, still)], 1).flatten()
        frequencies = functional.pad(frequencies, (0, still))
        # Negative angles for the first half negate its sines, as `Kernels.rope_store` wants them.
        self._frequencies = torch.cat([-frequencies, frequencies]).to(device)
        self._scales = None  # YaRN scales only the values that it rotates.
        if still and self.scale != 1:
            self._scales = torch.where(self.order < 2 * pairs, self.scale, 1.0).to(device)
        self._axes = None
        if default_sections:
            self._axes = _interleave(parameters.get("mrope_section") or default_sections, dim // 2).repeat(2).to(device)

    def rotation(self, positions: Tensor, kernels: Kernels) -> Rotation:
        """`positions` is [tokens], or for M-RoPE [3, tokens]."""
        if positions.dim() == 2:
            assert self._axes is not None
            axes = self._axes.expand(1, positions.shape[1], 1, -1)
            by_axis = self.rotation(positions.flatten(), kernels)
            cos, sin = (it.unflatten(0, positions.shape).gather(0, axes)[0] for it in by_axis)
            return cos, sin
        if self._scales is None:
            return kernels.rotation(positions, self._frequencies, self.scale)
        cos, sin = kernels.rotation(positions, self._frequencies, 1.0)
        return cos * self._scales, sin * self._scales

    def rows(self, heads: int, before: int = 0, after: int = 0) -> Tensor:
        """Reorders the rows of so many heads, each of which has other rows `before` and `after` its own."""
        head = torch.arange(before + len(self.order) + after)
        head[before : before + len(self.order)] = before + self.order
        return (torch.arange(heads)[:, None] * len(head) + head).flatten()


def _interleave(sections: Sequence[int], pairs: int) -> Tensor:
    """Each pair's axis. They take turns until height and width have had their `sections`, and time has the rest."""
    axes = torch.zeros(pairs, dtype=torch.int64)
    for axis in (1, 2):
        axes[axis : 3 * sections[axis] : 3] = axis
    return axes


def unhandled_rope(config: Any, *, may_be_partial: bool) -> str | None:
    """The setting that `Rope` would not compute as transformers does."""
    parameters = getattr(config, "rope_parameters", None) or {}
    by_layer_type = [value for value in parameters.values() if isinstance(value, dict)]
    for rope in filter(None, by_layer_type or [parameters]):
        if (kind := rope.get("rope_type")) not in ("default", *ROPE_INIT_FUNCTIONS):
            return f"rope_type {kind!r}"
        if (share := rope.get("partial_rotary_factor", 1)) != 1 and not may_be_partial and kind != "proportional":
            return f"partial_rotary_factor {share!r}"
        match sections := rope.get("mrope_section"):
            case None | [int(), int(), int()]:
                pass
            case _:
                return f"mrope_section {sections!r:.60}"
    return None
