import random
from collections import Counter

import pytest

from kvrelay.core import wire
from kvrelay.core.errors import UnavailableError
from kvrelay.router.dispatch import Dispatcher


class Harness:
    def __init__(self, prefill=1, decode=2, disaggregate=True):
        self.now, self.sent, self.tokens, self.errors = 0.0, [], [], []
        self.dispatcher = Dispatcher(
            lambda *sent: self.sent.append(sent), lambda: self.now, 10, disaggregate=disaggregate, rng=random.Random(0)
        )
        self.members = [wire.Member(f"p{i}", "prefill", "ready") for i in range(prefill)]
        self.members += [wire.Member(f"d{i}", "decode", "ready") for i in range(decode)]
        self.dispatcher.set_members(self.members)
        for member in self.members:
            self.dispatcher.receive(member.id, wire.Status())

    def submit(self, name="r"):
        request = wire.Request(name, [1], wire.SamplingParams(9))
        return self.dispatcher.submit(request, lambda new, _: self.tokens.extend(t.id for t in new), self.errors.append)

    def output(self, worker, attempt, position, ids, finish=None):
        output = wire.Output(("r", attempt), position, [wire.Token(i) for i in ids], finish)
        self.dispatcher.receive(worker, wire.Outputs([output]))

    def lose(self, worker):
        next(member for member in self.members if member.id == worker).state = "lost"
        self.dispatcher.set_members(self.members)


def test_a_burst_spreads_evenly_before_any_status_arrives():
    harness = Harness(prefill=2, decode=3)
    for index in range(12):
        harness.submit(str(index))
    assert Counter(worker for worker, _ in harness.sent) == {"d0": 4, "d1": 4, "d2": 4}
    assert Counter(submit.prefill.id for _, submit in harness.sent) == {"p0": 6, "p1": 6}


def test_other_frontends_load_counts():
    harness = Harness()
    harness.dispatcher.receive("d0", wire.Status(running=2, waiting=1))
    assert [harness.submit(str(index)).decode.member.id for index in range(3)] == ["d1"] * 3


@pytest.mark.parametrize("options", [{"disaggregate": False}, {"prefill": 0}])
def test_without_a_prefill_worker_decode_computes_the_prompt(options):
    harness = Harness(**options)
    harness.submit()
    assert harness.sent[0][1].prefill is None


def test_a_lost_workers_request_continues_elsewhere_and_its_late_tokens_are_dropped():
    harness = Harness()
    first = harness.submit().decode.member.id
    harness.output(first, 0, 0, [5, 6])
    harness.lose(first)
    second, submit = harness.sent[-1]
    assert second != first and (submit.request.output, submit.request.attempt) == ([5, 6], 1)
    harness.output(first, 0, 2, [99])
    harness.output(second, 1, 1, [6, 7], "length")
    assert harness.tokens == [5, 6, 7]
    assert not any(worker.booked for worker in harness.dispatcher.workers.values())


def test_a_gap_in_the_tokens_is_never_passed_on_and_the_tries_are_bounded():
    harness = Harness(decode=1)
    harness.submit()
    for attempt in range(3):
        harness.output("d0", attempt, 1, [6])
    assert harness.tokens == [] and "last of 3 tries" in str(harness.errors[0])


def test_when_the_last_decode_worker_falls_silent_requests_get_an_error():
    harness = Harness(decode=1)
    harness.submit()
    harness.now = 11
    harness.dispatcher.tick()
    assert [error.status for error in harness.errors] == [503]
    with pytest.raises(UnavailableError):
        harness.submit("next")
