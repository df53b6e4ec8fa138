import random

import pytest

from kvrelay.core.protocol import wire
from tests.support.rig import TIMEOUT_S, Rig
from tests.support.toy_model import toy_output

PROMPT = list(range(22))


def pair(prefill=None, decode=None):
    rig = Rig()
    return rig, rig.add("prefill", **prefill or {}), rig.add("decode", **decode or {})


@pytest.mark.parametrize("length", [1, 3, 4, 5, 16, 17, 40])
def test_decode_computes_no_prompt_token_and_both_pools_end_unpinned(length):
    rig, prefill, decode = pair()
    rig.submit("a", range(length), 6, via="prefill")
    rig.run()
    assert rig.tokens["a"] == toy_output(range(length), 6)
    assert prefill.scheduler.computed_tokens == length
    assert decode.steps == [[(at, at + 1)] for at in range(length, length + 5)]
    report = rig.reports["a"]
    assert (report.prefill_worker, report.transferred_tokens, report.cached_tokens) == ("prefill", length, 0)
    rig.assert_idle()


def test_the_first_token_does_not_wait_for_the_reads_and_the_second_waits_for_the_confirmation():
    rig, _, decode = pair()
    rig.submit("a", PROMPT, 6, via="prefill")
    rig.run(reads=False)
    assert len(rig.tokens["a"]) == 1
    rig.run(drop=wire.Confirmed)
    assert len(rig.tokens["a"]) == 1
    assert not decode.engine.snapshot().stored, "unconfirmed blocks entered the prefix cache"


def test_reads_begin_while_later_chunks_are_computed():
    rig, prefill, _ = pair({"step_tokens": 8})
    rig.submit("a", PROMPT, 2, via="prefill")
    rig.run(until=lambda: rig.reads)
    assert prefill.scheduler.computed_tokens == 8


def test_only_the_missing_blocks_are_pulled():
    rig, _, _ = pair()
    rig.submit("local", PROMPT[:13], 1)
    rig.run()
    rig.submit("a", PROMPT, 3, via="prefill")
    rig.run(reads=False)
    assert sum(len(read.local) for _, read in rig.reads) == 3
    rig.run()
    assert rig.tokens["a"] == toy_output(PROMPT, 3)
    # The prefill worker had to compute all of it.
    assert (rig.reports["a"].transferred_tokens, rig.reports["a"].cached_tokens) == (10, 0)


def test_the_prefill_worker_hears_nothing_until_decode_has_room():
    rig, prefill, _ = pair(decode={"blocks": 8})
    rig.submit("a", PROMPT, 3, via="prefill")
    rig.submit("b", PROMPT[::-1], 3, via="prefill")
    rig.run(reads=False)
    assert prefill.scheduler.computed_tokens == len(PROMPT)
    rig.run()
    assert rig.tokens["b"] == toy_output(PROMPT[::-1], 3)


def test_blocks_read_after_their_lease_expired_are_not_decoded_from():
    rig, prefill, decode = pair({"blocks": 6})
    rig.submit("a", PROMPT, 6, via="prefill")
    rig.run(reads=False)
    rig.now += TIMEOUT_S
    prefill.engine.tick()
    rig.submit("squatter", [7] * 22, 1, to="prefill")
    rig.run(reads=False, drop=wire.Revoked)
    rig.run()
    assert rig.tokens["a"] == toy_output(PROMPT, 6)
    assert rig.reports["a"].prefill_worker is None and decode.steps[0][0][0] == 0
    rig.assert_idle()


def test_a_long_queue_is_no_timeout_and_each_read_renews_the_lease():
    rig, _, decode = pair({"step_tokens": 32})
    rig.submit("a", PROMPT, 3, via="prefill")
    decode.step()
    for _ in range(5):
        rig.deliver_all()
        rig.wait(TIMEOUT_S * 0.4)
    rig.run(reads=False)
    assert len(rig.reads) == 3
    while rig.reads:
        rig.wait(TIMEOUT_S * 0.6)
        rig.carry_out(*rig.reads.popleft())
        rig.deliver_all()
    rig.run()
    assert rig.reports["a"].transferred_tokens == len(PROMPT)


def test_a_silent_prefill_worker_is_given_up():
    rig, _, _ = pair()
    rig.submit("a", PROMPT, 3, via="prefill")
    rig.run(drop=wire.ToExporter)
    rig.wait(TIMEOUT_S + 1)
    rig.run(drop=wire.ToExporter)
    assert rig.tokens["a"] == toy_output(PROMPT, 3)
    rig.assert_idle()


def test_a_failed_read_is_recomputed():
    rig, _, _ = pair()
    rig.submit("a", PROMPT, 3, via="prefill")
    rig.run(reads=False)
    rig.carry_out(*rig.reads.popleft(), error="the link broke")
    rig.run()
    assert rig.tokens["a"] == toy_output(PROMPT, 3)
    rig.assert_idle()


def test_a_read_that_lands_after_a_cancel_harms_no_other_request():
    rig, prefill, decode = pair(decode={"blocks": 14})
    rig.submit("a", PROMPT, 3, via="prefill")
    rig.run(reads=False)
    rig.cancel("a")
    rig.deliver_all()
    assert (prefill.pool.num_pinned, decode.pool.num_pinned) == (0, 6)
    rig.submit("b", [5] * 20, 6)
    decode.step()
    rig.run()
    assert rig.tokens["b"] == toy_output([5] * 20, 6)
    rig.assert_idle()


def test_preemption_on_the_prefill_worker_revokes_the_lease():
    rig, prefill, _ = pair({"blocks": 7, "step_tokens": 3})
    rig.submit("older", [9], 20, to="prefill")
    rig.submit("a", PROMPT, 3, via="prefill")
    rig.run()
    assert prefill.scheduler.preemptions and rig.reports["a"].prefill_worker is None
    assert rig.tokens == {"older": toy_output([9], 20), "a": toy_output(PROMPT, 3)}
    rig.assert_idle()


def test_workers_with_different_fingerprints_transfer_nothing(caplog):
    rig, prefill, _ = pair({"fingerprint": {"dtype": "float16"}}, {"fingerprint": {"dtype": "bfloat16"}})
    rig.submit("a", PROMPT, 3, via="prefill")
    rig.run()
    assert rig.tokens["a"] == toy_output(PROMPT, 3) and not prefill.steps
    assert "differ in dtype (float16 and bfloat16)" in caplog.text


def test_a_request_that_ends_with_its_first_token_frees_both_pools():
    rig, _, _ = pair()
    rig.submit("a", PROMPT, 1, via="prefill")
    rig.run()
    assert (rig.tokens["a"], rig.finishes["a"]) == (toy_output(PROMPT, 1), "length")
    rig.assert_idle()


@pytest.mark.parametrize("seed", range(150))
def test_under_random_delays_losses_and_cancels_no_token_is_wrong_and_nothing_leaks(seed):
    rng = random.Random(seed)
    rig, prefill, decode = pair({"blocks": 10, "step_tokens": 7}, {"blocks": 14, "step_tokens": 9})
    requests, cancelled = {}, set()
    for turn in range(400):
        rig.collect()
        roll = rng.random()
        if roll < 0.04:
            prompt = [rng.randrange(2)] * rng.randrange(13) + rng.choices(range(9), k=rng.randrange(1, 12))
            requests[name := str(turn)] = prompt, rng.randrange(1, 12)
            rig.submit(name, *requests[name], **rng.choice([{"via": "prefill"}] * 4 + [{}, {"to": "prefill"}]))
        elif roll < 0.05 and requests:
            cancelled.add(name := rng.choice(list(requests)))
            rig.cancel(name)
        elif roll < 0.07:
            rig.wait(rng.choice([1, 1, TIMEOUT_S + 1]))
        elif roll < 0.2 and rig.reads:
            rig.reads.rotate(rng.randrange(3))
            rig.carry_out(*rig.reads.popleft(), error="broken" if rng.random() < 0.05 else None)
        elif roll < 0.6 and rig.messages:
            if (envelope := rig.messages.popleft()) and rng.random() > 0.05:
                rig.deliver(*envelope)
        else:
            rng.choice([prefill.begin_step, prefill.end_step, decode.begin_step, decode.end_step])()
    for _ in range(3):
        rig.run()
        rig.wait(TIMEOUT_S + 1)
    rig.run()
    for name, (prompt, count) in requests.items():
        assert rig.tokens[name] == toy_output(prompt, len(rig.tokens[name]) if name in cancelled else count)
    rig.assert_idle()


def test_a_repeat_of_a_whole_hand_off_does_not_pass_for_a_new_one():
    rig, prefill, _ = pair({"step_tokens": 64})
    deliver, history = rig.deliver, []
    rig.deliver = lambda *envelope: (history.append(envelope), deliver(*envelope))
    rig.submit("a", PROMPT, 2, via="prefill")
    rig.run()
    offer, confirmed = (it for it in history if isinstance(it[2], wire.Offer | wire.Confirmed))
    for block in offer[2].blocks:
        prefill.runner.pool[block] = ["reused"] * 4

    rig.submit("fills the pool", range(500, 754), 2)
    rig.run()
    del rig.finishes["a"]
    rig.submit("a", PROMPT, 2, via="prefill")
    rig.nodes["decode"].begin_step()
    deliver(*offer)
    rig.collect()
    while rig.reads:
        rig.carry_out(*rig.reads.popleft())
    deliver(*confirmed)
    rig.run()
    assert rig.tokens["a"] == toy_output(PROMPT, 2)
    rig.assert_idle()


def test_two_full_workers_that_have_swapped_roles_do_not_wait_on_each_other():
    rig, _, _ = pair({"blocks": 8}, {"blocks": 8})
    rig.submit("before", PROMPT, 3, to="decode", via="prefill")
    rig.submit("after", PROMPT[::-1], 3, to="prefill", via="decode")
    for node in rig.nodes.values():
        node.begin_step()
    for _ in range(6):
        rig.run()
        rig.wait(TIMEOUT_S / 2)
    assert rig.tokens == {"before": toy_output(PROMPT, 3), "after": toy_output(PROMPT[::-1], 3)}
    rig.assert_idle()
