"""The GPU's sampler in Triton's interpreter, and the check that start-up holds it to."""

import math

import pytest
import torch

from kvrelay.workers.kernels import sampling
from kvrelay.workers.kernels.cases.sampling import SAMPLING_CASES, SETTINGS, sampling_inputs

CPU = torch.device("cpu")
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, about infinities in the interpreter.


@pytest.fixture
def fused():
    return pytest.importorskip("kvrelay.workers.kernels.cuda.sampling", reason="Triton exists only for Linux")


@pytest.mark.parametrize(
    ("name", "dtype"), list(zip(SAMPLING_CASES, [torch.float32, torch.bfloat16, torch.float16] * 2, strict=False))
)
def test_the_fused_sampler_draws_the_reference_tokens(fused, name, dtype, monkeypatch):
    for tile in ("_WEIGHED", "_DRAWN"):
        monkeypatch.setattr(fused, tile, 16)  # So that a small vocabulary takes more than one tile.
    scores, settings, keys = sampling_inputs(name, CPU, dtype, len(SETTINGS), 2300)
    scores = torch.cat([scores, scores + 50], 1)[:, :2300]  # What lies between the rows must not be read.
    assert fused.sample(scores, settings, keys).tolist() == sampling.sample(scores, settings, keys).tolist()


def test_top_p_takes_its_share_of_exactly_k_tokens_though_more_tie_with_the_last(fused):
    scores = torch.zeros(8, 300)
    scores[:, 200] = math.log(2)  # Half of the top three's mass.
    keys = torch.arange(16, dtype=torch.int32).view(8, 2)
    settings = torch.tensor([[1, 3, 0.45, -math.inf], [1, 3, 0.55, -math.inf]]).repeat(4, 1)
    ids = fused.sample(scores, settings, keys)
    assert ids[::2].eq(200).all() and ids[1::2].ne(200).all()
    assert ids.tolist() == sampling.sample(scores, settings, keys).tolist()


def accepted(scores, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0, seed=0):
    """The tokens that the check lets pass."""
    settings = torch.tensor([[temperature, top_k, top_p, math.log(min_p) if min_p else -math.inf]])
    inputs = torch.as_tensor(scores)[None], settings, torch.tensor([[seed, 0]], dtype=torch.int32)
    return [t for t in range(-1, len(scores) + 1) if not sampling.fault_in(torch.tensor([t]).int(), *inputs)]


def noise(count, seed=0):
    return sampling._add_noise(torch.zeros(1, count), torch.tensor([[seed, 0]], dtype=torch.int32))[0]


def seed_favouring(token, count):
    """One whose noise for that token is above every other's by more than 2."""
    return next(s for s in range(1000) if (noise(count, s) > noise(count, s)[token] - 2).sum() == 1)


def test_the_check_allows_only_the_reference_token_where_nothing_is_near_a_tie():
    scores, settings, keys = sampling_inputs("flat", CPU, torch.float32, len(SETTINGS), 24)
    for row, options in enumerate(SETTINGS):
        keys[row] = 0
        assert accepted(scores[row], *options) == [sampling.sample(scores, settings, keys)[row]]


def test_the_check_allows_no_other_token_for_a_greedy_or_broken_row():
    assert accepted([0.0, 1.0, 1.0], temperature=0) == [1]
    assert accepted([0.0, math.nan, 1.0]) == [-1]


@pytest.mark.parametrize(("lead", "tokens"), [(5e-6, [0, 1]), (1e-4, [1])])
def test_the_check_allows_either_of_two_tokens_whose_noisy_scores_nearly_tie(lead, tokens):
    assert accepted(torch.tensor([0, lead, -1]) - noise(3)) == tokens


@pytest.mark.parametrize(("offset", "tokens"), [(-1e-4, [0]), (-2e-6, [0, 1]), (2e-6, [0, 1]), (1e-4, [1])])
def test_the_check_allows_either_side_of_a_cutoff_that_nearly_meets_top_p(offset, tokens):
    scores = torch.tensor([0.6, 0.3, 0.1]).log()
    assert accepted(scores, top_p=0.6 + offset, seed=seed_favouring(1, 3)) == tokens


def test_the_check_holds_top_k_and_min_p_to_their_last_token():
    scores, seed = torch.tensor([0.5, 0.3, 0.2]).log(), seed_favouring(1, 3)
    assert accepted(scores, top_k=1, seed=seed) == accepted(scores, min_p=0.6001, seed=seed) == [0]
    assert accepted(scores, top_k=2, seed=seed) == accepted(scores, min_p=0.5999, seed=seed) == [1]


def test_the_check_allows_for_a_tie_that_only_the_temperature_makes(fused):
    near = next(x for x in torch.linspace(-1.9, -1.6, 50) if x / 1.5 == x.nextafter(x - 1) / 1.5)
    scores, seed = torch.tensor([0, near, near.nextafter(near - 1)]), seed_favouring(2, 3)
    inputs = scores[None], torch.tensor([[1.5, 2, 1, -math.inf]]), torch.tensor([[seed, 0]], dtype=torch.int32)
    ids = fused.sample(*inputs)
    assert ids != sampling.sample(*inputs) and sampling.fault_in(ids, *inputs) is None
