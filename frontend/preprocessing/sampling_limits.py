"""Refuses the sampling parameters that the workers' engine cannot take."""

from collections.abc import Container, Iterator

from kvrelay.core.errors import InvalidRequestError
from kvrelay.core.protocol.membership import SamplingLimits
from kvrelay.core.protocol.wire import SamplingParams

_DEFAULTS = SamplingParams(max_tokens=0)
# The request's field behind a parameter, where their names differ.
_FIELDS = {
    "score_prompt": "echo",
    "is_seeded": "seed",
    "token_mask": "allowed_token_ids",
    "first_token_mask": "allowed_token_ids",
}
_MASKS = ("token_mask", "first_token_mask")
# Those that come from a checkpoint's generation config, unless the request has them.
_DEFAULTABLE = {
    "temperature", "top_k", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty",
    "logit_bias", "min_tokens",
}  # fmt: skip


def check_sampling(
    params: SamplingParams, limits: SamplingLimits, requested: Container[str], constraint_field: str
) -> None:
    """`params` has the model's defaults filled in, and `requested` has the sampling fields that the client set."""
    for parameter, fault in _faults(params, limits):
        field = constraint_field if parameter == "grammar" else _FIELDS.get(parameter, parameter)
        subject = "echo with logprobs" if parameter == "score_prompt" else field
        source = ""
        if parameter in _MASKS and field not in requested:
            subject = "The model's default suppress_tokens"
        elif parameter in _DEFAULTABLE and field not in requested:
            source = f" The value comes from the model's defaults. Set {field} in the request to replace it."
        raise InvalidRequestError(f"{subject} {fault}.{source}", param=field)


def has_room_for_bias(params: SamplingParams, limits: SamplingLimits) -> bool:
    return "logit_bias" not in limits.unsupported and len(params.logit_bias) < limits.max_logit_bias


def _faults(params: SamplingParams, limits: SamplingLimits) -> Iterator[tuple[str, str]]:
    """Each is a parameter, and the rest of a sentence about it."""
    for name, reason in limits.unsupported.items():
        if getattr(params, name) != getattr(_DEFAULTS, name):
            yield name, f"is not supported by this server's engine: {reason.rstrip('.')}"
    if (temperature := params.temperature) > limits.max_temperature:
        yield "temperature", f"is {temperature:g}, and this server's engine takes at most {limits.max_temperature:g}"
    if 0 < temperature < (least := limits.min_temperature):
        yield "temperature", f"is {temperature:g}, and this server's engine takes 0, or at least {least:g}"
    for name in ("presence_penalty", "frequency_penalty"):
        if abs(penalty := getattr(params, name)) > (most := limits.max_penalty):
            yield name, f"is {penalty:g}, and this server's engine takes {-most:g} to {most:g}"
    if (count := len(params.logit_bias)) > (most := limits.max_logit_bias):
        yield "logit_bias", f"has {count} entries, and this server's engine takes at most {most:g}"
    if params.min_tokens and (count := len(params.stop_token_ids)) > (most := limits.max_stop_ids_with_min_tokens):
        rule = f"works with at most {most:g} stop tokens on this server's engine"
        yield "min_tokens", f"{rule}, and stop_token_ids and the model's own come to {count}"
