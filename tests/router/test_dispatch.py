import pytest

from kvrelay.core.errors import OverloadedError, UnavailableError
from kvrelay.core.protocol import wire
from tests.router.harness import Harness


def test_a_lost_workers_request_continues_elsewhere_and_its_late_tokens_are_dropped():
    harness = Harness()
    state = harness.submit(prompt=range(40))
    harness.output(first := state.decode_worker, 0, 0, [5, 6], report=wire.Report(0, 0))
    harness.set_state(first, "lost")
    second, submit = harness.sent[-1]
    assert second != first and (submit.request.output, submit.request.attempt) == ([5, 6], 1)
    harness.output(first, 0, 2, [99])
    harness.output(second, 1, 1, [6, 7], "length", wire.Report(32, 0))
    assert (harness.tokens, state.migrations, state.report.cached_tokens) == ([5, 6, 7], 1, 0)
    fleet = harness.dispatcher.fleet
    assert not any(worker.requests or worker.backlog_tokens for worker in fleet.workers.values())
    assert len(fleet.index) == 0


@pytest.mark.parametrize("finish", [None, "length"])
def test_a_redirected_request_goes_on_from_its_new_output_even_if_its_worker_had_finished(finish):
    harness = Harness(prefill=0, decode=1)
    state, dispatcher = harness.submit(), harness.dispatcher
    keep, state.on_tokens = state.on_tokens, lambda *_: dispatcher.redirect(state, [5, 8], state.request.params)
    harness.output("d0", 0, 0, [5, 6, 7], finish, wire.Report(0, 0))
    request, state.on_tokens = harness.sent[-1][1].request, keep
    assert (request.output, request.attempt, state.migrations) == ([5, 8], 1, 0)
    harness.output("d0", 0, 3, [99])
    harness.output("d0", 1, 2, [9], "stop", wire.Report(0, 0))
    assert (harness.tokens, dispatcher.states, dispatcher.fleet.workers["d0"].requests) == ([9], {}, 0)


def test_work_that_was_cached_before_a_move_in_mid_prompt_is_no_hit():
    harness = Harness()
    harness.cache("p0", range(16))
    state = harness.submit(prompt=range(99))
    harness.dispatcher.disconnected(state.decode_worker)
    harness.output(state.decode_worker, 1, 0, [5], report=wire.Report(64, 0))
    assert state.report.cached_tokens == 16


def test_a_gap_in_the_tokens_is_never_passed_on_and_the_tries_are_bounded():
    harness = Harness(decode=1)
    harness.submit()
    for attempt in range(3):
        harness.output("d0", attempt, 1, [6])
    assert harness.tokens == [] and "last of 3 tries" in str(harness.errors[0])


@pytest.mark.parametrize(("progress", "tries"), [(1, 3), (20, 8)])
def test_a_request_that_gets_on_between_losses_has_more_tries(progress, tries):
    harness = Harness(prefill=0, decode=10)
    state = harness.submit()
    while not harness.errors:
        harness.output(state.decode_worker, state.request.attempt, len(state.output), [1] * progress)
        harness.dispatcher.disconnected(state.decode_worker)
    assert f"last of {tries} tries" in str(harness.errors[0])


def test_a_drain_takes_no_new_requests_and_costs_no_try():
    harness = Harness(prefill=0, decode=12)
    state = harness.submit()
    for index in range(10):
        harness.status(worker := state.decode_worker, draining=True)
        assert state.decode_worker == worker != harness.submit(str(index)).decode_worker
        harness.dispatcher.disconnected(worker)
    assert (state.migrations, harness.errors) == (10, [])


def test_either_pool_serves_alone():
    harness = Harness(decode=1)
    harness.set_state("d0", "lost")
    assert harness.route([1]) == ("p0", None)
    harness = Harness(decode=1)
    state = harness.submit()
    harness.set_state("p0", "lost")
    assert (harness.sent[-1][0], harness.sent[-1][1].prefill, state.migrations) == ("d0", None, 1)


def test_with_no_worker_left_requests_get_an_error():
    harness = Harness(decode=1)
    harness.submit()
    harness.wait(11)
    with pytest.raises(UnavailableError):
        harness.submit("next")
    harness.wait(10)
    assert [error.status for error in harness.errors] == [503]


@pytest.mark.parametrize("restart_s", [59, 60])
def test_a_request_waits_a_while_for_a_worker_that_is_restarting(restart_s):
    harness = Harness(prefill=0, decode=1)
    state = harness.submit()
    harness.set_state("d0", "starting")
    harness.wait(restart_s)
    harness.set_state("d0", "ready", address="new")
    harness.wait(0, heard=["d0"])
    assert (state.route is not None, len(harness.errors)) == ((True, 0) if restart_s < 60 else (False, 1))


def test_a_workers_list_of_requests_shows_up_lost_messages():
    harness = Harness(prefill=0, decode=1)
    state = harness.submit()
    for _ in range(3):  # A long queue is no loss.
        harness.dispatcher.receive("d0", wire.Progress([(("r", 0), 0), (("cancelled", 0), 7)]))
        harness.wait(9, heard=["d0"])
    assert (state.migrations, harness.sent[-1]) == (0, ("d0", wire.Cancel(("cancelled", 0))))
    harness.wait(2, heard=["d0"])
    assert state.migrations == 1
    harness.dispatcher.receive("d0", wire.Progress([(("r", 1), 1)]))
    assert state.migrations == 2


def test_the_queue_is_bounded_and_has_room_again_at_a_first_token():
    harness = Harness(max_queued_requests=2)
    state, _ = harness.submit(), harness.submit("other")
    with pytest.raises(OverloadedError):
        harness.dispatcher.check_room()
    harness.output(state.decode_worker, 0, 0, [5], report=wire.Report(0, 0))
    harness.dispatcher.check_room()


def test_many_choices_fill_the_queue_only_for_other_requests_with_several():
    harness, group = Harness(max_queued_requests=2), []
    for index in range(128):
        harness.submit(str(index), group=group)
    with pytest.raises(OverloadedError):
        harness.dispatcher.check_room(2)
    harness.dispatcher.check_room()
    harness.submit("small")
    with pytest.raises(OverloadedError):
        harness.dispatcher.check_room()


def test_a_paused_request_holds_no_worker_and_resumes_where_it_was():
    harness = Harness(decode=1)
    state = harness.submit()
    harness.output("d0", 0, 0, [5])
    harness.dispatcher.pause(state)
    harness.output("d0", 0, 1, [6])
    harness.wait(100, heard=["d0"])
    assert harness.sent[-1] == ("d0", wire.Cancel(("r", 0)))
    harness.dispatcher.resume(state)
    assert (harness.sent[-1][1].request.output, harness.tokens, state.migrations) == ([5], [5], 0)


def test_a_one_token_prompt_keeps_its_empty_scores_through_later_reports():
    harness = Harness(decode=1)
    state = harness.submit()
    first = wire.Output(("r", 0), 0, [wire.Token(5)], report=wire.Report(0, 0), prompt_scores=[])
    harness.dispatcher.receive("d0", wire.Outputs([first]))
    harness.output("d0", 0, 1, [], report=wire.Report(0, 0))
    assert state.prompt_scores == []


def test_a_frozen_worker_costs_a_request_one_try():
    harness = Harness(prefill=0, decode=1)
    state = harness.submit()
    harness.wait(0.9, heard=["d0"])
    harness.wait(9.5)
    assert state.migrations == 0
    harness.wait(1)
    assert state.migrations == 1


def first_token(harness, state, finish=None):
    output = wire.Output(state.request.key, 0, [wire.Token(5)], finish, wire.Report(0, 0))
    harness.dispatcher.receive(state.decode_worker, wire.Outputs([output]))


def test_a_batch_of_long_prompts_is_sent_a_second_of_work_at_a_time():
    harness, group = Harness(decode=1), []
    for index in range(12):
        harness.submit(str(index), [index] * 7900, group=group)
    harness.submit("another client's")
    assert [submit.request.id for _, submit in harness.sent] == [*"01234", "another client's"]
    for state in group:
        assert sum(other.route is not None and not other.output for other in group) <= 5
        first_token(harness, state)
    assert harness.tokens == [5] * 12


def test_held_choices_follow_their_leader_after_it_has_ended_and_survive_a_pause():
    harness, group = Harness(prefill=0, decode=2, router="round-robin"), []
    first_choice = harness.submit("0", [1] * 50_000, group=group)
    further = [harness.submit(str(index), [1] * 50_000, beside=first_choice, group=group) for index in range(1, 9)]
    assert len(harness.sent) == 5
    first_token(harness, first_choice, "length")
    for action in (harness.dispatcher.pause, harness.dispatcher.resume):
        for state in further:
            action(state)
    assert [state.route is not None for state in further] == [True] * 5 + [False] * 3
    for state in further:
        first_token(harness, state, "length")
    assert further[-1].decode_worker == first_choice.decode_worker and not harness.dispatcher.states


def test_cancelling_a_batch_sends_none_of_its_held_prompts():
    harness, group = Harness(decode=1), []
    for index in range(3):
        harness.submit(str(index), [index] * 50_000, group=group)
    for state in group:
        harness.dispatcher.cancel(state)
    assert [type(message) for _, message in harness.sent] == [wire.Submit, wire.Cancel]


@pytest.mark.parametrize("has_survivor", [True, False])
def test_workers_that_die_together_do_not_use_up_a_requests_tries(has_survivor):
    harness = Harness(prefill=0, decode=4 + has_survivor)
    for index in range(4 + has_survivor):
        harness.status(f"d{index}", running=index)  # The order in which the router will choose them.
    state = harness.submit()
    harness.now += 0.1
    for index in range(4):  # Each break is seen in its turn, while the others still pass for alive.
        harness.dispatcher.disconnected(f"d{index}")
    if not has_survivor:
        harness.set_state("d0", "ready", address="new")
    harness.wait(0.2, heard=[worker := "d4" if has_survivor else "d0"])
    assert harness.errors == [] and state.route.decode.member.id == worker


def test_requests_move_in_the_order_of_service_and_take_their_age_along():
    harness, group = Harness(prefill=0, decode=1), []
    for name in "ab":
        harness.submit(name, group=group)
        harness.now += 1
    harness.submit("later")
    harness.set_state("d0", "ready", address="new")
    harness.wait(3, heard=["d0"])
    assert [(submit.request.id, submit.request.order) for _, submit in harness.sent[-3:]] == [
        ("a", wire.Order("a", 0, 5)),
        ("later", wire.Order("", 0, 3)),
        ("b", wire.Order("a", 1, 5)),
    ]


@pytest.mark.parametrize("waited_for_kv", [True, False])
def test_a_first_token_that_waited_for_its_kv_no_longer_needs_the_prefill_worker(waited_for_kv):
    harness = Harness()
    state = harness.submit(prompt=range(40))
    harness.output(state.decode_worker, 0, 0, [5], report=wire.Report(0, 0, "p0", waited_for_kv=waited_for_kv))
    harness.set_state("p0", "lost")
    assert state.migrations == (0 if waited_for_kv else 1)
