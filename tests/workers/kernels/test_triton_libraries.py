"""The choice of a library's attention, with torch's CPU attention in the libraries' place and a made-up clock."""

import pytest
import torch
from torch.nn import functional

pytest.importorskip("triton", reason="Triton exists only for Linux")

from kvrelay.workers.engine.cache.groups import Window
from kvrelay.workers.kernels.checked import CheckedKernels
from kvrelay.workers.kernels.cuda.attention import libraries, library_choice
from kvrelay.workers.kernels.cuda.attention.libraries import Library
from kvrelay.workers.kernels.cuda.card import Card
from kvrelay.workers.kernels.cuda.kernels import TritonKernels
from kvrelay.workers.kernels.reference import FP8, Kernels
from kvrelay.workers.kernels.specs import AttentionSpec
from kvrelay.workers.tensors.batch import lay_out

CPU = torch.device("cpu")
SPEC = AttentionSpec(0.25)
STEP = 32
spent = []  # The seconds of each library call since the clock started.


def library(seconds, *, fixed_shapes=False, aligned_with_last_key=True):
    """Ours takes a second. Returns the library, and the (queries, keys) of its calls."""
    shapes = []

    def attend(query, keys, values, scale):
        shapes.append((len(query), len(keys)))
        spent.append(seconds)
        mask = torch.ones(shapes[-1], dtype=torch.bool).tril((len(keys) - len(query)) * aligned_with_last_key)
        inputs = (part.transpose(0, 1) for part in (query, keys, values))
        return functional.scaled_dot_product_attention(*inputs, mask, scale=scale, enable_gqa=True).transpose(0, 1)

    return Library("stand-in", "torch", attend, fixed_shapes), shapes


def clock(work):
    spent.clear()
    work()
    return max(spent, default=1.0)


@pytest.fixture
def pool():
    return torch.randn(24, 1, 2, 2, 8, 16, generator=torch.Generator().manual_seed(0)).half()


@pytest.fixture
def measure(pool, monkeypatch):
    monkeypatch.setattr(library_choice, "_seconds", clock)
    for module in libraries, library_choice:
        monkeypatch.setattr(module, "LENGTH_STEP", STEP)

    def measure(*installed):
        monkeypatch.setattr(libraries, "installed", lambda: installed)
        return library_choice.measure(Kernels().attend, pool, 2, SPEC, 2 * STEP, 1000)

    return measure


def attend(choice, pool, spans, spec=SPEC):
    kernels = TritonKernels(Card(1))
    kernels._choice = choice
    batch = lay_out([(start, end, list(range(i, 24))) for i, (start, end) in enumerate(spans)], 8, CPU)
    CheckedKernels(kernels).attend(torch.randn(len(batch.positions), 2, 16).half(), pool, 1, batch, spec)


def test_the_fastest_library_takes_the_long_prompts_and_ours_the_rest(measure, pool):
    (fast, shapes), (faster, faster_shapes) = library(0.8), library(0.5)
    choice = measure(fast, faster)
    shapes.clear(), faster_shapes.clear()
    attend(choice, pool, [(9, 10), (50, 90), (0, 12), (0, 20)])
    attend(choice, pool, [(0, 20)], AttentionSpec(SPEC.scale, window=Window(8)))
    assert (shapes, faster_shapes) == ([], [(40, 90), (20, 20)])


def test_a_library_gets_no_pool_but_the_one_that_it_was_measured_on(measure, pool):
    fast, shapes = library(0.5)
    choice = measure(fast)
    shapes.clear()
    attend(choice, pool.repeat(1, 2, 1, 1, 1, 1), [(0, 20)])
    assert not shapes
    for other in pool.to(FP8), pool[:, :, :, :1]:  # Nor is one measured on FP8, or on a latent.
        assert library_choice.measure(Kernels().attend, other, 2, SPEC, 2 * STEP, 1000) is None and not shapes


def test_a_library_that_compiles_each_shape_gets_only_shapes_that_start_up_ran(measure, pool):
    compiling, shapes = library(0.6, fixed_shapes=True)
    choice = measure(compiling)
    assert set(shapes) == {(32, 32), (64, 64)}
    shapes.clear()
    attend(choice, pool, [(5, 61), (0, 35), (0, 70)])  # The second would be mostly padding, and the third is too long.
    assert shapes == [(64, 64)]


def test_a_library_that_is_slower_or_wrong_or_fails_is_not_used(measure):
    def refuse(*_):
        raise RuntimeError("no kernel for this card")

    slower, wrong = library(1.2)[0], library(0.1, aligned_with_last_key=False)[0]
    assert measure(slower, wrong, Library("failing", "torch", refuse)) is None
