import pytest

from kvrelay.core.protocol.membership import SamplingLimits
from kvrelay.core.protocol.wire import SamplingParams
from kvrelay.workers.vllm.adapter.sampling import vllm_sampling

PENALTIES = {"presence_penalty": 0.5, "frequency_penalty": 0.25}


def sampling(output=(), limits=None, max_tokens=10, **params):
    return vllm_sampling(SamplingParams(max_tokens, **params), output, limits or SamplingLimits())


def test_every_field_is_passed_on_or_is_applied_by_kvrelay():
    ours = {"grammar", "token_mask", "first_token_mask", "sim_output", "is_seeded", "score_prompt"}
    given = {"max_tokens": 9, "min_tokens": 3, "seed": 5, "temperature": 0.7, "top_k": 4, "top_p": 0.9, "min_p": 0.1}
    given |= PENALTIES | {"repetition_penalty": 1.1, "logit_bias": {1: 2.0}, "logprobs": 0, "stop_token_ids": [2, 8]}
    assert set(given) == set(SamplingParams.__struct_fields__) - ours
    assert sampling(is_seeded=True, **given) == given | {"prompt_logprobs": None}


@pytest.mark.parametrize(("min_tokens", "left"), [(2, 0), (5, 2), (99, 7)])
def test_earlier_output_counts_towards_both_lengths(min_tokens, left):
    said = sampling([1, 2, 3], min_tokens=min_tokens)
    assert (said["max_tokens"], said["min_tokens"]) == (7, left)


def test_a_top_p_of_zero_keeps_the_best_token_in_words_that_vllm_takes():
    said = sampling(top_p=0.0, top_k=40, temperature=1.0)
    assert (said["top_p"], said["top_k"]) == (1.0, 1)


def test_only_a_clients_own_seed_is_passed_and_it_fits_a_signed_integer():
    assert sampling(seed=7)["seed"] is None
    assert sampling(seed=0, is_seeded=True)["seed"] == 0
    assert 0 <= sampling(seed=2**64 - 1, is_seeded=True)["seed"] < 2**63


def test_a_prompt_is_scored_only_before_the_first_token():
    assert sampling(score_prompt=True, logprobs=0)["prompt_logprobs"] == 0
    assert sampling([1], score_prompt=True, logprobs=0)["prompt_logprobs"] is None


def test_the_penalties_of_earlier_output_are_added_to_the_bias():
    bias = {7: 2.0, 9: 1.0}
    assert sampling([7, 8, 7], logit_bias=bias, **PENALTIES)["logit_bias"] == {7: 1.0, 8: -0.75, 9: 1.0}
    assert bias == {7: 2.0, 9: 1.0} and sampling([7])["logit_bias"] is None


def test_a_bias_that_would_be_too_long_keeps_the_clients_own_and_the_commonest_tokens():
    said = sampling([1, 2, 2, 9], SamplingLimits(max_logit_bias=2), logit_bias={9: 1.0}, **PENALTIES)
    assert said["logit_bias"] == {2: -1.0, 9: 0.25}


def test_no_bias_is_made_for_a_vllm_that_would_refuse_it():
    assert sampling([7], SamplingLimits(unsupported={"logit_bias": "no"}), **PENALTIES)["logit_bias"] is None
