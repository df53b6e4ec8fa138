"""A checkpoint's generation settings: defaults for what a request leaves out, and tokens that are never generated."""

from dataclasses import dataclass, field
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from kvrelay.core.errors import InvalidRequestError, StartupError
from kvrelay.core.protocol.token_masks import allows_other_than, token_mask
from kvrelay.core.protocol.wire import SamplingParams

_Count = Annotated[int, Meta(ge=0, le=2**31)]
_Share = Annotated[float, Meta(ge=0, le=1)]
_Penalty = Annotated[float, Meta(ge=-2, le=2)]
_MAX_BIAS = 1e30  # It stands in for an infinite one, which workers refuse.
_Bias = Annotated[float, Meta(le=_MAX_BIAS)]

# The settings that are honoured, with their types: transformers' own, and then those that only a request has.
_STOCK: dict[str, Any] = {
    "temperature": Annotated[float, Meta(ge=0, le=100)],
    "top_k": Annotated[int, Meta(ge=-1, le=2**31)],
    "top_p": _Share,
    "min_p": _Share,
    "repetition_penalty": Annotated[float, Meta(ge=0.01, le=100)],
    "do_sample": _Count,
    "max_new_tokens": _Count,
    "max_length": _Count,
    "min_new_tokens": _Count,
    "min_length": _Count,
    "num_return_sequences": Annotated[int, Meta(ge=1, le=128)],
    "stop_strings": str | list[str],
    "suppress_tokens": frozenset[int],
    "begin_suppress_tokens": frozenset[int],
    "bad_words_ids": list[list[_Count]],
    "sequence_bias": list[tuple[list[_Count], _Bias]],
}
_HONOURED = _STOCK | {
    "presence_penalty": _Penalty,
    "frequency_penalty": _Penalty,
    "seed": Annotated[int, Meta(ge=-1)],
    "stop_token_ids": list[_Count],
    "logit_bias": dict[_Count, _Bias],
}
_SAMPLING = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty")
# A request's names for the same settings. transformers keeps such entries in the file, and does not read them.
_REQUEST_NAMES = {
    "max_tokens": "max_new_tokens",
    "min_tokens": "min_new_tokens",
    "stop": "stop_strings",
    "n": "num_return_sequences",
}
# What transformers would act on and kvrelay cannot, with the value that turns each off.
_UNSUPPORTED = {
    "num_beams": 1, "typical_p": 1, "guidance_scale": 1, "encoder_repetition_penalty": 1, "top_h": None,
    "epsilon_cutoff": 0, "eta_cutoff": 0, "no_repeat_ngram_size": 0, "encoder_no_repeat_ngram_size": 0,
    "exponential_decay_length_penalty": None, "max_time": None, "token_healing": False, "watermarking_config": None,
    "remove_invalid_values": False, "penalty_alpha": 0, "dola_layers": None, "constraints": None,
    "force_words_ids": None, "forced_bos_token_id": None, "forced_eos_token_id": None,
}  # fmt: skip
# These change no token: bookkeeping, speed, what `generate` returns, and what only beams or a draft model read.
_INERT = {
    "transformers_version", "bos_token_id", "pad_token_id", "decoder_start_token_id", "renormalize_logits",
    "use_cache", "cache_implementation", "cache_config", "max_cache_len", "compile_config", "disable_compile",
    "continuous_batching_config", "low_memory", "prefill_chunk_size", "attn_implementation",
    "output_attentions", "output_hidden_states", "output_scores", "output_logits", "return_dict_in_generate",
    "early_stopping", "length_penalty", "num_beam_groups", "diversity_penalty",
    "use_mtp", "is_assistant", "num_assistant_tokens", "num_assistant_tokens_schedule", "speculation_type",
    "assistant_confidence_threshold", "assistant_early_exit", "assistant_lookbehind", "assistant_ensemble_weight",
    "target_lookbehind", "prompt_lookup_num_tokens", "max_matching_ngram_size",
}  # fmt: skip
_OLD_DEFAULT_MAX_LENGTH = 20  # Older versions of transformers wrote their own default into the files.

# In a config.json only transformers' own names count. A `seed` there would be the training's.
MODEL_CONFIG_FIELDS = frozenset({*_STOCK, *_UNSUPPORTED})


@dataclass(frozen=True, slots=True)
class GenerationConfig:
    sampling: dict[str, Any] = field(default_factory=dict)  # Defaults for fields of `SamplingParams`.
    max_new_tokens: int | None = None
    max_length: int = 0  # With the prompt, as is `min_length`.
    min_new_tokens: int | None = None
    min_length: int = 0
    n: int = 1
    seed: int | None = None
    stop: tuple[str, ...] = ()
    stop_token_ids: tuple[int, ...] = ()  # Beside the checkpoint's `eos_token_id`.
    logit_bias: dict[int, float] = field(default_factory=dict)
    suppressed: frozenset[int] = frozenset()
    suppressed_first: frozenset[int] = frozenset()  # As the first token. It includes `suppressed`.
    ignored: tuple[str, ...] = ()  # The settings that have no effect here, for start-up to name.

    @classmethod
    def parse(cls, settings: dict[str, Any], eos_ids: frozenset[int], source: str) -> "GenerationConfig":
        given = {key: value for key, value in settings.items() if value is not None and not key.startswith("_")}
        values = _typed(given, source)
        ignored = [key for key, value in given.items() if _is_ignored(key, value)]
        sampling = {key: values[key] for key in _SAMPLING if key in values}
        if values.get("do_sample") == 0:
            sampling["temperature"] = 0.0
        bad_words, biases = values.get("bad_words_ids", []), values.get("sequence_bias", [])
        for key, sequences in (("bad_words_ids", bad_words), ("sequence_bias", [ids for ids, _ in biases])):
            if any(len(ids) > 1 for ids in sequences):
                ignored.append(f"the entries of {key} that have several tokens")
        # As in transformers, a stop token is never a bad word.
        bad_tokens = {ids[0] for ids in bad_words if len(ids) == 1} - eos_ids
        suppressed = values.get("suppress_tokens", frozenset()) | bad_tokens
        stop, max_length = values.get("stop_strings", []), values.get("max_length", 0)
        return cls(
            sampling,
            max_new_tokens=values.get("max_new_tokens") or None,
            max_length=0 if max_length == _OLD_DEFAULT_MAX_LENGTH else max_length,
            min_new_tokens=values.get("min_new_tokens"),
            min_length=values.get("min_length", 0),
            n=values.get("num_return_sequences", 1),
            seed=None if values.get("seed") == -1 else values.get("seed"),
            stop=tuple(filter(None, [stop] if isinstance(stop, str) else stop)),
            stop_token_ids=tuple(values.get("stop_token_ids", ())),
            logit_bias={ids[0]: bias for ids, bias in biases if len(ids) == 1} | values.get("logit_bias", {}),
            suppressed=suppressed,
            suppressed_first=suppressed | values.get("begin_suppress_tokens", frozenset()),
            ignored=tuple(ignored),
        )

    def max_tokens(self, prompt_tokens: int) -> int | None:
        """The default limit. `max_length` is ignored if the prompt has already reached it."""
        return self.max_new_tokens or max(self.max_length - prompt_tokens, 0) or None

    def sampling_params(
        self,
        requested: dict[str, Any],
        max_tokens: int,
        stop_token_ids: frozenset[int],
        *,
        prompt_tokens: int,
        vocab_size: int,
    ) -> SamplingParams:
        """`requested` has the fields of `SamplingParams` that the client set, and its `allowed_token_ids`."""
        least = self.min_length - prompt_tokens if self.min_new_tokens is None else self.min_new_tokens
        defaults: dict[str, Any] = {
            "temperature": 1.0,
            "min_tokens": min(max(least, 0), max_tokens),
            "logit_bias": {
                token: max(bias, -_MAX_BIAS) for token, bias in self.logit_bias.items() if token < vocab_size
            },
        }
        fields = defaults | self.sampling | requested
        allowed = fields.pop("allowed_token_ids", None)
        params = SamplingParams(max_tokens, stop_token_ids=stop_token_ids, **fields)
        params.top_k = min(max(params.top_k, 0), vocab_size)
        if allowed is not None or self.suppressed_first:
            self._restrict(params, None if allowed is None else frozenset(allowed), vocab_size)
        return params

    def _restrict(self, params: SamplingParams, allowed: frozenset[int] | None, vocab_size: int) -> None:
        first = token_mask(vocab_size, allowed, self.suppressed_first)
        if not allows_other_than(first, params.stop_token_ids if params.min_tokens else ()):
            raise InvalidRequestError(
                "No token is left to generate: allowed_token_ids, the checkpoint's suppressed tokens "
                "and min_tokens rule out all of them.",
                param="allowed_token_ids",
            )
        if allowed is not None or self.suppressed:
            params.token_mask = token_mask(vocab_size, allowed, self.suppressed)
        if first != params.token_mask:
            params.first_token_mask = first


def _typed(given: dict[str, Any], source: str) -> dict[str, Any]:
    """The honoured settings, by transformers' names."""
    values: dict[str, Any] = {}
    for key, value in given.items():
        name = _REQUEST_NAMES.get(key, key)
        if name not in _HONOURED or (name != key and name in given):
            continue
        if name == "max_new_tokens" and value == -1:  # No limit, as in a request.
            continue
        is_whole = isinstance(value, bool) or (isinstance(value, float) and value.is_integer())
        try:
            values[name] = msgspec.convert(int(value) if is_whole else value, _HONOURED[name], str_keys=True)
        except msgspec.ValidationError:
            raise StartupError(f"{source} has an impossible {key}: {value!r:.200}.") from None
    return values


def _is_ignored(key: str, value: Any) -> bool:
    if key in _HONOURED or key in _REQUEST_NAMES or key in _INERT or key == "eos_token_id":
        return False
    return key not in _UNSUPPORTED or value not in (_UNSUPPORTED[key], [], {})
