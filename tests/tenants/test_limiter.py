"""Limits across frontends, in virtual time."""

import random
from types import SimpleNamespace

import pytest

from kvrelay.core.errors import RateLimitError
from kvrelay.core.tenants import Tenant
from kvrelay.frontend.rate_limits.limiter import Limiter


class Frontends:
    def __init__(self, count, **limits):
        self.now, self.loses, self.reports = 0.0, lambda: False, 0
        self.tenant, self.limiters = Tenant("t", **limits), {}
        for name in range(count):
            self.start(name)
        self.wait(0)

    def start(self, name):
        self.limiters[name] = Limiter(str(name), lambda report: self._deliver(name, report), lambda: self.now)

    def _deliver(self, sender, report):
        self.reports += 1
        for name, limiter in self.limiters.items():
            if name != sender and not self.loses():
                limiter.receive(report, {"t": self.tenant})

    def wait(self, seconds):
        self.now += seconds
        for limiter in self.limiters.values():
            limiter.tick({"t": self.tenant})

    def open(self, name):
        return self.limiters[name].open(self.limiters[name].account(self.tenant))

    def ask(self, name, prompt=1, output=0):
        """A whole request. Returns its refusal, if any."""
        limiter = self.limiters[name]
        try:
            ticket = self.open(name)
        except RateLimitError as error:
            return error
        try:
            limiter.check_prompt(ticket.account, prompt)
            limiter.charge(ticket, prompt, SimpleNamespace(num_tokens=output))
        except RateLimitError as error:
            return error
        finally:
            limiter.close(ticket)
        return None


@pytest.mark.parametrize("limit", [1, 30, 1000])
def test_a_burst_on_four_frontends_passes_the_limit_by_at_most_1_percent_for_each_other_one(limit):
    cluster, rng = Frontends(4, requests_per_minute=limit), random.Random(limit)
    admitted = sum(cluster.ask(rng.randrange(4)) is None for _ in range(4 * limit))
    assert limit <= admitted <= 1.03 * limit
    assert cluster.reports <= 4 + 101


def test_the_rate_holds_although_half_of_the_reports_are_lost():
    cluster, rng, admitted = Frontends(3, tokens_per_minute=6000), random.Random(0), 0
    cluster.loses = lambda: rng.random() < 0.5
    for _ in range(4 * 600):
        admitted += sum(cluster.ask(rng.randrange(3), 20, 30) is None for _ in range(3))
        cluster.wait(0.25)
    assert 50 * admitted == pytest.approx(6000 * 11, rel=0.01)


def test_a_refusal_says_when_the_request_will_pass():
    cluster = Frontends(2, tokens_per_minute=600)
    assert cluster.ask(0, 500, 400) is None
    refusal = cluster.ask(1, 100)
    assert (refusal.limit, refusal.retry_after_s) == ("tokens-per-minute", 40)
    cluster.wait(39.9)
    assert cluster.ask(1, 100)
    cluster.wait(0.11)
    assert cluster.ask(1, 100) is None
    assert not cluster.ask(0, 601).should_retry


def test_a_long_stream_is_charged_while_it_runs():
    cluster, output = Frontends(2, tokens_per_minute=600), SimpleNamespace(num_tokens=0)
    cluster.limiters[0].charge(cluster.open(0), 1, output)
    output.num_tokens = 700
    cluster.wait(0.25)
    assert cluster.ask(1).limit == "tokens-per-minute"


def test_open_requests_count_everywhere_until_they_end_or_their_frontend_dies():
    cluster = Frontends(2, max_concurrent=2)
    first, _ = cluster.open(0), cluster.open(0)
    cluster.wait(100)
    assert cluster.ask(1).limit == "max-concurrent"
    cluster.limiters[0].close(first)
    cluster.open(1)
    del cluster.limiters[0]
    cluster.wait(2)
    assert cluster.ask(1)
    cluster.wait(2)
    assert cluster.ask(1) is None


def test_a_new_frontend_brings_no_new_allowance_and_counts_nothing_twice():
    cluster = Frontends(2, requests_per_minute=10)
    for _ in range(10):
        cluster.ask(0)
    cluster.wait(30)
    cluster.start(2)
    cluster.wait(0)
    assert [cluster.ask(2) is None for _ in range(7)] == [True] * 5 + [False] * 2


def test_a_changed_limit_counts_at_once_and_a_new_one_starts_whole():
    cluster = Frontends(2, requests_per_minute=2)
    assert [cluster.ask(0, 500) is None for _ in range(3)] == [True, True, False]
    cluster.tenant = Tenant("t", requests_per_minute=3, tokens_per_minute=600)
    assert [cluster.ask(1, 500) is None for _ in range(2)] == [True, False]
