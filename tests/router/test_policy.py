from collections import Counter

import pytest

from kvrelay.core.protocol import wire
from tests.router.harness import Harness

LONG = list(range(4000))


def unique(index, length=200):
    return [10_000 + index] * length


@pytest.mark.parametrize("router", ["kv", "least-loaded", "round-robin"])
def test_a_burst_spreads_evenly_before_any_status_arrives(router):
    harness = Harness(prefill=2, decode=3, router=router)
    decoders, prefillers = zip(*(harness.route(unique(index)) for index in range(12)), strict=True)
    assert Counter(decoders + prefillers) == {"d0": 4, "d1": 4, "d2": 4, "p0": 6, "p1": 6}


def test_random_ignores_load_and_cache():
    harness = Harness(prefill=0, decode=3, router="random")
    harness.status("d0", running=200)
    assert {harness.route(LONG[:99])[0] for _ in range(30)} == {"d0", "d1", "d2"}


@pytest.mark.parametrize("router", ["kv", "least-loaded"])
def test_other_frontends_load_counts_and_our_own_counts_once(router):
    harness = Harness(router=router)
    harness.status("d0", running=2, waiting=1)
    assert [harness.route(unique(index))[0] for index in range(2)] == ["d1"] * 2
    harness.status("d1", running=2, arrived=["r0", "r1"])
    assert harness.route(unique(2))[0] == "d1"


def test_a_follow_up_goes_where_its_conversation_is_though_that_worker_is_busier():
    harness = Harness(decode=4, disagg="auto")
    harness.cache("d2", LONG[:500])
    harness.status("d2", running=5)
    assert harness.route(LONG[:500], salt="another tenant")[0] != "d2"
    assert harness.route(LONG[:530]) == ("d2", None)


def test_a_short_follow_up_is_not_sent_to_a_prefill_worker_that_lacks_the_last_reply():
    harness = Harness(decode=1, disagg="auto")
    harness.cache("p0", LONG[:256])
    harness.cache("d0", LONG[:320])
    harness.status("d0", running=30)
    assert [harness.route(LONG[:320] + unique(0, length))[1] for length in (256, 4000)] == [None, "p0"]


def test_a_prefix_counts_from_when_it_is_sent():
    harness = Harness(prefill=4, decode=4)
    assert harness.route(LONG + unique(0)) == harness.route(LONG + unique(1))


def test_a_hot_prefix_is_copied_to_every_worker():
    harness = Harness(prefill=0, decode=4)
    harness.cache("d0", LONG)
    counts = Counter(harness.route(LONG + unique(index, 20))[0] for index in range(80))
    assert len(counts) == 4 and min(counts.values()) >= 12


@pytest.mark.parametrize(
    "trouble",
    [
        {"backlog_tokens": 50_000},
        {"pinned_blocks": 90_000, "wanted_blocks": 90_000},
        {"running": 4, "waiting": 4, "max_running": 4},
    ],
)
def test_a_long_wait_outweighs_a_cached_prefix(trouble):
    harness = Harness(prefill=0)
    harness.cache("d0", LONG)
    harness.status("d0", **trouble)
    assert harness.route(LONG)[0] == "d1"


def test_a_slow_worker_gets_its_share_of_prompts():
    harness = Harness(prefill=2)
    harness.status("p0", prefill=wire.Sample(40_000, 4))
    harness.dispatcher.tick()
    assert 2 <= Counter(harness.route(unique(index, 4000))[1] for index in range(30))["p0"] <= 9


@pytest.mark.parametrize("router", ["kv", "round-robin"])
@pytest.mark.parametrize(
    ("prompt", "worker", "status", "remote"),
    [
        (LONG, "d0", {}, True),
        (LONG[:30], "d0", {}, False),
        (LONG[:300], "d0", {"running": 30}, True),
        (LONG, "p0", {"backlog_tokens": 30_000}, False),
        (LONG, "d0", {"link": wire.Sample(40_000, 10)}, False),
    ],
    ids=["long", "short", "many streams", "prefill pool backed up", "slow link"],
)
def test_auto_disaggregates_when_that_pays(router, prompt, worker, status, remote):
    harness = Harness(decode=1, disagg="auto", router=router)
    harness.status(worker, **status)
    harness.dispatcher.tick()
    assert harness.route(prompt) == ("d0", "p0" if remote else None)


def test_always_and_never_mean_it():
    assert Harness(decode=1, disagg="always").route([1]) == ("d0", "p0")
    assert Harness(decode=1, disagg="never").route(LONG) == ("d0", None)


@pytest.mark.parametrize("router", ["kv", "round-robin"])
def test_a_requests_choices_stay_together(router):
    harness = Harness(prefill=2, decode=4, disagg="auto", router=router)
    first_choice = harness.submit(prompt=LONG)
    assert {harness.route(LONG, beside=first_choice) for _ in range(20)} == {(first_choice.decode_worker, None)}


@pytest.mark.parametrize("router", ["kv", "round-robin"])
@pytest.mark.parametrize(("length", "places", "most"), [(5, 256, 34), (40, 256, 34), (50_000, 40, 40)])
def test_many_choices_spread_if_their_prompt_is_cheap_or_their_worker_is_full(router, length, places, most):
    harness = Harness(prefill=0, decode=2, router=router)
    for worker in ("d0", "d1"):
        harness.status(worker, max_running=places, total_blocks=10**6)
    first_choice = harness.submit(prompt=(prompt := [1] * length))
    others = [harness.route(prompt, beside=first_choice, block_hashes=first_choice.block_hashes)[0] for _ in range(63)]
    assert 32 <= 1 + others.count(first_choice.decode_worker) <= most
