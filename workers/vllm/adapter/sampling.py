"""Says a request's sampling in vLLM's words. Every value is given, so none of vLLM's defaults applies.

A request that goes on from earlier output has that output as the end of its prompt, since vLLM takes it no other way.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from kvrelay.core.protocol.membership import SamplingLimits
from kvrelay.core.protocol.wire import SamplingParams

# A prefill worker's own token is not used: the decode worker computes the prompt's last position again, and samples.
PREFILL_ONLY: dict[str, Any] = {"max_tokens": 1, "temperature": 0.0}


def vllm_sampling(params: SamplingParams, output: Sequence[int], limits: SamplingLimits) -> dict[str, Any]:
    return {
        "max_tokens": params.max_tokens - len(output),
        "min_tokens": max(0, min(params.min_tokens, params.max_tokens) - len(output)),
        "stop_token_ids": sorted(params.stop_token_ids),
        "temperature": params.temperature,
        "top_k": params.top_k if params.top_p else 1,  # vLLM takes no top_p of 0, which keeps only the best token.
        "top_p": params.top_p or 1.0,
        "min_p": params.min_p,
        # A seed takes the whole batch off vLLM's fastest sampler.
        "seed": params.seed % 2**63 if params.is_seeded else None,
        "repetition_penalty": params.repetition_penalty,
        "presence_penalty": params.presence_penalty,
        "frequency_penalty": params.frequency_penalty,
        "logit_bias": _with_earlier_penalties(params, output, limits) or None,
        "logprobs": params.logprobs,
        "prompt_logprobs": params.logprobs if params.score_prompt and not output else None,
    }


def _with_earlier_penalties(params: SamplingParams, output: Sequence[int], limits: SamplingLimits) -> dict[int, float]:
    """vLLM penalises only what it has generated itself, so the earlier output's penalties become a bias."""
    bias = dict(params.logit_bias)
    if (params.presence_penalty or params.frequency_penalty) and "logit_bias" not in limits.unsupported:
        for token, count in Counter(output).most_common():
            if token in bias or len(bias) < limits.max_logit_bias:
                bias[token] = bias.get(token, 0.0) - params.presence_penalty - params.frequency_penalty * count
    return bias
