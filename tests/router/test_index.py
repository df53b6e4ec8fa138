import random
import tracemalloc
from itertools import chain, takewhile

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvrelay.core.protocol import wire
from kvrelay.router.index import PrefixIndex
from tests.router.harness import Harness, names_of

HASHES = [bytes([0, n % 2]) + random.Random(n).randbytes(14) for n in range(5)]  # They share two buckets.
SOME = st.lists(st.sampled_from(HASHES), unique=True)
OPERATIONS = st.sampled_from(["store", "store", "remove", "clear", "sweep", "book", "unbook"])


@given(st.lists(st.tuples(OPERATIONS, st.integers(0, 2), st.sampled_from(wire.TIERS), SOME)))
def test_the_index_equals_a_set_for_each_tier_of_each_worker(operations):
    index, stored, booked = PrefixIndex(), [[set(), set(), set()] for _ in range(3)], [[], [], []]
    assert [index.add_slot() for _ in stored] == [0, 1, 2]
    for operation, slot, tier, block_hashes in operations:
        if operation == "store":
            index.update(slot, block_hashes, [], tier)
            stored[slot][tier] |= {*block_hashes}
        elif operation == "remove":
            index.update(slot, [], block_hashes, tier)
            stored[slot][tier] -= {*block_hashes}
        elif operation == "clear":
            index.clear(slot)
            stored[slot] = [set(), set(), set()]
        elif operation == "sweep":
            index._next_bucket = 0
            index.sweep()
            assert sum(map(len, index._buckets[:2])) == 12 * len(index)
        elif operation == "book":
            index.book(slot, block_hashes)
            booked[slot].append(block_hashes)
        elif booked[slot]:
            index.unbook(slot, booked[slot].pop(0))
        match = index.match(HASHES)
        for at, (device, host, disk) in enumerate(stored):
            ready = device.union(*booked[at])
            prefix = set(takewhile((ready | host | disk).__contains__, HASHES))
            assert match.depths[at] == len(prefix)
            assert match.stored[at] == len(list(takewhile((device | host | disk).__contains__, HASHES)))
            assert match.lower.get(at, [0, 0]) == [len(prefix & host - ready), len(prefix - host - ready)]
        assert len(index) == len(set().union(*chain(*stored)))


def test_a_block_takes_under_60_bytes_and_a_worker_that_leaves_gives_them_back():
    rng, count = random.Random(0), 7168
    pools = [[rng.randbytes(16) for _ in range(count)] for _ in range(8)]
    tracemalloc.start()
    try:
        index = PrefixIndex()
        empty = tracemalloc.get_traced_memory()[0]
        for pool in pools:
            index.update(slot := index.add_slot(), pool, [])
            index.update(slot, pool, [], wire.HOST)
        full = tracemalloc.get_traced_memory()[0]
        for slot in range(8):
            index.remove_slot(slot)
        for _ in range(128):
            index.sweep()
        left = tracemalloc.get_traced_memory()[0] - empty
    finally:
        tracemalloc.stop()
    assert full / (8 * count) < 60 and left < (full - empty) / 50


@pytest.mark.parametrize("gap", [wire.CacheEvents(3, [], []), wire.Status(total_blocks=9, event_number=2)])
def test_a_gap_in_the_events_is_mended_by_a_snapshot(gap):
    harness = Harness(prefill=0, decode=1)
    index, old, new = harness.dispatcher.fleet.index, names_of(range(32)), names_of(range(1, 33))
    harness.cache("d0", range(32))
    harness.dispatcher.receive("d0", wire.CacheEvents(1, [], old))  # A repeated number changes nothing.
    assert index.match(old).depths == [2] and not harness.greetings[-1][1].snapshot
    harness.dispatcher.receive("d0", gap)
    assert harness.greetings[-1] == ("d0", wire.Subscribe(cache_events=True, snapshot=True))
    harness.dispatcher.receive("d0", wire.CacheEvents(3, new[:1], [], snapshot=True))
    harness.dispatcher.receive("d0", wire.CacheEvents(4, new[1:], []))
    assert (index.match(old).depths, index.match(new).depths) == ([0], [2])


def test_a_restarted_worker_has_an_empty_cache():
    harness = Harness(prefill=0)
    harness.cache("d0", range(32))
    harness.submit(prompt=range(64))
    harness.set_state("d0", "ready", address="new")
    fleet = harness.dispatcher.fleet
    depths = fleet.index.match(names_of(range(64))).depths
    assert [depths[fleet.workers[name].slot] for name in ("d0", "d1")] == [0, 4]
