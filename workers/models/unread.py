"""Refuses a checkpoint with tensors that nothing reads, as the model that was trained must have used them."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

from kvrelay.core.checkpoints.checkpoint import Checkpoint
from kvrelay.workers.models.refusals import refusal

_SPARE = re.compile(
    # What turns images and sound into embeddings.
    r"\.(vision_tower|vision_model|visual|audio_tower)\."
    r"|\.(multi_modal_projector|mm_projector|connector|embed_vision|embed_audio)\."
    r"|\.mtp(_layers)?\."  # Heads that predict further tokens.
    r"|\.(q|k|v|kv|prob|input)_scale$"
    r"|\.(rotary_emb\.inv_freq|masked_bias|position_ids)$"  # Buffers that older versions of transformers saved.
)
_LAYER = re.compile(r"\.layers\.(\d+)\.")
_PREDICTION_LAYERS = ("num_nextn_predict_layers", "num_mtp_layers", "num_mtp_modules")


def check_all_read(checkpoint: Checkpoint, config: Any, unread: Iterable[str], spare: Sequence[str] = ()) -> None:
    """`config` is transformers' for the text model. `spare` has further modules to let pass, from `layers` on."""
    first = getattr(config, "num_hidden_layers", 0)
    # Some families keep their prediction heads as further layers.
    predicting = range(first, first + max(getattr(config, name, None) or 0 for name in _PREDICTION_LAYERS))

    def passes(name: str) -> bool:
        is_predicting = (layer := _LAYER.search(name)) is not None and int(layer[1]) in predicting
        return is_predicting or _SPARE.search(name) is not None or any(f".{it}." in name for it in spare)

    if names := sorted(name for name in unread if not passes(f".{name}")):
        examples = ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
        raise refusal(checkpoint, f"its weights hold {examples}, which its config.json has no place for")
