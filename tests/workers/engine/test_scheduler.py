import pytest

from kvrelay.workers.engine.step import Finish, SamplerOutput, StepResult
from tests.support.rig import Rig
from tests.support.toy_model import toy_output


def one_worker(**options):
    rig = Rig()
    return rig, rig.add("decode", **options)


def test_a_long_prompt_is_chunked_and_a_decode_advances_in_every_step():
    rig, node = one_worker(step_tokens=8)
    rig.submit("short", [1, 2], 6)
    node.step()
    rig.submit("long", range(17), 1)
    rig.run()
    assert node.steps[2:5] == [[(3, 4), (0, 7)], [(4, 5), (7, 14)], [(5, 6), (14, 17)]]
    assert rig.tokens == {"short": toy_output([1, 2], 6), "long": toy_output(range(17), 1)}


def test_blocks_are_not_reserved_for_max_tokens():
    rig, node = one_worker()
    rig.submit("a", range(5), 200)
    node.step()
    assert node.pool.num_pinned == 2


def test_a_repeated_prompt_computes_only_its_last_block():
    rig, node = one_worker()
    for name in "ab":
        rig.submit(name, range(12), 1)
        rig.run()
    assert node.steps == [[(0, 12)], [(8, 12)]]
    assert (rig.reports["a"].cached_tokens, rig.reports["b"].cached_tokens) == (0, 8)


def test_generated_tokens_are_cached_for_the_next_turn():
    rig, _ = one_worker()
    rig.submit("first", range(6), 7)
    rig.run()
    rig.submit("second", prompt := [*range(6), *rig.tokens["first"], 9], 2)
    rig.run()
    assert rig.reports["second"].cached_tokens == 12
    assert rig.tokens["second"] == toy_output(prompt, 2)


def test_a_salt_keeps_caches_apart():
    rig, _ = one_worker()
    for name, salt in [("a", "x"), ("b", "y"), ("c", "x")]:
        rig.submit(name, range(9), 1, salt=salt)
        rig.run()
    assert [rig.reports[name].cached_tokens for name in "abc"] == [0, 0, 8]


def test_a_dry_pool_preempts_the_newest_request_and_all_finish_right():
    rig, node = one_worker(blocks=6)
    for index in range(3):
        rig.submit(str(index), [index] * 7, 12)
    rig.run(until=lambda: node.scheduler.preemptions)
    assert [sequence.request.id for sequence in node.scheduler.running] == ["0", "1"][: len(node.scheduler.running)]
    assert node.scheduler.waiting[-1].request.id == "2"
    rig.run()
    assert rig.tokens == {str(index): toy_output([index] * 7, 12) for index in range(3)}
    rig.assert_idle()


def test_no_more_than_max_num_seqs_run_at_once():
    rig, node = one_worker(seqs=2)
    for index in range(5):
        rig.submit(str(index), [index], 3)
    rig.run()
    assert max(map(len, node.steps)) == 2 and len(rig.finishes) == 5


def test_blocks_that_a_step_is_writing_stay_pinned_after_a_cancel():
    rig, node = one_worker()
    rig.submit("a", range(6), 5)
    node.begin_step()
    rig.cancel("a")
    for _ in range(2):  # Both steps in flight.
        assert node.pool.num_pinned == 2
        node.end_step()
    rig.collect()
    assert rig.tokens["a"] == []
    rig.assert_idle()


def test_a_stop_token_ends_the_request():
    rig, _ = one_worker()
    expected = toy_output([1, 2], 3)
    rig.submit("a", [1, 2], 10, stop_token_ids=frozenset(expected[-1:]))
    rig.run()
    assert (rig.tokens["a"], rig.finishes["a"]) == (expected, "stop")


def test_a_request_continues_from_the_output_that_it_brings():
    rig, _ = one_worker()
    expected = toy_output(range(5), 9)
    rig.submit("a", range(5), 9, output=expected[:4])
    rig.run()
    assert (rig.tokens["a"], rig.finishes["a"]) == (expected, "length")


def test_scores_that_are_not_finite_fail_only_their_request():
    rig, node = one_worker()
    rig.submit("bad", [1], 3)
    rig.submit("good", [2], 3)
    node.begin_step()
    good = node.pending.popleft().wait().outcomes[1]
    node.engine.finish_step(StepResult((SamplerOutput(finish=Finish("error", "Not finite.")), good)))
    rig.run()
    assert rig.finishes == {"bad": "error", "good": "length"}
    rig.assert_idle()


@pytest.mark.parametrize("via", [None, "prefill"])
def test_copies_of_a_prompt_share_its_prefill(via):
    rig, _ = one_worker()
    rig.add("prefill")
    rig.submit("owner", range(42), 3, via=via)
    for name in "abc":
        rig.submit(name, range(42), 3)
    rig.run()
    assert list(rig.tokens.values()) == [toy_output(range(42), 3)] * 4
    assert sum(node.scheduler.computed_tokens for node in rig.nodes.values()) == 42 + 3 * 2 + 4 * 2
    rig.assert_idle()


def test_followers_hold_up_nobody_and_outlive_their_prefix_owner():
    rig, node = one_worker()
    rig.add("prefill")
    rig.submit("owner", range(42), 3, via="prefill")
    rig.submit("follower", range(42), 3)
    rig.submit("other", [7, 7], 3)
    rig.run(reads=False)
    assert set(rig.finishes) == {"other"} and len(node.scheduler.waiting) == 1
    rig.cancel("owner")
    rig.run()
    assert rig.tokens["follower"] == toy_output(range(42), 3)
    rig.assert_idle()


def test_a_follower_waits_for_the_oldest_of_the_imports_that_could_lead_it():
    rig, node = one_worker()
    rig.add("prefill")
    for name in "abcdef":  # A prompt that is to be scored follows nobody.
        rig.submit(name, range(9), 3, via="prefill", score_prompt=True)
    rig.submit("follower", range(9), 3)
    node.begin_step()
    assert [sequence.request.id for sequence in node.scheduler.importing] == list("abcdef")
    assert node.scheduler.waiting[0].prefix_owner[0].request.id == "a"
