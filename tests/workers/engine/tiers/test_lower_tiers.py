import pytest

from kvrelay.core.protocol import wire
from kvrelay.workers.engine.tiers.copies import FromDisk, ToDevice, ToDisk, ToHost
from tests.support.rig import Rig
from tests.support.toy_model import toy_output
from tests.workers.engine.tiers.toy_tiers import BLOCK, MODELS, add, ask, empty_the_device, every_model, sources, text

PROMPT = text(20 * BLOCK + 1, 0)
WHOLE = 20 * BLOCK


@every_model
@pytest.mark.parametrize("tier", ["host", "disk"])
def test_a_prompt_and_its_next_turn_come_back_after_the_device_has_lost_them(groups, tier):
    node = add(rig := Rig(), groups=groups, blocks=120, **{tier: 400})
    reply, _ = ask(rig, PROMPT, 70)
    empty_the_device(node)
    assert ask(rig, PROMPT)[1] == {tier: WHOLE}
    empty_the_device(node)
    assert ask(rig, PROMPT + reply + [1, 2, 3])[1] == {tier: WHOLE + 4 * BLOCK}
    assert ask(rig, PROMPT, salt="another user")[1] == {}


@every_model
def test_the_disk_serves_a_worker_that_has_restarted_and_routers_hear_of_its_blocks(groups):
    old = add(rig := Rig(), groups=groups, blocks=120, disk=400)
    ask(rig, PROMPT)
    new = add(rig := Rig(), groups=groups, blocks=120, host=400, disk=400, files=old.files)
    snapshot = new.engine.snapshot()
    assert (snapshot.stored, [len(stored) for stored, _ in snapshot.lower]) == ([], [0, 20])
    assert ask(rig, PROMPT)[1] == {"disk": WHOLE}
    empty_the_device(new)
    assert ask(rig, PROMPT)[1] == {"host": WHOLE}


def test_each_block_comes_from_the_fastest_tier_that_has_it():
    node = add(rig := Rig(), host=8, disk=100)
    ask(rig, PROMPT)
    node.pool.release(node.pool.allocate(64 - 3))
    assert ask(rig, PROMPT)[1] == {"device": 3 * BLOCK, "host": 5 * BLOCK, "disk": 12 * BLOCK}


def test_a_reply_writes_its_recurrent_state_down_once_and_not_at_every_save():
    node = add(rig := Rig(), groups=MODELS["recurrent"], blocks=120, host=400)
    ask(rig, PROMPT, 320)
    assert node.engine.status().host.used_blocks == 40 + 2 * 5  # At the prompt's end, and at the reply's.


def test_a_host_tier_of_the_pools_size_adds_to_it():
    add(rig := Rig(), blocks=100, host=100)
    prompts = [text(10 * BLOCK + 1, seed) for seed in range(16)]
    for prompt in prompts:
        ask(rig, prompt)
    assert ask(rig, prompts[0])[1] == {"host": 10 * BLOCK}


def test_a_full_pool_that_reuses_each_block_at_once_still_writes_them_down():
    add(rig := Rig(), blocks=22, host=200)
    prompts = [text(len(PROMPT), seed) for seed in range(5)]
    for index, prompt in enumerate(prompts):
        rig.submit(str(index), prompt, 10)
    rig.run()
    assert all(ask(rig, prompt)[1].get("host", 0) >= 16 * BLOCK for prompt in prompts[:4])


def test_a_preempted_request_gets_its_blocks_back_from_the_host():
    def computed(host):
        node = add(rig := Rig(), blocks=44, host=host)
        for name in "ab":
            rig.submit(name, text(len(PROMPT), name), 300)
        rig.run()
        assert node.scheduler.preemptions and all(
            rig.tokens[it] == toy_output(text(len(PROMPT), it), 300) for it in "ab"
        )
        assert sources(rig, "b") == {}, "its own earlier work is no cache hit"
        return node.scheduler.computed_tokens - 2 * (len(PROMPT) + 299)

    assert computed(host=200) < 3 * BLOCK and computed(host=0) > 15 * BLOCK


@pytest.mark.parametrize("tier", ["host", "disk"])
def test_no_request_waits_for_a_copy_off_the_device_and_one_whose_blocks_were_evicted_is_void(tier):
    node, other = add(rig := Rig(), blocks=21, **{tier: 100}), text(len(PROMPT), 1)
    rig.submit("first", PROMPT, 2)
    rig.run(hold=ToHost)
    rig.submit("second", other, 2)
    rig.run(hold=ToHost)
    assert rig.tokens["second"] == toy_output(other, 2) and len(rig.copies) == 1
    rig.run()
    assert getattr(node.engine.status(), tier).stores.failed >= 8
    assert ask(rig, PROMPT)[1] == {}


def test_streams_go_on_during_a_load_and_a_cancelled_load_holds_its_targets_until_it_ends():
    node = add(rig := Rig(), host=100)
    ask(rig, PROMPT)
    empty_the_device(node)
    rig.submit("loading", PROMPT, 2)
    rig.submit("stream", [1, 2], 40)
    rig.run(hold=ToDevice)
    assert (rig.tokens["loading"], rig.tokens["stream"]) == ([], toy_output([1, 2], 40))
    rig.cancel("loading")
    assert node.pool.num_pinned == 20
    rig.run()
    rig.assert_idle()


def test_a_load_that_a_growing_stream_preempts_is_made_again():
    node = add(rig := Rig(), blocks=22, host=100)
    ask(rig, PROMPT)
    empty_the_device(node)
    rig.submit("stream", [1, 2], 20 * BLOCK)
    rig.submit("loading", PROMPT, 2)
    rig.run(hold=ToDevice)
    rig.run()
    assert node.scheduler.preemptions and sources(rig, "loading") == {"host": WHOLE}


def test_a_prefix_that_branches_on_the_host_becomes_a_resume_point():
    node, found = add(rig := Rig(), groups=MODELS["recurrent"], blocks=120, host=400), []
    for seed in range(3):
        found.append(ask(rig, PROMPT + text(100, seed + 1))[1])
        empty_the_device(node)
    assert found == [{}, {}, {"host": WHOLE}]


def test_a_prefix_that_is_in_use_is_not_the_first_to_go_after_a_restart():
    old = add(rig := Rig(), disk=60)
    for seed in range(1, 20):
        ask(rig, PROMPT)
        ask(rig, text(5 * BLOCK + 1, seed))
    add(rig := Rig(), disk=60, files=old.files)
    ask(rig, text(10 * BLOCK + 1, 99))
    assert ask(rig, PROMPT)[1] == {"disk": WHOLE}


def test_choices_of_one_prompt_share_one_load():
    node = add(rig := Rig(), host=100)
    ask(rig, PROMPT)
    empty_the_device(node)
    for index in range(3):
        rig.submit(f"choice {index}", PROMPT, 2, order=("group", index))
    rig.run()
    assert node.engine.status().host.loads.done == 20
    assert [sources(rig, f"choice {it}") for it in range(3)] == [{"host": WHOLE}, {"device": WHOLE}, {"device": WHOLE}]


def test_a_missing_file_ends_the_hit_there_and_is_written_again():
    node = add(rig := Rig(), disk=100)
    ask(rig, PROMPT)
    for key in list(node.files)[7::5]:
        del node.files[key]
    empty_the_device(node)
    assert ask(rig, PROMPT)[1] == {"disk": 7 * BLOCK} and node.engine.status().disk.loads.failed == 3
    empty_the_device(node)
    assert ask(rig, PROMPT)[1] == {"disk": WHOLE}


def test_the_disk_keeps_to_its_bound_and_keeps_the_heads_of_what_was_used_last():
    node = add(rig := Rig(), disk=30)
    for prompt in (text(len(PROMPT), 1), PROMPT, text(len(PROMPT), 2)):
        ask(rig, prompt)
        assert len(node.files) == node.engine.status().disk.used_blocks <= 30
    empty_the_device(node)
    assert ask(rig, text(len(PROMPT), 2))[1] == {"disk": WHOLE}
    empty_the_device(node)
    assert ask(rig, PROMPT)[1] == {"disk": 10 * BLOCK}


def test_a_full_disk_costs_only_hits():
    node = add(rig := Rig(), disk=100)
    rig.submit("first", PROMPT, 2)
    rig.run(hold=ToDisk)
    while rig.copies:
        node.carry_out(rig.copies.popleft()[1], is_full=True)
        rig.run(hold=ToDisk)
    empty_the_device(node)
    assert node.engine.status().disk.stores.failed >= 20 and ask(rig, PROMPT)[1] == {}
    empty_the_device(node)
    assert ask(rig, PROMPT)[1] == {"disk": WHOLE}


def test_a_disk_that_hangs_delays_one_request_by_a_second_and_holds_nothing_on_the_device():
    add(rig := Rig(), blocks=21, disk=100)
    other = text(len(PROMPT), 1)
    for prompt in (PROMPT, other):
        ask(rig, prompt)
    rig.submit("first", PROMPT, 2)
    rig.run(hold=FromDisk | ToDisk)
    assert rig.tokens["first"] == []
    rig.wait(1.1)
    rig.submit("second", other, 2)
    rig.run(hold=FromDisk | ToDisk)
    assert (rig.tokens["first"], rig.tokens["second"]) == (toy_output(PROMPT, 2), toy_output(other, 2))
    rig.assert_idle()
    rig.run()
    assert ask(rig, PROMPT)[1] == {"disk": WHOLE}


def test_a_disk_that_is_slower_than_computing_is_left_alone_and_later_tried_again():
    node = add(rig := Rig(), disk=100)
    ask(rig, PROMPT)
    empty_the_device(node)
    rig.submit("slow", PROMPT, 2, token_s=1e-4)
    while "slow" not in rig.finishes:
        rig.run(hold=FromDisk)
        rig.wait(0.9)
        if rig.copies:
            node.carry_out(rig.copies.popleft()[1])
    assert sources(rig, "slow") == {"disk": 16 * BLOCK}, "it gives up after 2 s, and keeps what has come"
    empty_the_device(node)
    assert ask(rig, PROMPT, token_s=1e-4)[1] == {}
    empty_the_device(node)
    rig.wait(300)
    assert ask(rig, PROMPT, token_s=1e-4)[1] == {"disk": WHOLE}


def test_a_prompt_that_is_scored_loads_nothing_and_a_hit_that_shrinks_loses_its_slowest_part():
    node = add(rig := Rig(), host=100)
    ask(rig, PROMPT)
    empty_the_device(node)
    assert ask(rig, PROMPT, logprobs=0, score_prompt=True)[1] == {} and not node.engine.status().host.loads.done
    assert wire.Fetched(4, 8, 16).by_source(10) == {"device": 0, "host": 4, "disk": 6, "peer": 0}
