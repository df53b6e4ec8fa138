"""The number of open requests, against a model of a cluster in virtual time."""

import heapq

import pytest

from kvrelay.cli.batch.concurrency import Concurrency


def simulate(slots, places, seconds, allowed=lambda now: 10**9, run_s=0.5, timed=True):
    """`places` requests run at once, and any beyond `allowed` open ones get a 429. Returns (replies, 429s)."""
    free_at, events, now, replies, refusals = [0.0] * places, [(1.0, "tick", 0)], 0.0, 0, 0
    while now < seconds:
        while slots.has_room:
            is_refused = slots.open - slots.refused >= allowed(now)
            slots.take(1)
            if is_refused:
                slots.begin_refusal()
                refusals += 1
                heapq.heappush(events, (now + 1, "refusal", 0))
            else:
                begins = max(now, free_at[0])
                heapq.heapreplace(free_at, begins + run_s)
                heapq.heappush(events, (begins + run_s, "reply", begins - now))
        now, kind, queue_s = heapq.heappop(events)
        if kind == "tick":
            slots.tick()
            heapq.heappush(events, (now + 1, "tick", 0))
            continue
        if kind == "reply":
            replies += 1
            slots.on_reply({"queue_ms": queue_s * 1000, "decode_ms": run_s * 1000} if timed else None)
        else:
            slots.end_refusal()
        slots.release(1)
    return replies, refusals


@pytest.mark.parametrize("places", [1, 16, 256, 1024])
def test_a_cluster_of_any_size_is_kept_full_with_a_short_queue(places):
    slots, seconds = Concurrency(4096), 200 if places == 1 else 25
    replies, _ = simulate(slots, places, seconds)
    assert replies > 0.9 * places * 2 * seconds
    assert 1.5 * places < slots.limit < 2.5 * places + 40


def test_a_limit_on_open_requests_is_used_in_full_with_few_429s():
    replies, refusals = simulate(Concurrency(4096), 256, 60, allowed=lambda now: 4, run_s=0.05)
    assert replies > 0.95 * 4 * 60 / 0.05
    assert refusals < 60 + 2 * 60


def test_after_a_spell_of_429s_the_limit_returns_before_any_reply():
    slots = Concurrency(4096)
    replies, refusals = simulate(slots, 256, 40, allowed=lambda now: 0 if now < 30 else 10**9, run_s=100)
    assert (replies, slots.open) == (0, 32)
    assert refusals < 64 + 30


@pytest.mark.parametrize(("most", "timed", "limit"), [(10, True, 10), (4096, False, 512)])
def test_the_limit_is_bounded(most, timed, limit):
    simulate(slots := Concurrency(most), 1000, 10, timed=timed)
    assert slots.limit == pytest.approx(limit, abs=1)


def test_large_bodies_are_bounded_by_their_bytes():
    slots = Concurrency(4096)
    while slots.has_room:
        slots.take(30 * 2**20)
    assert slots.open == 5
