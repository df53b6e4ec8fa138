"""Drafts in real workers of one rank and of two. A model drafts for itself, so a rejection shows wrong KV or noise."""

import random

import pytest

from kvrelay.core.protocol.wire import Drafts
from tests.support.drafters import RUNNERS, Guesser, draft_at_random
from tests.workers.models.tiny_families import save_family
from tests.workers.offload.test_workers import spoil_the_device
from tests.workers.parallel.groups import FLAGS, assert_same, serving

STEP_TOKENS = FLAGS["max_num_batched_tokens"]
PROMPTS = [list(range(3, 44)), [119], [7, 8, 9] * 5]
NOISE = {"temperature": 0.9, "seed": 5, "top_p": 0.9, "logprobs": 0}
LOOPS = {"logit_bias": {7: 9.0, 8: 9.0}, "temperature": 0.5, "frequency_penalty": 0.05, "logprobs": 0}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Its first group of layers shares its blocks with the draft model, and its windows do not."""
    save_family(folder := tmp_path_factory.mktemp("windows"), "gpt-oss")
    return folder


@pytest.fixture(scope="module")
def plain(folder):
    with serving(folder, 1, speculative_method="off", transfer="tcp") as (group,):
        yield group


@pytest.fixture(scope="module")
def transfer():
    """tests/slow/test_speculation_over_nixl.py has the other."""
    return "tcp"


@pytest.fixture(scope="module")
def by_size(folder, transfer):
    flags = {"speculative_model": str(folder), "transfer": transfer, "kv_host_blocks": 1000}
    with serving(folder, 1, 1, 2, **flags) as groups:
        for group in groups:
            guesser = Guesser(random.Random(0), lambda _: (), 120, (*[RUNNERS] * 4, "wrong"))
            group.on_loop(lambda it, guesser=guesser: draft_at_random(it.scheduler, guesser, STEP_TOKENS))
        yield dict(zip((1, "another 1", 2), groups, strict=True))


def drafts_of(group, source):
    return group.on_loop(lambda engine: engine.status().drafts.get(source, Drafts()))


def with_right_drafts(group, work):
    before, result, after = drafts_of(group, "model"), work(), drafts_of(group, "model")
    assert after.accepted - before.accepted == after.proposed - before.proposed > 0
    return result


@pytest.mark.parametrize(("prefill", "decode"), [("another 1", 1), (1, 2), (2, 1)])
def test_a_hand_off_brings_the_draft_models_kv(by_size, plain, prefill, decode):
    group = by_size[decode]
    replies = with_right_drafts(group, lambda: group.generate(PROMPTS, 16, by_size[prefill], **NOISE))
    assert_same(replies, plain.generate(PROMPTS, 16, **NOISE))


@pytest.mark.parametrize(("holder", "other"), [(1, 2), (2, 1)])
def test_the_draft_models_kv_comes_back_from_the_cache_from_the_host_and_from_a_peer(by_size, plain, holder, other):
    expected, salt = plain.ask(PROMPTS[0], 20)[0], f"of {holder}"

    def sources(group, **options):
        reply, found = with_right_drafts(group, lambda: group.ask(PROMPTS[0], 20, salt, **options))
        assert reply == expected
        return [source for source, tokens in found.items() if tokens]

    holder = by_size[holder]
    assert (sources(holder), sources(holder)) == ([], ["device"])
    spoil_the_device(holder)
    assert sources(holder) == ["host"]
    assert sources(by_size[other], donor=holder) == ["peer"]


def test_a_worker_with_no_draft_model_is_not_taken_for_a_peer(by_size, plain):
    group, expected = by_size[1], plain.ask(PROMPTS[0], 20, "apart")[0]
    reply, found = with_right_drafts(group, lambda: group.ask(PROMPTS[0], 20, "apart", donor=plain))
    assert reply == expected and not found["peer"]


def test_two_ranks_draft_from_the_context(folder, plain):
    with serving(folder, 2, speculative_method="ngram", transfer="tcp") as (two,):
        for params in (LOOPS, {"logit_bias": {7: 50.0}, "logprobs": 0}):
            assert_same(two.generate(PROMPTS, 40, **params), plain.generate(PROMPTS, 40, **params))
        assert drafts_of(two, "context").accepted > 0
