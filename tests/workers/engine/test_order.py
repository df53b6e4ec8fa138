"""The order of service: who gets a place and blocks, and who gives way."""

import pytest

from kvrelay.core.protocol import wire
from kvrelay.workers.engine.cache.block_pool import BlockPool
from tests.support.rig import Rig
from tests.support.toy_model import toy_output

PATIENCE_S = 5


@pytest.fixture(params=[True, False], ids=["overlapped", "in turn"])
def rig(request):
    return Rig(request.param)


def advance(rig, steps, *, reads=True):
    for _ in range(steps):
        for node in rig.nodes.values():
            node.step()
            rig.deliver_all()
        while reads and rig.reads:
            rig.carry_out(*rig.reads.popleft())


def submit_choices(rig, prompts, max_tokens, group="g", **options):
    for index, prompt in enumerate(prompts):
        rig.submit(f"{group}{index}", prompt, max_tokens, order=(group, index), **options)


def running(node):
    return [sequence.request.id for sequence in node.scheduler.running]


@pytest.mark.parametrize("places", [8, 64])
@pytest.mark.parametrize("prompts", [[[1, 2, 3]] * 64, [[index] for index in range(64)]], ids=["choices", "prompts"])
def test_a_small_request_gets_a_place_within_three_steps_of_a_full_batch(rig, prompts, places):
    node = rig.add("decode", blocks=512, seqs=places, step_tokens=256)
    submit_choices(rig, prompts, 16)
    advance(rig, 3)
    rig.wait(60)  # However long the others have been there.
    assert len(running(node)) == places
    rig.submit("small", [7, 7], 3)
    advance(rig, 3)
    assert rig.tokens["small"]
    rig.run()
    assert [rig.tokens[f"g{index}"] for index in range(64)] == [toy_output(prompt, 16) for prompt in prompts]
    # The choice that gave up its place kept its blocks, so nothing was computed twice.
    assert node.scheduler.computed_tokens == sum(len(prompt) + 15 for prompt in prompts) + 4
    rig.assert_idle()


def test_a_hand_off_does_not_wait_for_another_requests_choices(rig):
    rig.add("prefill")
    node = rig.add("decode", seqs=4)
    submit_choices(rig, [[1, 2, 3]] * 8, 30, via="prefill")
    advance(rig, 6)
    rig.submit("small", [7, 7], 3, via="prefill")
    advance(rig, 8)
    assert rig.tokens["small"] == toy_output([7, 7], 3) and rig.reports["small"].prefill_worker
    assert max(map(len, node.steps)) == 4 and not node.scheduler.preemptions


def test_a_small_request_takes_blocks_from_choices_that_fill_the_pool(rig):
    node = rig.add("decode", blocks=16, step_tokens=64)
    submit_choices(rig, prompts := [[index] * 13 for index in range(4)], 30)
    advance(rig, 1)
    rig.submit("small", [7] * 5, 9)
    advance(rig, 3)
    assert rig.tokens["small"] and node.scheduler.waiting[-1].request.id == "g3"
    rig.run()
    assert [rig.tokens[f"g{index}"] for index in range(4)] == [toy_output(prompt, 30) for prompt in prompts]


def test_two_greedy_requests_share_the_batch(rig):
    node = rig.add("decode", blocks=256)
    for group in "ab":
        submit_choices(rig, [[1]] * 16, 20, group)
        advance(rig, 4)
    assert sorted(running(node)) == [f"{group}{index}" for group in "ab" for index in range(4)]


def test_later_choices_get_places_among_endless_first_ones(rig):
    node = rig.add("decode", blocks=256)
    submit_choices(rig, [[1]] * 16, 60)
    for index in range(20):
        rig.submit(str(index), [index], 60)
    shares = []
    for _ in range(6):
        advance(rig, 3)
        shares.append(sum(name.startswith("g") for name in running(node)))
        rig.wait(PATIENCE_S)
    assert shares == [1, 2, 3, 4, 4, 4]
    rig.cancel("g0")
    advance(rig, 3)
    assert running(node)[:4] == ["g1", "g2", "g3", "g4"]


def blocked_by_a_stream(rig, via=None):
    """The large prompt needs 60 of the 64 blocks, and the stream has 8."""
    rig.add("prefill", blocks=128, step_tokens=256)
    node = rig.add("decode", step_tokens=256)
    rig.submit("stream", [9] * 29, 100)
    advance(rig, 1)
    rig.submit("large", range(240), 2, via=via)
    advance(rig, 2)
    return node


@pytest.mark.parametrize("waited_s", [0, 60])
@pytest.mark.parametrize("large_via", [None, "prefill"])
@pytest.mark.parametrize("small_via", [None, "prefill"])
def test_a_small_prompt_passes_a_large_one_that_waits_for_room(rig, waited_s, large_via, small_via):
    blocked_by_a_stream(rig, large_via)
    rig.wait(waited_s)
    rig.submit("small", [7] * 5, 2, via=small_via)
    advance(rig, 8)
    assert set(rig.finishes) == {"small"} and rig.reports["small"].prefill_worker == small_via
    rig.run()
    assert rig.tokens["large"] == toy_output(range(240), 2)
    rig.assert_idle()


@pytest.mark.parametrize("via", [None, "prefill"])
def test_freed_room_is_kept_for_a_large_prompt_that_has_waited(rig, via):
    node = blocked_by_a_stream(rig, via)
    rig.cancel("stream")
    rig.submit("old", [8] * 29, 12, order=("", 0, 1))
    for turn in range(40):  # There are always several of these, and the large one fits beside none of them.
        rig.submit(str(turn), [turn] * 17, 6)
        advance(rig, 2)
        rig.wait(0.5)
    assert rig.tokens["large"] == toy_output(range(240), 2) and rig.tokens["0"]
    assert not node.scheduler.preemptions


def test_a_long_stream_that_passed_a_large_prompt_gives_way_in_the_end(rig):
    blocked_by_a_stream(rig)
    rig.submit("passer", [7] * 20, 100)
    advance(rig, 3)
    rig.cancel("stream")
    advance(rig, 5)
    assert not rig.tokens["large"]
    rig.wait(PATIENCE_S)
    advance(rig, 5)
    assert rig.tokens["large"] and "passer" not in rig.finishes
    rig.run()
    assert rig.tokens["passer"] == toy_output([7] * 20, 100)


def test_a_prompt_that_waits_for_the_steps_budget_holds_back_no_hand_off(rig):
    prefill, _ = rig.add("prefill"), rig.add("decode", step_tokens=4)
    rig.submit("first", range(60), 1)
    rig.submit("second", range(100, 160), 1)
    rig.submit("remote", [7] * 9, 1, via="prefill")
    advance(rig, 3)
    assert prefill.scheduler.computed_tokens == 9 and set(rig.finishes) == {"remote"}


@pytest.mark.parametrize("prefill_runs", [False, True], ids=["before its reads", "during its reads"])
def test_a_newer_import_gives_way_to_an_old_stream(rig, prefill_runs):
    rig.add("prefill", step_tokens=64)
    node = rig.add("decode", blocks=12)
    rig.submit("old", [9] * 5, 20)
    advance(rig, 1)
    rig.submit("new", range(38), 3, via="prefill")
    for _ in range(12):
        advance(rig, 1, reads=False) if prefill_runs else node.step()
    assert bool(rig.reads) == prefill_runs
    assert running(node) == ["old"] and [it.request.id for it in node.scheduler.waiting] == ["new"]
    rig.run()
    assert rig.tokens == {"old": toy_output([9] * 5, 20), "new": toy_output(range(38), 3)}
    assert node.scheduler.preemptions == 1 and list(rig.finishes) == ["old", "new"]
    rig.assert_idle()


def test_a_stream_that_has_moved_here_keeps_its_place(rig):
    node = rig.add("decode", blocks=10)
    rig.submit("new", [1] * 25, 10)
    advance(rig, 3)
    expected = toy_output([2] * 20, 9)
    rig.submit("moved", [2] * 20, 9, output=expected[:2], order=("", 0, 30))
    rig.run()
    assert list(rig.finishes) == ["moved", "new"] and node.scheduler.preemptions == 1
    assert rig.tokens == {"moved": expected, "new": toy_output([1] * 25, 10)}


def test_the_prefill_worker_serves_by_age_at_the_frontend_whatever_its_own_clock_says(rig):
    prefill = rig.add("prefill", step_tokens=8)
    prefill.engine.clock = lambda: rig.now - 10**6
    for name, age_s in [("newer", 2), ("older", 3)]:
        node = rig.add(name)
        rig.submit(name, [age_s] * 8, 1, to=name, via="prefill", order=("", 0, age_s))
        rig.now += 0.25
        node.begin_step()
    rig.collect()
    assert [it.request.order.age_s for *_, it in rig.messages if isinstance(it, wire.Prefill)] == [2.25, 3.25]
    rig.deliver_all()
    rig.run()
    assert list(rig.finishes) == ["older", "newer"]


def test_a_steps_work_does_not_grow_with_the_queue(monkeypatch):
    def lookups_with(count):
        rig, calls, match = Rig(), [], BlockPool.match
        node = blocked_by_a_stream(rig)
        for index in range(count):
            rig.submit(str(index), [10 + index] * 240, 1)
        with monkeypatch.context() as patch:
            patch.setattr(BlockPool, "match", lambda *args: calls.append(1) or match(*args))
            advance(rig, 10)
        assert node.engine.status().wanted_blocks == (count + 1) * 61
        return len(calls)

    assert lookups_with(1000) == lookups_with(10)
