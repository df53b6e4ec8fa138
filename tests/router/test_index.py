from itertools import takewhile

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvrelay.core.protocol import wire
from kvrelay.router.index import PrefixIndex
from tests.router.harness import Harness, names_of

HASHES = [bytes([n]) for n in range(5)]
SOME = st.lists(st.sampled_from(HASHES), unique=True)


@given(st.lists(st.tuples(st.sampled_from(["store", "remove", "replace", "book", "unbook"]), st.integers(0, 2), SOME)))
def test_the_index_equals_a_set_for_each_worker(operations):
    index, stored, booked = PrefixIndex(), [set(), set(), set()], [[], [], []]
    assert [index.add_slot() for _ in stored] == [0, 1, 2]
    for operation, slot, block_hashes in operations:
        if operation == "store":
            index.update(slot, block_hashes, [])
            stored[slot] |= {*block_hashes}
        elif operation == "remove":
            index.update(slot, [], block_hashes)
            stored[slot] -= {*block_hashes}
        elif operation == "replace":
            index.replace(slot, block_hashes)
            stored[slot] = {*block_hashes}
        elif operation == "book":
            index.book(slot, block_hashes)
            booked[slot].append(block_hashes)
        elif booked[slot]:
            index.unbook(slot, booked[slot].pop(0))
        held = [ours.union(*promised) for ours, promised in zip(stored, booked, strict=True)]
        assert index.match(HASHES) == [len(list(takewhile(has.__contains__, HASHES))) for has in held]
        assert len(index) == len(set().union(*held))


@pytest.mark.parametrize("gap", [wire.CacheEvents(3, [], []), wire.Status(total_blocks=9, event_number=2)])
def test_a_gap_in_the_events_is_mended_by_a_snapshot(gap):
    harness = Harness(prefill=0, decode=1)
    index, old, new = harness.dispatcher.fleet.index, names_of(range(32)), names_of(range(1, 33))
    harness.cache("d0", range(32))
    harness.dispatcher.receive("d0", wire.CacheEvents(1, [], old))  # A repeated number changes nothing.
    assert index.match(old) == [2] and not harness.greetings[-1][1].snapshot
    harness.dispatcher.receive("d0", gap)
    assert harness.greetings[-1] == ("d0", wire.Subscribe(cache_events=True, snapshot=True))
    harness.dispatcher.receive("d0", wire.CacheEvents(3, new[:1], [], snapshot=True))
    harness.dispatcher.receive("d0", wire.CacheEvents(4, new[1:], []))
    assert (index.match(old), index.match(new)) == ([0], [2])


def test_a_restarted_worker_has_an_empty_cache():
    harness = Harness(prefill=0)
    harness.cache("d0", range(32))
    harness.submit(prompt=range(64))
    harness.set_state("d0", "ready", address="new")
    fleet = harness.dispatcher.fleet
    depths = fleet.index.match(names_of(range(64)))
    assert [depths[fleet.workers[name].slot] for name in ("d0", "d1")] == [0, 4]
