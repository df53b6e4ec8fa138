import pytest

from kvrelay.core.protocol import wire
from tests.support.rig import Rig
from tests.support.toy_model import toy_output

PROMPT = list(range(1, 14))
A, B, C = (wire.Adapter(name, f"digest of {name}") for name in "abc")
BATCH = ("", 0, 0.0, wire.Flow(priority=wire.BATCH))


@pytest.fixture
def rig():
    return Rig()


def run_for(rig, steps):
    node = rig.nodes["decode"]
    last = len(node.steps) + steps
    rig.run(until=lambda: len(node.steps) >= last)


def test_adapters_and_the_base_model_share_a_batch_across_a_hand_off_and_never_their_kv(rig):
    decode, _ = rig.add("decode", adapter_slots=2), rig.add("prefill", adapter_slots=2)
    for turn, cached in (("first", 0), ("again", 12)):
        for adapter in (A, B, None):
            rig.submit((f"{turn} {adapter}"), PROMPT, 12, via="prefill", adapter=adapter)
        rig.run()
        for adapter in (A, B, None):
            assert rig.tokens[f"{turn} {adapter}"] == toy_output(PROMPT, 12, adapter=adapter)
            assert rig.reports[f"{turn} {adapter}"].cached_tokens == cached
    assert any(len({chunk.adapter_slot for chunk in step}) == 3 for step in decode.launched)
    assert decode.engine.status().adapters.loads.done == 2
    rig.assert_idle()


def test_kv_follows_an_adapters_content_and_not_its_name(rig):
    rig.add("decode", adapter_slots=1)
    for name, adapter in {
        "old": A,
        "replaced": wire.Adapter("a", "new"),
        "renamed": wire.Adapter("z", A.digest),
    }.items():
        rig.submit(name, PROMPT, 3, adapter=adapter)
        rig.run()
        assert rig.tokens[name] == toy_output(PROMPT, 3, adapter=adapter)
    assert [rig.reports[it].cached_tokens for it in ("old", "replaced", "renamed")] == [0, 0, 12]


def test_steps_go_on_while_an_adapter_loads(rig):
    node = rig.add("decode", adapter_slots=1)
    node.prepares = False
    rig.submit("adapted", PROMPT * 3, 3, adapter=A)
    rig.submit("base", PROMPT, 9)
    rig.run()
    assert (rig.finishes, rig.tokens["adapted"]) == ({"base": "length"}, [])
    node.end_load()
    rig.run()
    assert rig.tokens["adapted"] == toy_output(PROMPT * 3, 3, adapter=A)


def test_the_least_recently_used_adapter_makes_room(rig):
    node = rig.add("decode", adapter_slots=2)
    for index, adapter in enumerate((A, B, A, C)):
        rig.submit(str(index), PROMPT, 2, adapter=adapter)
        rig.run()
    assert set(node.engine.status().adapters.resident) == {A.digest, C.digest}


def test_a_failed_load_costs_only_its_requests_and_is_tried_again_for_the_next(rig):
    node = rig.add("decode", adapter_slots=2)
    node.prepares = False
    for name, adapter in {"first": A, "second": A, "other": B}.items():
        rig.submit(name, [len(name), 2], 3, adapter=adapter)
    rig.run()
    node.end_load("It is gone.")
    node.prepares = True
    rig.submit("later", PROMPT, 3, adapter=A)
    rig.run()
    assert rig.errors == {"first": "It is gone.", "second": "It is gone."}
    assert (rig.finishes["other"], rig.tokens["later"]) == ("length", toy_output(PROMPT, 3, adapter=A))
    rig.assert_idle()


def test_requests_that_have_a_slot_pass_one_that_waits_until_it_is_overdue(rig):
    rig.add("decode", adapter_slots=1, blocks=256)
    rig.submit("first", [1], 60, adapter=A)
    rig.submit("heir", [2], 3, adapter=B)
    rig.submit("passes", [3], 200, adapter=A)
    run_for(rig, 10)
    assert rig.tokens["passes"] and not rig.tokens["heir"]
    rig.wait(5)
    rig.submit("late", [4], 3, adapter=A)
    rig.submit("base", [5], 3)
    run_for(rig, 60)
    assert set(rig.finishes) == {"first", "base"} and not rig.tokens["late"]
    rig.wait(5)  # The one that passed it has had its time.
    rig.run(until=lambda: "heir" in rig.finishes)
    assert set(rig.finishes) == {"first", "base", "heir"}
    rig.run()
    assert rig.tokens["passes"] == toy_output([3], 200, adapter=A)
    rig.assert_idle()


def test_a_better_class_takes_a_slot_at_once(rig):
    rig.add("decode", adapter_slots=1)
    rig.submit("batch", PROMPT, 80, adapter=A, order=BATCH)
    run_for(rig, 5)
    rig.submit("standard", PROMPT, 3, adapter=B)
    rig.run()
    assert list(rig.finishes) == ["standard", "batch"]
    assert rig.tokens["batch"] == toy_output(PROMPT, 80, adapter=A)


def test_a_prompt_that_does_not_fit_keeps_only_one_idle_slot_from_the_others(rig):
    rig.add("decode", adapter_slots=2, blocks=64, step_tokens=256)
    rig.submit("runs", list(range(120)), 100)
    run_for(rig, 3)
    rig.submit("large", list(range(200, 400)), 3, adapter=A)
    rig.submit("small", [7], 3, adapter=B)
    run_for(rig, 20)
    assert list(rig.finishes) == ["small"]


def test_a_slot_is_emptied_once_for_an_heir_that_must_then_wait_for_blocks(rig):
    node = rig.add("decode", adapter_slots=1, blocks=256, step_tokens=512)
    rig.submit("runs", list(range(500)), 300)
    run_for(rig, 3)
    rig.submit("huge", list(range(1, 751)), 3)
    rig.wait(0.1)
    rig.submit("user", [5] * 4, 100, adapter=A, order=("", 0, -0.05))
    run_for(rig, 3)
    rig.submit("heir", list(range(2, 152)), 3, adapter=B)
    run_for(rig, 3)
    rig.wait(6)
    run_for(rig, 60)
    assert (node.scheduler.preemptions, rig.tokens["heir"]) == (1, [])


def test_a_long_queue_for_a_slot_does_not_hide_the_requests_behind_it(rig):
    rig.add("decode", adapter_slots=1)
    rig.submit("holds", [1], 100, adapter=A)
    for index in range(300):
        rig.submit(str(index), [2], 3, adapter=B)
    rig.submit("base", [3], 3)
    run_for(rig, 10)
    assert list(rig.finishes) == ["base"]


def test_a_stream_that_loses_its_slot_after_its_first_token_is_not_offered_as_unbegun(rig):
    node, _ = rig.add("decode", adapter_slots=1), rig.add("prefill", adapter_slots=1)
    node.prepares = False
    rig.submit("batch", PROMPT, 9, via="prefill", adapter=A, order=BATCH)
    rig.run()
    rig.submit("standard", PROMPT, 3, adapter=B)
    node.end_load()
    rig.run()
    assert (len(rig.tokens["batch"]), node.scheduler.preemptions, list(node.engine.queued())) == (1, 1, [])


def test_many_overdue_adapters_close_only_one_slot(rig):
    rig.add("decode", adapter_slots=2, blocks=256)
    for adapter in (A, B):
        rig.submit(f"holds {adapter.name}", [1], 100, adapter=adapter)
    for index in range(4):
        rig.submit(f"waits {index}", [2], 3, adapter=wire.Adapter("", str(index)))
    run_for(rig, 5)
    rig.wait(6)
    for adapter in (A, B):
        rig.submit(f"joins {adapter.name}", [3], 3, adapter=adapter)
    run_for(rig, 10)
    assert list(rig.finishes) == ["joins a"]
