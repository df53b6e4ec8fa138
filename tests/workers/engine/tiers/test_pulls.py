import pytest

from kvrelay.core.protocol import wire
from kvrelay.workers.engine.tiers.copies import ToDevice
from tests.support.rig import TIMEOUT_S, Rig
from tests.support.toy_model import toy_output
from tests.workers.engine.tiers.toy_tiers import BLOCK, add, ask, empty_the_device, every_model, sources, text

PROMPT = text(20 * BLOCK + 1, 0)
WHOLE = 20 * BLOCK


def pair(**donor):
    """The donor has the prompt."""
    rig = Rig()
    nodes = add(rig, "donor", **donor), add(rig, groups=rig.nodes["donor"].scheduler.cache.groups, blocks=120)
    ask(rig, PROMPT, to="donor")
    return rig, *nodes


@every_model
@pytest.mark.parametrize("tier", ["device", "host", "disk"])
def test_a_prefix_is_pulled_from_any_tier_of_its_holder(groups, tier):
    rig, donor, puller = pair(groups=groups, blocks=120, **{} if tier == "device" else {tier: 400})
    if tier != "device":
        empty_the_device(donor)
    computed = donor.scheduler.computed_tokens
    assert ask(rig, [*PROMPT, 1, 2], donor="donor")[1] == {"peer": WHOLE}
    assert (donor.scheduler.computed_tokens, puller.scheduler.computed_tokens) == (computed, 3 + 2)
    assert ask(rig, PROMPT, donor="donor")[1] == {"device": WHOLE}
    assert ask(rig, PROMPT, donor="donor", salt="another user")[1] == {}


@every_model
def test_a_prefill_worker_gets_the_last_reply_from_the_decode_worker(groups):
    rig = Rig()
    prefill, _ = (add(rig, name, groups, 200) for name in ("prefill", "decode"))
    reply, _ = ask(rig, PROMPT, 200, via="prefill")
    _, found = ask(rig, turn := PROMPT + reply + text(30, 1), via="prefill", donor="decode")
    assert found == {"device": WHOLE, "peer": 12 * BLOCK}
    assert prefill.scheduler.computed_tokens == len(PROMPT) + len(turn) - WHOLE - 12 * BLOCK


@pytest.mark.parametrize(("donor", "loads"), [(None, 0), ("decode", 20)])
def test_a_decode_worker_loads_before_a_hand_off_only_what_the_prefill_worker_is_to_pull(donor, loads):
    rig = Rig()
    _, decode = add(rig, "prefill"), add(rig, disk=100)
    ask(rig, PROMPT)
    empty_the_device(decode)
    assert ask(rig, PROMPT, via="prefill", donor=donor)[1] == ({"peer": WHOLE} if donor else {})
    assert decode.engine.status().disk.loads.done == loads


def test_a_pull_that_is_too_slow_is_measured_by_what_has_arrived():
    rig, _, puller = pair()
    rig.submit("r", PROMPT, 2, donor="donor", token_s=1e-4)
    rig.run(reads=False)
    rig.carry_out(*rig.reads.popleft())
    rig.wait(2.1)
    assert puller.engine.status().pulls.far == wire.Sample(2 * BLOCK, 2.1)


def test_a_full_worker_keeps_the_kv_of_a_stream_that_it_has_handed_over_and_preempts_none_for_it():
    rig, other = Rig(), text(BLOCK - 2, 1)
    old, heir = add(rig, "old", blocks=22), add(rig)
    rig.submit("r", PROMPT, 30, to="old")
    rig.run(until=lambda: rig.tokens["r"])
    rig.submit("staying", other, 60, to="old")
    rig.submit("queued", text(len(PROMPT), 2), 2, to="old")
    old.engine.receive(b"frontend", wire.HandOver(("r", 0)))
    rig.run()
    assert 2 < len(rig.tokens["staying"]) < 60 and not rig.tokens["queued"]
    rig.submit("r", PROMPT, 30, output=rig.tokens["r"], donor="old")
    rig.run()
    assert rig.tokens["r"] == toy_output(PROMPT, 30) and heir.scheduler.computed_tokens == 30
    old.engine.receive(b"frontend", wire.HandedOver(("r", 0)))
    rig.run()
    assert rig.tokens["staying"] == toy_output(other, 60) and not old.scheduler.preemptions
    rig.assert_idle()


def test_only_the_blocks_that_its_own_tiers_lack_are_pulled():
    rig = Rig()
    _, puller = add(rig, "donor"), add(rig, host=100)
    ask(rig, PROMPT, to="donor")
    ask(rig, PROMPT[: 8 * BLOCK + 1])
    puller.pool.release(puller.pool.allocate(64 - 2))
    assert ask(rig, PROMPT, donor="donor")[1] == {"device": 2 * BLOCK, "host": 6 * BLOCK, "peer": 12 * BLOCK}


def test_nothing_is_cached_before_the_confirmation_and_a_lease_that_ended_gives_none():
    rig, donor, puller = pair()
    rig.submit("r", PROMPT, 2, donor="donor")
    rig.run(reads=False)
    donor.engine.forget(b"decode")
    empty_the_device(donor)
    while rig.reads:
        rig.carry_out(*rig.reads.popleft())
    assert not puller.pool.keys()
    rig.run()
    assert (rig.tokens["r"], sources(rig, "r")) == (toy_output(PROMPT, 2), {})
    rig.assert_idle()


@pytest.mark.parametrize("token_s", [0.0, 1e-4])
def test_a_donor_that_is_silent_is_given_up_once_computing_would_have_been_quicker(token_s):
    rig, _, _ = pair()
    rig.submit("r", PROMPT, 2, donor="donor", token_s=token_s)
    rig.run(drop=wire.Pull)
    rig.wait(2.1)
    rig.run()
    assert bool(rig.tokens["r"]) == bool(token_s)
    rig.wait(TIMEOUT_S)
    rig.run()
    assert rig.tokens["r"] == toy_output(PROMPT, 2)


def test_a_donors_own_streams_take_the_blocks_back_and_none_is_preempted():
    rig, donor, _ = pair(blocks=24)
    rig.submit("r", PROMPT, 2, donor="donor")
    rig.submit("own", [1], 20 * BLOCK, to="donor")
    rig.run(reads=False)
    assert rig.tokens["own"] == toy_output([1], 20 * BLOCK) and not donor.scheduler.preemptions
    assert rig.tokens["r"] == toy_output(PROMPT, 2)
    rig.run()
    rig.assert_idle()


def test_a_donor_with_little_room_gives_what_it_can_load():
    rig, donor, _ = pair(blocks=30, host=100)
    empty_the_device(donor)
    busy = donor.pool.allocate(18)
    rig.submit("r", PROMPT, 2, donor="donor")
    rig.run()
    assert 8 * BLOCK <= sources(rig, "r")["peer"] <= 12 * BLOCK and rig.tokens["r"] == toy_output(PROMPT, 2)
    donor.pool.release(busy)
    rig.assert_idle()


def test_a_cancel_while_the_donor_loads_frees_both_pools():
    rig, donor, _ = pair(host=100)
    empty_the_device(donor)
    rig.submit("r", PROMPT, 2, donor="donor")
    rig.run(hold=ToDevice)
    assert donor.pool.num_pinned == 20
    rig.cancel("r")
    rig.run(hold=ToDevice)
    rig.run()
    rig.assert_idle()


@every_model
@pytest.mark.parametrize("length", [1, 47, 63, 64])
def test_a_stream_that_is_handed_over_computes_under_two_blocks_again(groups, length):
    rig = Rig()
    old, heir = (add(rig, name, groups, 120) for name in ("old", "decode"))
    rig.submit("r", PROMPT, 100, to="old")
    rig.run(until=lambda: len(rig.tokens["r"]) == length)
    old.engine.receive(b"frontend", wire.HandOver(("r", 0)))
    rig.submit("r", PROMPT, 100, output=rig.tokens["r"], donor="old")
    rig.run()
    assert rig.tokens["r"] == toy_output(PROMPT, 100)
    assert heir.scheduler.computed_tokens - (100 - length) < 2 * BLOCK
    assert not old.engine.is_idle
    old.engine.receive(b"frontend", wire.HandedOver(("r", 0)))
    assert old.engine.is_idle
