"""What the workers of a set can all take, and what they must agree on."""

from msgspec.structs import replace

from kvrelay.core.errors import StartupError
from kvrelay.core.protocol.membership import Limits, SamplingLimits


def common_limits(others: Limits | None, own: Limits, worker: str, *, may_hand_off: bool) -> Limits:
    """The strictest of both. Raises if that worker, whose limits are `own`, cannot serve beside the others."""
    if others is None:
        return own
    if own.block_size != others.block_size:
        raise StartupError(
            f"{worker} has KV blocks of {own.block_size} tokens, and the other workers have blocks of "
            f"{others.block_size}. Set --block-size to a size that all of them can use."
        )
    if may_hand_off and own.kv_format != others.kv_format:
        differences = "; ".join(
            f"its {key} is {own.kv_format.get(key, 'not set')}, and theirs is {others.kv_format.get(key, 'not set')}"
            for key in sorted(own.kv_format | others.kv_format)
            if own.kv_format.get(key) != others.kv_format.get(key)
        )
        raise StartupError(
            f"{worker} cannot exchange KV blocks with the other workers: {differences}. "
            "Give both pools the same settings for the KV cache, or use --disagg never."
        )
    return replace(
        others,
        max_model_len=min(others.max_model_len, own.max_model_len),
        vocab_size=min(others.vocab_size, own.vocab_size),
        sampling=_strictest(others.sampling, own.sampling),
        wants_resume_marks=others.wants_resume_marks or own.wants_resume_marks,
        # vLLM's own flags can turn it on for one pool alone.
        speculation=own.speculation if others.speculation == "off" else others.speculation,
        speculation_obstacle=others.speculation_obstacle or own.speculation_obstacle,
        takes_predictions=others.takes_predictions or own.takes_predictions,
        takes_adapters=others.takes_adapters and own.takes_adapters,
        takes_images=others.takes_images and own.takes_images,
        image_obstacle=others.image_obstacle or own.image_obstacle,
    )


def _strictest(first: SamplingLimits, second: SamplingLimits) -> SamplingLimits:
    return SamplingLimits(
        max(first.min_temperature, second.min_temperature),
        min(first.max_temperature, second.max_temperature),
        min(first.max_penalty, second.max_penalty),
        min(first.max_logit_bias, second.max_logit_bias),
        min(first.max_stop_ids_with_min_tokens, second.max_stop_ids_with_min_tokens),
        second.unsupported | first.unsupported,
    )
