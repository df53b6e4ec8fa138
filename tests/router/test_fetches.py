"""What the router makes of tiers and of peers that can be pulled from."""

import random

import pytest

from kvrelay.core.protocol import wire
from tests.router.harness import Harness, names_of

PROMPT = range(4001)
FAST, SLOW = wire.Sample(10**6, 1), wire.Sample(10**6, 100)  # Computing would take 25 s.


def tier(speed):
    return wire.TierStatus(10**6, 0, speed, wire.Transfers(), wire.Transfers())


def cluster(prefill=0, decode=3, nodes="aab", **statuses):
    harness = Harness(prefill, decode)
    for member, node in zip(harness.members, nodes, strict=False):
        member.node = node
        harness.status(member.id, **{"pulls": wire.PullStatus()} | statuses.get(member.id, {}))
    harness.dispatcher.tick()
    return harness


def store(harness, worker, tier, prompt=PROMPT):
    tiers = [(names_of(prompt) if it == tier else [], []) for it in wire.TIERS]
    harness.dispatcher.receive(worker, wire.CacheEvents(1, *tiers[0], lower=tiers[1:]))


def way(harness, prompt=PROMPT):
    route = harness.submit(prompt=prompt).route
    assert harness.sent[-1][1].plan == route.plan
    return route.computer.id, route.plan.donor and route.plan.donor.id, route.plan.tokens


def test_of_workers_that_hold_a_prefix_the_one_with_the_faster_tier_gets_it():
    tiers = {"host": tier(FAST), "disk": tier(wire.Sample(10**6, 10))}
    harness = cluster(d0=tiers, d1=tiers)
    store(harness, "d0", wire.DISK)
    store(harness, "d1", wire.HOST)
    assert way(harness) == ("d1", None, 4000)


def test_a_tier_that_is_slower_than_computing_counts_for_nothing():
    harness = cluster(d0={"disk": tier(SLOW), "running": 1})
    store(harness, "d0", wire.DISK)
    worker, donor, tokens = way(harness)
    assert worker != "d0" and (donor, tokens) == (None, 0)


def test_a_fetch_must_beat_the_rate_of_large_steps_and_not_that_of_short_prompts():
    rates = {"prefill": wire.Sample(10**6, 1000), "bulk": wire.Sample(40_000, 1)}
    harness = cluster(d0=rates | {"disk": tier(SLOW)}, d1=rates, d2=rates)
    store(harness, "d0", wire.DISK)
    assert way(harness)[1:] == (None, 0) and harness.sent[-1][1].plan.token_s == 1 / 40_000


def test_a_large_disks_snapshot_is_indexed_in_pieces_and_later_events_wait_for_it():
    harness, rng = cluster(), random.Random(0)
    hashes, index = [rng.randbytes(16) for _ in range(40_000)], harness.dispatcher.fleet.index
    harness.dispatcher.receive("d0", wire.CacheEvents(1, [], [], snapshot=True, lower=[([], []), (hashes, [])]))
    assert 0 < len(index) < 20_000
    harness.dispatcher.receive("d0", wire.CacheEvents(2, [], [], lower=[([], []), ([], hashes[-5:])]))
    harness.wait(0.2)
    assert len(index) == len(hashes) - 5


@pytest.mark.parametrize(("speed", "donor"), [(FAST, "d0"), (SLOW, None)])
def test_a_prefix_is_pulled_from_a_busy_holder_if_that_beats_computing_it(speed, donor):
    pulls = {"pulls": wire.PullStatus(near=speed, far=speed)}
    harness = cluster(d0={"backlog_tokens": 10**6}, d1=pulls, d2=pulls)
    store(harness, "d0", wire.DEVICE)
    assert way(harness)[1:] == (donor, 4000 if donor else 0)


@pytest.mark.parametrize("nodes", ["aba", "abb"])
def test_of_two_donors_the_one_on_the_same_node_gives(nodes):
    busy = {"backlog_tokens": 10**6}
    harness = cluster(nodes=nodes, d0=busy, d1=busy)
    store(harness, "d0", wire.DEVICE)
    store(harness, "d1", wire.DEVICE)
    assert way(harness) == ("d2", f"d{nodes.index(nodes[2])}", 4000) and harness.sent[-1][1].plan.is_near


def test_a_prefill_worker_is_told_to_pull_the_last_reply_from_the_decode_worker():
    harness = cluster(prefill=1, decode=2)
    store(harness, "p0", wire.DEVICE, range(3968))
    store(harness, "d1", wire.DEVICE)
    assert way(harness, range(4100)) == ("p0", "d1", 4000) and harness.sent[-1][0] == "d1"


def test_nothing_is_pulled_that_is_only_on_its_way_or_from_a_worker_that_cannot_give_or_drains():
    busy = {"backlog_tokens": 10**6}
    harness = cluster(decode=4, nodes="aaaa", d0=busy | {"pulls": None}, d1=busy | {"draining": True}, d2=busy)
    store(harness, "d0", wire.DEVICE)
    store(harness, "d1", wire.DEVICE)
    harness.dispatcher.fleet.index.book(harness.dispatcher.fleet.workers["d2"].slot, names_of(PROMPT))
    assert way(harness) == ("d3", None, 0)
