"""Streams that leave a draining worker, and queued requests that go where there is room."""

import pytest

from kvrelay.core.protocol import wire
from tests.router.harness import Harness

PULLS = {"pulls": wire.PullStatus()}
FULL = {"running": 256, "waiting": 4}


def streaming(**status):
    """The request `r` streams from d0."""
    harness = Harness(prefill=0)
    harness.status("d0", **status)
    harness.status("d1", **FULL | status)
    state = harness.submit(prompt=range(100))
    harness.output("d0", 0, 0, [7, 8], report=wire.Report(32, 1.0, fetched=wire.Fetched(host=16)))
    harness.sent.clear()
    return harness, state


def test_a_stream_is_handed_over_once_another_worker_has_room_and_the_old_one_is_told_when_that_is_done():
    harness, state = streaming(**PULLS)
    harness.status("d0", draining=True, **PULLS)
    harness.wait(0.2)
    assert not harness.sent
    harness.status("d1", **PULLS)
    harness.wait(0.2)
    told, (heir, submit) = harness.sent
    assert told == ("d0", wire.HandOver(("r", 0))) and heir == "d1"
    assert (submit.request.output, submit.plan.donor.id, submit.plan.tokens, submit.prefill) == ([7, 8], "d0", 96, None)
    harness.output("d0", 0, 2, [5])
    harness.output("d1", 1, 2, [9], report=wire.Report(96, 1.0, fetched=wire.Fetched(peer=96)))
    assert harness.tokens == [7, 8, 9] and harness.sent[2:] == [("d0", wire.HandedOver(("r", 0)))]
    assert (state.report.cached_tokens, state.report.fetched) == (32, wire.Fetched(host=16))
    counts = harness.dispatcher.counts
    assert (state.migrations, state.losses.lengths, counts.hand_overs, counts.migrations) == (1, [], 1, 0)


def test_a_stream_stays_on_a_draining_worker_that_cannot_give_its_kv():
    harness, _ = streaming()
    harness.status("d0", draining=True)
    harness.status("d1")
    harness.wait(0.2)
    assert not harness.sent


def queue_on(harness, worker, count, foreign=0):
    states = [harness.submit(f"r{index}", range(index * 4000, (index + 1) * 4000)) for index in range(count)]
    assert all(worker in (state.decode_worker, state.route.computer.id) for state in states)
    return states, lambda: harness.dispatcher.receive(
        worker, wire.Queued([*[("other", 0)] * foreign, *(s.request.key for s in states)])
    )


def test_long_streams_leave_a_few_at_a_time_and_stay_if_the_link_is_slower_than_computing():
    harness = Harness(prefill=0)
    harness.status("d1", **FULL | PULLS)
    for index in range(5):
        state = harness.submit(f"r{index}", range(index, index + 8000))
        harness.dispatcher.receive("d0", wire.Outputs([wire.Output(state.request.key, 0, [wire.Token(1)])]))
    harness.status("d0", draining=True, **PULLS)

    def hand_overs(speed):
        harness.status("d1", pulls=wire.PullStatus(near=speed))
        harness.wait(0.2)
        return harness.dispatcher.counts.hand_overs

    assert [hand_overs(it) for it in (wire.Sample(16_000, 2), wire.Sample(), wire.Sample(16_000, 0.01))] == [0, 2, 5]


def test_a_prompt_that_leaves_a_draining_worker_pulls_what_that_has_and_is_booked_with_the_rest():
    harness = Harness(prefill=0)
    harness.cache("d0", range(4000))
    state = harness.submit(prompt=range(9000))
    harness.status("d1", **PULLS)
    harness.status("d0", draining=True, **PULLS)
    harness.wait(0.2)
    assert (state.decode_worker, state.route.plan.donor.id, state.route.decode.backlog_tokens) == ("d1", "d0", 5000)
    assert ("d0", wire.HandOver(("r", 0))) in harness.sent and not state.migrations


@pytest.mark.parametrize("foreign", [0, 2])
def test_queued_requests_move_to_a_worker_that_joins_as_far_as_it_has_room(foreign):
    harness = Harness(prefill=0)
    harness.set_state("d1", "starting")
    harness.status("d0", **FULL)
    states, announce = queue_on(harness, "d0", 4, foreign)
    harness.wait(5, heard=["d1"])
    announce()
    assert not harness.dispatcher.counts.queue_moves
    harness.set_state("d1", "ready")
    harness.status("d1", max_running=3)
    announce()
    assert [state.decode_worker for state in states] == ["d1"] * (3 - foreign) + ["d0"] * (1 + foreign)
    assert ("d0", wire.Cancel(("r0", 0))) in harness.sent and not any(state.migrations for state in states)
    assert harness.sent[-1][1].request.order.age_s == 5, "it keeps its place in the order of service"


@pytest.mark.parametrize(("waited_s", "backlog", "moves"), [(0.4, 0, 0), (1, 40_000, 0), (1, 10_000, 3), (9, 0, 4)])
def test_a_prompt_moves_to_a_prefill_worker_that_would_begin_it_in_half_the_time(waited_s, backlog, moves):
    harness = Harness(prefill=2, decode=1)
    harness.status("p1", backlog_tokens=10**7)
    states, announce = queue_on(harness, "p0", 4)
    harness.wait(waited_s)
    harness.status("p1", backlog_tokens=backlog)
    announce()
    assert [state.route.prefill.id for state in states] == ["p1"] * moves + ["p0"] * (4 - moves)


def test_a_draining_workers_queue_moves_at_once_under_any_router():
    harness = Harness(prefill=0, router="round-robin")
    harness.set_state("d1", "starting")
    states, announce = queue_on(harness, "d0", 2)
    harness.set_state("d1", "ready")
    harness.wait(5, heard=["d0", "d1"])
    announce()
    assert not harness.dispatcher.counts.queue_moves
    harness.status("d0", draining=True)
    announce()
    assert [state.decode_worker for state in states] == ["d1", "d1"]


def test_a_prompt_that_waits_for_its_prefill_leaves_a_draining_decode_worker():
    harness = Harness()
    harness.status("d1", **FULL)
    states, announce = queue_on(harness, "p0", 2)
    harness.status("d1")
    harness.status("d0", draining=True)
    announce()
    assert [(state.decode_worker, state.route.prefill.id) for state in states] == [("d1", "p0")] * 2
