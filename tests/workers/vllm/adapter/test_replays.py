"""The adapters against what real vLLM said in the scenes of `script.py`. transformers' answers are the reference."""

import re

import pytest
from msgspec.structs import replace

from kvrelay.core.protocol import wire
from kvrelay.workers.vllm.messages import Abort, Add, Release, Step, ToFront, ToPlugin, Use
from tests.workers.vllm.adapter.replay import PEER, REQUESTS, TRAFFIC, TRUTHS, Replay
from tests.workers.vllm.recording import PREFILL, RANK_0, RANK_1, TIMEOUT_S

TOKEN_BYTES = 30 * 2 * 3 * 64 * 4  # SmolLM2-135M's layers, keys and values, heads and their size, in float32.
CANCELLED = ["in prefill", "in decode", "at the peer", "in load"]


@pytest.fixture(scope="module")
def whole():
    replay = Replay().play()
    replay.wait(1)
    return replay


def timeless(orders):
    """Without what depends on timing: a request's age, and how often an order is repeated."""
    orders = [replace(it, age_s=0) if isinstance(it, Add) else it for it in orders]
    return [it for index, it in enumerate(orders) if it not in orders[:index]]


def has_loaded(entry):
    return isinstance(entry.message, Step) and entry.message.load.loaded


def kinds(orders):
    return [(type(it), it.exports, bool(it.ticket)) if isinstance(it, Add) else type(it) for it in orders]


LOCAL, EXPORT, LOAD = (Add, False, False), (Add, True, False), (Add, False, True)


@pytest.mark.parametrize("target", [PREFILL, RANK_0, RANK_1])
def test_the_adapter_gives_the_orders_that_real_vllm_answered(whole, target):
    """If it is meant to give others now, record again."""
    recorded = [it.message for it in TRAFFIC if it.target == target and isinstance(it.message, ToFront | ToPlugin)]
    assert timeless(whole.orders[target]) == timeless(recorded)


@pytest.mark.parametrize("name", sorted(TRUTHS.keys() - {*CANCELLED, "refused", "stopped"}))
def test_a_request_gets_the_tokens_of_transformers(whole, name):
    assert whole.tokens(name) == TRUTHS[name]["tokens"]
    *earlier, last = (output.finish for output in whole.outputs[name])
    assert last == "length" and not any(earlier)


def test_a_stop_token_ends_a_request(whole):
    assert whole.tokens("stopped") == TRUTHS["stopped"]["tokens"][:3] and whole.outputs["stopped"][-1].finish == "stop"


def test_a_grammar_is_followed_to_its_end_also_from_the_middle(whole, tokenizer):
    assert re.fullmatch(
        r" \d{3} ships\.", b"".join(map(tokenizer.vocabulary.bytes_of, whole.tokens("grammar"))).decode()
    )
    assert whole.tokens("continued grammar") == whole.tokens("grammar")
    assert whole.outputs["grammar"][-1].finish == whole.outputs["continued grammar"][-1].finish == "stop"


@pytest.mark.parametrize("name", ["scored", "top four"])
def test_log_probabilities_are_those_of_transformers_though_a_batch_mixes_their_counts(whole, name):
    request, outputs = REQUESTS[name], whole.outputs[name]
    scored = (outputs[0].prompt_scores or []) + [token for output in outputs for token in output.tokens]
    first = 0 if request.params.score_prompt else len(request.prompt) - 1
    assert [it.id for it in scored] == (request.prompt + TRUTHS[name]["tokens"])[first + 1 :]
    assert [it.logprob for it in scored] == pytest.approx(TRUTHS[name]["logprobs"][first:], abs=2e-3)
    assert [[token for token, _ in it.top_logprobs] for it in scored] == TRUTHS[name]["top"][first:]
    assert whole.report(name).prefill_worker is None  # A peer's scores would not come along.


def test_what_vllm_refuses_is_the_requests_own_fault(whole):
    (output,) = whole.outputs["refused"]
    assert (output.finish, output.tokens, output.is_invalid) == ("error", [], True)
    assert output.error.startswith("vLLM refuses the request: presence_penalty must be")


def test_reports_say_what_was_cached_and_what_moved(whole):
    reports = {name: whole.report(name) for name in ("first", "repeat", "salted", "handed", "handed again", "orphan")}
    assert {name: (it.cached_tokens, it.transport, it.transferred_tokens) for name, it in reports.items()} == {
        "first": (0, None, 0),
        "repeat": (64, None, 0),
        "salted": (0, None, 0),
        "handed": (0, "nixl", 70),
        "handed again": (64, "nixl", 70),
        "orphan": (0, None, 0),
    }
    assert reports["handed"].prefill_worker == PREFILL and reports["handed"].transfer_ms > 0
    status = whole.statuses[RANK_1]
    assert (status.transfers.done, status.transfers.failed, status.transfers.bytes) == (1, 1, 70 * TOKEN_BYTES)
    assert status.preemptions == 1


def test_the_routers_index_follows_each_ranks_cache():
    replay = Replay().through("both ranks")
    assert [replay.indexed(it) for it in ("first", "second", "salted")] == [{RANK_0: 64}, {RANK_1: 64}, {}]
    assert replay.through("salt").indexed("salted") == {RANK_0: 64}
    assert replay.through("hand-off").indexed("handed") == {PREFILL: 64, RANK_1: 64}
    # The long prompt takes nine of the eleven blocks, so only the two that were used last are left.
    replay.through("eviction")
    assert [replay.indexed(it).get(RANK_0) for it in ("long", "first", "salted", "handed")] == [256, 64, None, None]
    assert replay.statuses[RANK_0].cached_blocks == 10


def test_loaded_blocks_are_not_in_the_index_before_they_are_confirmed():
    assert Replay().play(has_loaded).indexed("handed") == {PREFILL: 64}


def test_the_router_foresees_every_hit_that_vllm_finds():
    replay, foreseen = Replay(), {}
    while replay.play(lambda entry: isinstance(entry.message, wire.Submit)).left:
        _, _, target, submit = replay.left.popleft()
        foreseen[submit.request.id] = replay.indexed(submit.request.id).get(PREFILL if submit.prefill else target, 0)
        replay.give(target, submit)
    found = {name: replay.report(name).cached_tokens for name in replay.outputs if name != "refused"}
    assert found.items() <= foreseen.items() and sum(map(bool, found.values())) >= 4


@pytest.mark.parametrize(
    ("name", "at_decode", "at_prefill"),
    [
        ("in prefill", [LOCAL, Abort], []),
        ("in decode", [LOCAL, Abort], []),
        ("at the peer", [], [EXPORT, Abort]),
        ("in load", [LOAD, Abort], [EXPORT, Release]),
    ],
)
def test_a_cancel_frees_both_pools(name, at_decode, at_prefill):
    replay = Replay().up_to(f"cancel {name}")
    replay.orders.clear()
    replay.play(lambda entry: isinstance(entry.message, wire.Cancel))
    before = replay.tokens(name)
    replay.through(f"cancel {name}")
    assert [kinds(timeless(replay.orders[it])) for it in (RANK_0, PREFILL)] == [at_decode, at_prefill]
    assert replay.tokens(name) == before and bool(before) == (name == "in decode")
    assert all(adapter.is_idle for adapter in replay.adapters.values())
    assert not any(it.running or it.waiting or it.pinned_blocks or it.wanted_blocks for it in replay.statuses.values())


def test_a_load_that_fails_is_never_used_and_its_prompt_is_computed_here(caplog):
    replay = Replay().up_to("failed load")
    replay.orders.clear()
    replay.play()
    assert kinds(replay.orders[RANK_1]) == [LOAD, LOCAL] and "vLLM could not load the blocks" in caplog.text


@pytest.mark.parametrize("mishap", ["the lease expires", "the peer forgets us", "the connection breaks"])
def test_blocks_that_were_loaded_without_a_lease_are_never_used(mishap):
    replay = Replay().play(has_loaded)
    if mishap == "the lease expires":
        replay.wait(5 * TIMEOUT_S)
    elif mishap == "the peer forgets us":
        replay.adapters[PREFILL].forget(RANK_1.encode())
    else:
        replay.adapters[RANK_1].peer_lost(PEER)
    replay.give(RANK_1, replay.left[0].message)
    assert kinds(replay.orders[RANK_1]) == [LOCAL, LOAD, Abort, LOCAL]


def test_a_use_is_repeated_for_as_long_as_vllm_waits_for_it():
    replay = Replay().play(has_loaded)
    step = replay.left[0].message
    for later in range(2):
        replay.give(RANK_1, replace(step, number=step.number + later))
    assert replay.orders[RANK_1][-2:] == [Use(step.load.loaded[0])] * 2


def test_after_a_lost_step_a_request_goes_on_from_its_tokens_and_the_cache_is_learned_anew():
    replay = Replay().up_to("lost step")
    assert replay.indexed("long")[RANK_0] > 64
    replay.orders.clear()
    first, abort, again = replay.through("lost step").orders[RANK_0]
    assert abort == Abort(first.job) and again.tokens == first.tokens + TRUTHS["interrupted"]["tokens"][:1]
    assert replay.indexed("long") == {RANK_0: 64}  # The blocks that the request has found, and no others.


def test_a_lost_ticket_frees_its_blocks_and_the_prompt_is_exported_again():
    replay = Replay().up_to("hand-off to the other rank")
    step = replay.play(lambda entry: isinstance(entry.message, Step)).left[0].message
    replay.orders.clear()
    replay.give(PREFILL, Step(step.load, number=step.number + 1))  # The next beat.
    (job,) = step.load.leased
    assert Release(job) in replay.orders[PREFILL] and kinds(replay.orders[PREFILL])[-1] == EXPORT
    assert replay.orders[PREFILL][-1].job != job and not replay.orders[RANK_0]


@pytest.mark.parametrize("difference", [{"vLLM": "0.36.0"}, {"cache_dtype": "fp8"}])
def test_workers_whose_kv_differs_never_exchange_it(difference, caplog):
    replay = Replay(**difference).up_to("hand-off")
    replay.orders.clear()
    replay.play(lambda entry: isinstance(entry.message, Step))
    assert kinds(replay.orders[RANK_1]) == [LOCAL] and not replay.orders[PREFILL]
    assert f"the workers differ in {next(iter(difference))} (" in caplog.text
