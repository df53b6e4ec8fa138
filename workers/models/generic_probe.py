"""Learns what a transformers model asks of attention, by watching one forward pass.

A window is read from the mask that the model builds, since that is what stock transformers obeys
and some models pass no `sliding_window` argument. Anything that paged attention would ignore is
refused, because ignoring it gives wrong text and no error.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from kvrelay.workers.engine.cache.groups import Window
from kvrelay.workers.kernels.specs import AttentionSpec

_PROBE = "kvrelay_probe"
_NUM_TOKENS = 3
# Arguments that reach the attention function and have no bearing on its result.
_BYSTANDERS = {
    "position_ids", "cache_position", "use_cache", "logits_to_keep", "return_dict", "sliding_window",
    "output_attentions", "output_hidden_states", "output_router_logits",
}  # fmt: skip


class NotPageableError(Exception):
    """The message completes "Cannot serve MODEL: "."""


@dataclass(frozen=True, slots=True)
class AttentionCall:
    """One call of the attention function. Each gets a layer of the pool."""

    heads: int
    kv_heads: int
    dim: int
    spec: AttentionSpec


def probe_attention(module: Any) -> list[AttentionCall]:
    calls: list[AttentionCall] = []
    masks: list[tuple[Tensor, int | None]] = []

    def make_mask(mask_function: Callable[..., Tensor], local_size: int | None = None, **_: Any) -> Tensor:
        marker = torch.zeros(1, 1, _NUM_TOKENS, _NUM_TOKENS, dtype=module.dtype, device=module.device)
        masks.append((marker, _causal_window(mask_function, local_size or 0, module.device)))
        return marker

    def watch(
        _: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **arguments: Any
    ) -> tuple[Tensor, None]:
        window = next((window for marker, window in masks if marker is attention_mask), None)
        if window is None or query.shape[2] != _NUM_TOKENS or key.shape[2] != _NUM_TOKENS:
            raise NotPageableError("its attention is neither plainly causal nor a causal sliding window")
        spec = _spec(arguments, window, query.shape[3])
        calls.append(AttentionCall(query.shape[1], key.shape[1], max(key.shape[3], value.shape[3]), spec))
        return query.new_zeros(1, _NUM_TOKENS, query.shape[1], value.shape[3]), None

    AttentionInterface.register(_PROBE, watch)
    AttentionMaskInterface.register(_PROBE, make_mask)
    module.set_attn_implementation(_PROBE)
    positions = torch.arange(_NUM_TOKENS, device=module.device)[None]
    module(input_ids=positions, position_ids=positions, use_cache=False)
    if not calls:
        raise NotPageableError("its code does not let transformers replace the attention function")
    return calls


def _causal_window(mask_function: Callable[..., Tensor], window: int, device: torch.device) -> int | None:
    """`window` if the mask is causal within it (0: without limit), and None if it is anything else."""
    keys = torch.arange(2 * window + 8, device=device)[None]
    queries = torch.tensor([[1], [window + 1], [2 * window + 3]], device=device)
    expected = (keys <= queries) & (queries - keys < (window or keys.numel()))
    zero = keys.new_zeros(1, 1)
    return window if bool((mask_function(zero, zero, queries, keys) == expected).all()) else None


def _spec(arguments: dict[str, Any], window: int, dim: int) -> AttentionSpec:
    given = {name: value for name, value in arguments.items() if value is not None and name not in _BYSTANDERS}
    scale, softcap = float(given.pop("scaling", dim**-0.5)), float(given.pop("softcap", 0))
    spec = AttentionSpec(scale, Window(window), softcap, given.pop("s_aux", None))
    for name, neutral in (("dropout", 0), ("is_causal", True)):
        if given.get(name) == neutral:
            del given[name]
    if given:
        raise NotPageableError(f"its attention takes {', '.join(sorted(given))}, which paged attention lacks")
    return spec
