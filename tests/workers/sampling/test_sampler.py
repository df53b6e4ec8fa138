import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace
from transformers.generation import logits_process as stock

from kvrelay.core.protocol.token_masks import token_mask
from kvrelay.core.protocol.wire import Request, SamplingParams
from kvrelay.frontend.constraints import Regex
from kvrelay.frontend.grammar.compiler import to_grammar
from kvrelay.workers.engine.sequence import Sequence
from kvrelay.workers.engine.step import NOT_FINITE, STOP
from kvrelay.workers.kernels.reference import Kernels
from kvrelay.workers.kernels.sampling import _lowest_in_top_p
from kvrelay.workers.sampling.grammar_matcher import MatcherFactory
from kvrelay.workers.sampling.sampler import Sampler

LOGITS = torch.tensor([2.0, 1.5, 1.0, 0.2, -0.5, -1.0, -3.0, 0.7])


def sequence(prompt=(0,), output=(), **params):
    return Sequence(Request("r", list(prompt), SamplingParams(100, **params), list(output)), b"", 0)


def choose(logits, *sequences):
    chunks = [replace(it.chunk(0, len(it.tokens), True), row=row) for row, it in enumerate(sequences)]
    sampler = Sampler(Kernels(), torch.zeros(len(chunks), dtype=torch.int32))
    sampled = sampler.sample(logits.expand(len(chunks), -1), chunks, dict(enumerate(it.history() for it in sequences)))
    return [outcome.finish or outcome.tokens[0] for outcome in sampled.outcomes()]


def assert_drawn_from(tokens, expected):
    counts = torch.bincount(torch.tensor([token.id for token in tokens]), minlength=len(expected))
    assert torch.equal(counts > 0, expected > 0)
    means = expected[expected > 0] * len(tokens)
    assert ((counts[expected > 0] - means) ** 2 / means).sum() < 25  # Chi-squared, 7 degrees, p = 0.001.


@pytest.mark.parametrize(
    ("params", "warpers"),
    [
        ({}, []),
        ({"top_k": 3}, [stock.TopKLogitsWarper(3)]),
        ({"top_p": 0.8}, [stock.TopPLogitsWarper(0.8)]),
        ({"top_p": 0.0}, [stock.TopKLogitsWarper(1)]),
        ({"min_p": 0.3}, [stock.MinPLogitsWarper(0.3)]),
        (
            {"top_k": 5, "top_p": 0.85, "min_p": 0.1},
            [stock.TopKLogitsWarper(5), stock.TopPLogitsWarper(0.85), stock.MinPLogitsWarper(0.1)],
        ),
    ],
)
def test_draws_follow_the_distribution_that_transformers_defines(params, warpers):
    expected = stock.LogitsProcessorList(warpers)(None, LOGITS[None] / 1.3).softmax(-1)[0]
    assert_drawn_from(choose(LOGITS, *(sequence(seed=s, temperature=1.3, **params) for s in range(6000))), expected)


@pytest.mark.parametrize("spread", [1e-6, 0.1, 3, 100])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])  # The second makes many ties.
def test_top_p_keeps_the_tokens_that_a_sort_would(spread, dtype):
    top_ps = [0, 1e-9, 0.013, 0.31, 0.5, 0.9, 0.95, 0.9999]
    scores = (torch.randn(len(top_ps), 20_011, generator=torch.Generator().manual_seed(0)) * spread).to(dtype).float()
    scores[::2, ::3] = -torch.inf
    scores -= scores.amax(-1, keepdim=True)
    ranked = scores.sort(descending=True).values
    probs = ranked.double().softmax(-1)
    kept = (probs.cumsum(-1) - probs < torch.tensor(top_ps, dtype=torch.float64)[:, None]).sum(-1, keepdim=True)
    lowest = _lowest_in_top_p(scores, torch.tensor(top_ps, dtype=torch.float64)[:, None])
    assert torch.equal(lowest, ranked.gather(1, (kept - 1).clamp(min=0)))


def test_top_p_alone_draws_the_same_tokens_as_with_a_top_k_that_removes_nothing_likely():
    logits = torch.randn(3000, generator=torch.Generator().manual_seed(0)).index_fill(0, torch.tensor(0), -100) * 2
    alone, ranked = ([sequence(seed=s, temperature=0.8, top_p=0.7, top_k=k) for s in range(100)] for k in (0, 2999))
    assert choose(logits, *alone) == choose(logits, *ranked)


def test_one_seed_draws_independently_at_each_position():
    tokens = choose(LOGITS, *(sequence([0] * length, temperature=1, seed=7) for length in range(1, 3000)))
    assert_drawn_from(tokens, LOGITS.softmax(-1))


def test_a_large_flat_tail_gets_its_share():
    logits = torch.full((50_001,), -torch.tensor(50_000.0).log().item())
    logits[0] = 0
    tokens = choose(logits, *(sequence(seed=seed, temperature=1) for seed in range(400)))
    assert 160 < sum(token.id == 0 for token in tokens) < 240


PARAMS = st.fixed_dictionaries(
    {
        "seed": st.integers(0, 2**64 - 1),
        "temperature": st.sampled_from([0, 1e-30, 1e-5, 0.7, 100]),
        "top_k": st.sampled_from([0, 1, 5, 1000]),
        "top_p": st.sampled_from([0, 1e-9, 0.5, 1]),
        "min_p": st.sampled_from([0, 1e-300, 0.2, 1]),
        "repetition_penalty": st.sampled_from([0.01, 1, 100]),
        "frequency_penalty": st.sampled_from([-2, 0, 2]),
        "logit_bias": st.sampled_from([{}, {3: 100}, {1: -100}]),
        "logprobs": st.sampled_from([None, 0, 20]),
    }
)


@given(st.lists(PARAMS, min_size=2, max_size=5))
def test_neighbours_do_not_matter_even_at_extreme_settings(settings):
    logits = torch.randn(64, generator=torch.Generator().manual_seed(0))
    sequences = [sequence([1, 2], [3, 3], **params) for params in settings]
    together = choose(logits, *sequences)
    assert NOT_FINITE not in together
    assert together == [choose(logits, alone)[0] for alone in sequences]


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({"prompt": [0], "repetition_penalty": 1.4}, 1),  # 2 / 1.4 < 1.5
        ({"prompt": [0], "repetition_penalty": 1.3}, 0),
        ({"prompt": [0], "presence_penalty": 2}, 0),  # The prompt does not count.
        ({"output": [0, 0], "presence_penalty": 0.3}, 0),  # Once, however often it came.
        ({"output": [0], "presence_penalty": 0.6}, 1),
        ({"output": [0, 0], "frequency_penalty": 0.3}, 1),
        ({"logit_bias": {6: 5.5}}, 6),
        ({"output": [5], "min_tokens": 2, "stop_token_ids": frozenset({0, 1})}, 2),
        ({"output": [5, 5], "min_tokens": 2, "stop_token_ids": frozenset({0, 1})}, 0),
    ],
)
def test_penalties_bias_and_min_tokens(arguments, expected):
    assert choose(LOGITS, sequence(**arguments))[0].id == expected


def test_penalties_kept_up_step_by_step_equal_those_rebuilt_from_the_output():
    params = {"repetition_penalty": 1.2, "frequency_penalty": 0.3, "presence_penalty": 0.2}
    running = sequence([0, 7], **params)
    for _ in range(25):
        [token] = choose(LOGITS, running)
        assert [token] == choose(LOGITS, sequence([0, 7], running.tokens[2:], **params))
        running.append(token.id)
    assert len(set(running.tokens)) > 4


def test_the_repetition_penalty_lowers_a_negative_logit_too():
    assert choose(torch.tensor([-1.0, -1.2]), sequence([0], repetition_penalty=1.3))[0].id == 1


def test_logprobs_are_the_models_own():
    [token] = choose(LOGITS, sequence(logprobs=2, logit_bias={4: 50}, temperature=0.5))
    table = LOGITS.log_softmax(-1).tolist()
    assert (token.id, token.logprob, token.top_logprobs) == (4, table[4], ((0, table[0]), (1, table[1])))


@pytest.mark.parametrize("params", [{}, {"temperature": 1, "top_k": 1}, {"temperature": 1, "top_p": 0.1}])
def test_a_row_with_nan_gives_no_token_and_spares_the_others(params):
    logits = torch.stack([LOGITS.index_fill(0, torch.tensor(3), torch.nan), LOGITS])
    bad, good = choose(logits, *[sequence(logprobs=1, **{"temperature": 0} | params)] * 2)
    assert bad == NOT_FINITE and good.id == 0


# The model has two more tokens than the tokenizer, and token 5 is special.
MATCHERS = MatcherFactory(lambda: [b"a", b"b", b"c", b"d", b"e", b"<end>"], len(LOGITS))


def matched(pattern, output=(), **params):
    made = sequence(output=output, grammar=to_grammar(Regex(pattern)), **params)
    made.matcher = MATCHERS.make(made.request)
    return made


def test_a_grammar_applies_before_top_k_and_to_its_own_row_only():
    sequences = [matched("[c-e]", temperature=1, top_k=2, seed=seed) for seed in range(500)]
    *drawn, greedy, free = choose(LOGITS, *sequences, matched("[de]", logit_bias={0: 100}), sequence())
    assert_drawn_from(
        drawn, LOGITS.masked_fill(~torch.isin(torch.arange(8), torch.tensor([2, 3])), -torch.inf).softmax(0)
    )
    assert (greedy.id, free.id) == (3, 0)


def test_logprobs_under_a_grammar_are_the_models_own():
    (token,) = choose(LOGITS, matched("e", logprobs=1))
    assert token.logprob == pytest.approx(LOGITS.log_softmax(0)[4].item()) and token.top_logprobs[0][0] == 0


@pytest.mark.parametrize("stop", [5, 7])
def test_a_stop_token_comes_only_where_the_grammar_accepts_and_never_as_text(stop):
    eager = {"stop_token_ids": frozenset({stop}), "logit_bias": {stop: 50, 6: 100}}
    tokens = choose(
        LOGITS, matched(".*b", **eager), matched(".*b", [1], **eager), matched(".*b", [1], min_tokens=5, **eager)
    )
    assert [token.id for token in tokens] == [0, stop, 0]


def test_a_row_with_no_text_left_ends_and_its_neighbours_go_on():
    done, stuck, free = choose(LOGITS, matched("az?", [0], min_tokens=5), matched("az", [0]), sequence())
    assert (done, stuck.reason, free.id) == (STOP, "error", 0)


def without(*suppressed):
    return token_mask(len(LOGITS), None, frozenset(suppressed))


def test_a_suppressed_token_never_comes_whatever_its_bias():
    masks = {"first_token_mask": without(0, 1), "token_mask": without(0), "logit_bias": {0: 100}}
    tokens = choose(LOGITS, sequence(**masks), sequence(output=[2], **masks), sequence())
    assert [token.id for token in tokens] == [2, 1, 0]
    expected = stock.SuppressTokensLogitsProcessor([0, 3])(None, LOGITS[None]).softmax(-1)[0]
    drawn = choose(LOGITS, *(sequence(seed=seed, temperature=1, token_mask=without(0, 3)) for seed in range(2000)))
    assert_drawn_from(drawn, expected)


def test_a_grammar_and_a_token_mask_both_apply():
    settings = {"token_mask": without(0), "stop_token_ids": frozenset({5})}
    rows = matched("[ac]", **settings), matched("ba?", [1], min_tokens=5, **settings), matched("ba", [1], **settings)
    other, done, stuck = choose(LOGITS, *rows)
    assert (other.id, done) == (2, STOP) and "suppressed" in stuck.error
