"""The longest sequence that a model can be served with, given its RoPE scaling."""

from typing import Any

_LENGTH_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length", "max_sequence_length")


def context_length(config: dict[str, Any]) -> int | None:
    """None if the config gives no length. It may have the old spellings (`rope_scaling`, `type`) or the new ones."""
    if not (stated := next(filter(None, (_positive(config.get(key)) for key in _LENGTH_KEYS)), 0)):
        return None
    scaling = config.get("rope_scaling") or config.get("rope_parameters")
    scaling = scaling if isinstance(scaling, dict) else {}
    by_layer_type = [value for value in scaling.values() if isinstance(value, dict)]
    # Where only some layers are scaled linearly, as in Gemma 3, the stated length is already the longer one.
    scales_every_layer = not by_layer_type and "rope_local_base_freq" not in config
    longest = stated
    for rope in by_layer_type or [scaling]:
        key = "original_max_position_embeddings"
        original = _positive(config.get(key)) or _positive(rope.get(key)) or stated
        kind = rope.get("rope_type") or rope.get("type")
        # Past its original length, `longrope` changes the frequencies of earlier tokens too, and so does `dynamic`
        # past the stated one. No cache can follow that.
        if kind in ("longrope", "su"):
            return int(min(stated, original))
        if kind == "yarn" or (kind == "linear" and scales_every_layer):
            longest = max(longest, original * _positive(rope.get("factor")))
    return int(longest)


def _positive(value: Any) -> float:
    """0 for anything but a usable number."""
    return value if isinstance(value, int | float) and 1 < value < 2**40 else 0
