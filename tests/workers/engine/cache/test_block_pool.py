from hypothesis import given
from hypothesis import strategies as st

from kvrelay.workers.engine.cache.block_pool import BlockPool


def cache(pool, *block_hashes):
    blocks = pool.allocate(len(block_hashes))
    for block, block_hash in zip(blocks, block_hashes, strict=True):
        pool.cache_full_block(block, block_hash)
    pool.release(blocks)
    return blocks


def test_the_least_recently_used_prefix_is_evicted_from_its_tail():
    pool = BlockPool(4)
    a, b = cache(pool, b"a0", b"a1"), cache(pool, b"b0", b"b1")
    pool.release(pool.allocate(0, a))
    pool.allocate(1)
    assert pool.match([b"a0", b"a1"]) == a
    assert pool.match([b"b0", b"b1"]) == b[:1]


def test_empty_blocks_are_used_before_cached_ones():
    pool = BlockPool(3)
    kept = cache(pool, b"a")
    pool.allocate(2)
    assert pool.match([b"a"]) == kept


def test_an_allocation_that_would_evict_its_own_prefix_changes_nothing():
    pool = BlockPool(3)
    prefix = cache(pool, b"a", b"b")
    assert pool.allocate(2, prefix) is None
    assert (pool.num_pinned, pool.num_cached) == (0, 2)


@given(st.lists(st.tuples(st.sampled_from(["store", "take", "events", "join"]), st.integers(0, 9)), max_size=60))
def test_a_snapshot_and_the_later_events_rebuild_the_cache(actions):
    pool, mirror, number = BlockPool(4), set(), 0
    for action, value in [*actions, ("events", 0)]:
        if action == "store":
            cache(pool, bytes([value]))
        elif action == "take":
            pool.release(pool.allocate(value % 4))
        elif action == "join":
            snapshot = pool.changes.snapshot(pool.keys())
            mirror, number = set(snapshot.stored), snapshot.number
        elif events := pool.changes.take_events():
            assert events.number == (number := number + 1)
            assert mirror >= set(events.removed) and not mirror & set(events.stored)
            mirror = (mirror | set(events.stored)) - set(events.removed)
        pool.check()
    assert mirror == {bytes([value]) for value in range(10) if pool.match([bytes([value])])}
