"""Classes, shares and waiting on one worker, step by step."""

import pytest

from kvrelay.core.protocol.wire import BATCH, INTERACTIVE, STANDARD, Flow
from tests.support.rig import Rig
from tests.support.toy_model import toy_output
from tests.workers.engine.test_order import PATIENCE_S, advance, running

CHAT, TEAM, EVALS = Flow("chat", INTERACTIVE), Flow("team"), Flow("evals", BATCH)


@pytest.fixture(params=[True, False], ids=["overlapped", "in turn"])
def rig(request):
    return Rig(request.param)


def submit(rig, name, flow, prompt, max_tokens, **options):
    rig.submit(name, prompt, max_tokens, order=("", 0, 0.0, flow), **options)


@pytest.mark.parametrize("via", [None, "prefill"])
@pytest.mark.parametrize("scarce", [{"seqs": 4, "blocks": 256}, {"blocks": 28}], ids=["rows", "blocks"])
@pytest.mark.parametrize("flow", [CHAT, Flow("other")], ids=["a better class", "another tenant"])
def test_a_newcomer_takes_a_place_and_nobodys_tokens_change(rig, flow, scarce, via):
    rig.add("prefill", step_tokens=128)
    rig.add("decode", step_tokens=128, **scarce)
    for index in range(8):
        submit(rig, str(index), TEAM, [index] * 25, 30)
    advance(rig, 2)
    submit(rig, "new", flow, [9] * 5, 3, via=via)
    advance(rig, 5 if via else 3)
    assert rig.tokens["new"]
    rig.run()
    assert rig.tokens == {"new": toy_output([9] * 5, 3)} | {str(it): toy_output([it] * 25, 30) for it in range(8)}
    rig.assert_idle()


def test_the_prefill_worker_keeps_the_order(rig):
    rig.add("prefill", step_tokens=8)
    rig.add("decode", blocks=128)
    for name, flow in [("evals", EVALS), ("team", TEAM), ("chat", CHAT)]:
        submit(rig, name, flow, [flow.priority] * 60, 1, via="prefill")
        advance(rig, 1)
    rig.run()
    assert list(rig.finishes) == ["chat", "team", "evals"]


def test_a_lower_class_does_not_pass_a_prompt_that_waits_for_room(rig):
    node = rig.add("decode", step_tokens=256)
    submit(rig, "stream", CHAT, [9] * 29, 20)
    advance(rig, 1)
    submit(rig, "large", CHAT, range(240), 2)
    submit(rig, "small", EVALS, [7] * 5, 50)
    advance(rig, 5)
    assert running(node) == ["stream"]


def test_a_starved_flow_has_turns_at_the_front_of_the_class_that_holds_it_up(rig):
    node = rig.add("decode", blocks=1024, seqs=8)
    for index in range(8):
        submit(rig, f"team{index}", TEAM, [index], 200)
        submit(rig, f"evals{index}", EVALS, [index], 200)
    advance(rig, 5)
    assert not rig.tokens["evals0"]

    def after_a_wait():
        rig.wait(PATIENCE_S)
        advance(rig, 6)
        return [name for name in running(node) if name.startswith("evals")]

    assert [after_a_wait() for _ in range(4)] == [["evals0"], ["evals0"], [], ["evals0"]]
    for index in range(8):
        submit(rig, f"chat{index}", CHAT, [index], 200)
    advance(rig, 4)
    assert running(node) == [f"chat{index}" for index in range(8)]
    assert after_a_wait() == ["evals0"]


def test_a_prompt_that_gets_only_a_token_of_each_step_counts_as_starved(rig):
    rig.add("decode", blocks=4096, step_tokens=64)
    submit(rig, "evals", EVALS, [99] * 400, 1)
    advance(rig, 1)
    for index in range(40):
        submit(rig, str(index), TEAM, [index] * 200, 1)
        advance(rig, 1)
        rig.wait(0.25)
    assert "evals" in rig.finishes and len(rig.finishes) < 20


@pytest.mark.parametrize(("priority", "tokens"), [(INTERACTIVE, 1024), (STANDARD, 4096)])
def test_prompts_leave_a_better_classs_streams_short_steps(rig, priority, tokens):
    node = rig.add("decode", blocks=8192, step_tokens=4096)
    submit(rig, "stream", Flow("other", priority), [1], 50)
    advance(rig, 2)
    submit(rig, "long", TEAM, [2] * 20_000, 1)
    advance(rig, 3)
    assert sum(end - start for start, end in node.steps[-1]) == pytest.approx(tokens, abs=2)


def test_a_changed_weight_replaces_the_old_one(rig):
    node = rig.add("decode")
    for weight in (1, 3):
        submit(rig, str(weight), Flow("team", weight=weight), [1], 9)
    assert node.engine.status().flows == [(Flow("team", weight=3), 2)]


def test_a_prompt_does_not_wait_for_the_same_one_of_a_tenant_that_comes_later(rig):
    rig.add("decode", blocks=4096, step_tokens=64)
    submit(rig, "slight", Flow("slight", weight=0.01), [1] * 400, 1)
    advance(rig, 1)
    for index in range(9):
        submit(rig, str(index), TEAM, [2 + index] * 400, 1)
    submit(rig, "heavy", Flow("heavy", weight=100), [1] * 400, 1)
    advance(rig, 12)
    assert next(iter(rig.finishes)) == "heavy"


def test_a_worker_forgets_the_flows_that_have_left(rig):
    node = rig.add("decode", seqs=2)
    for index in range(20):
        submit(rig, str(index), Flow(str(index), index % 3), [index], 3)
    assert len(node.engine.status().flows) == 20
    rig.run()
    submit(rig, "plain", Flow(), [1], 20)
    advance(rig, 3)
    assert list(node.scheduler.shares.accounts) == [("", STANDARD)] and not node.engine.status().flows
    assert not node.scheduler.shares.is_shared
