"""A request that kills workers fails, and its neighbours do not."""

import pytest

from kvrelay.core.protocol import wire
from tests.router.harness import Harness


def kill(harness, worker, *, reported=True):
    """It dies, and comes back."""
    if reported:
        states = harness.dispatcher.states
        harness.status(worker, running=len(states), arrived=list(states))
    harness.dispatcher.disconnected(worker)
    harness.set_state(worker, "ready", address=f"{worker} {harness.now}")
    harness.wait(0.1, heard=[member.id for member in harness.members])


def isolate(harness, state):
    harness.dispatcher.receive(state.decode_worker, wire.Isolated(state.request.key))


def generate(harness, state, count):
    output = wire.Output(state.request.key, len(state.output), [wire.Token(1)] * count, None, wire.Report(0, 0))
    harness.dispatcher.receive(state.decode_worker, wire.Outputs([output]))


def test_on_a_single_worker_only_the_killers_fail_however_many_come():
    harness = Harness(prefill=0, decode=1)
    innocent = harness.submit("innocent")
    for index in range(5):
        killer = harness.submit(f"killer {index}")
        for _ in range(2):
            kill(harness, "d0")
        assert innocent.request.isolated_tokens and killer.request.isolated_tokens
        isolate(harness, killer)
        kill(harness, "d0")
        assert list(harness.dispatcher.states) == ["innocent"]
    assert len(harness.errors) == 5 and "while it ran this request alone" in str(harness.errors[0])
    assert not harness.errors[0].should_retry


def test_a_suspect_that_has_run_alone_is_cleared():
    harness = Harness(prefill=0, decode=1)
    state, _ = harness.submit(), harness.submit("other")
    for _ in range(2):
        kill(harness, "d0")
    isolate(harness, state)
    generate(harness, state, state.request.isolated_tokens)
    kill(harness, "d0")
    assert harness.errors == []


def test_another_frontends_request_costs_ours_no_try():
    harness = Harness(prefill=0, decode=1)
    state = harness.submit()
    for _ in range(10):
        harness.status("d0", running=2, arrived=["r"])
        kill(harness, "d0", reported=False)
    assert (harness.errors, state.migrations) == ([], 10)


def test_the_suspects_of_a_prefill_workers_deaths_are_not_sent_to_another():
    harness = Harness(prefill=1, decode=2)
    states = [harness.submit(str(index), [index] * 99) for index in range(2)]
    for _ in range(2):
        assert all(state.route.prefill for state in states)
        harness.status("p0", running=2, arrived=["0", "1"])
        harness.dispatcher.fleet.workers["p0"].heard_at = -1e9
        harness.set_state("p0", "ready", address=f"p0 {harness.now}")
        harness.wait(0.1, heard=["p0", "d0", "d1"])
        for state in states:  # The pool was empty for a moment, so they are sent again as after a pause.
            harness.dispatcher.pause(state)
            harness.dispatcher.resume(state)
    assert [(state.route.prefill, state.request.isolated_tokens) for state in states] == [(None, 4)] * 2
    assert {state.decode_worker for state in states} == {"d0", "d1"}


@pytest.mark.parametrize("second_is_reported", [True, False])
def test_a_worker_that_was_dead_already_makes_no_suspects(second_is_reported):
    harness = Harness(prefill=0, decode=1)
    state, _ = harness.submit(), harness.submit("other")
    kill(harness, "d0")
    assert not state.request.isolated_tokens
    kill(harness, "d0", reported=second_is_reported)
    assert bool(state.request.isolated_tokens) == second_is_reported


def test_a_killer_that_gets_on_between_its_kills_runs_alone_for_longer_than_that():
    harness = Harness(prefill=0, decode=1)
    killer, _ = harness.submit(), harness.submit("other")
    while not killer.request.isolated_tokens:
        generate(harness, killer, 20)
        kill(harness, "d0")
    isolate(harness, killer)
    generate(harness, killer, 20)
    kill(harness, "d0")
    assert list(harness.dispatcher.states) == ["other"] and killer.migrations == 8


def test_losses_that_isolation_never_explains_are_bounded_too():
    harness = Harness(prefill=0, decode=1)
    state, _ = harness.submit(), harness.submit("other")
    for _ in range(40):
        kill(harness, "d0")
    assert len(harness.errors) == 2 and state.migrations == 32
