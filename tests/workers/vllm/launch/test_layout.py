from itertools import product

import pytest

from kvrelay.workers.vllm.launch.layout import divide


@pytest.mark.parametrize(
    ("hosts", "replica_size", "parts"),
    [
        ("aaaa", 2, [[0, 1, 2, 3]]),
        ("aabb", 4, [[0, 1], [2, 3]]),
        ("baab", 2, [[0, 3], [1, 2]]),
        ("aaaabb", 2, [[0, 1], [2, 3], [4, 5]]),
        ("aaab", 4, [[0], [1], [2], [3]]),
        ("aaabbb", 2, [[0], [1], [2], [3], [4], [5]]),
    ],
)
def test_the_parts_are_as_large_as_the_machines_allow(hosts, replica_size, parts):
    assert divide(hosts, replica_size) == parts


def test_every_placement_gives_nodes_that_vllm_takes():
    for count in (1, 2, 3, 4, 6):
        for hosts, replica_size in product(product("abc", repeat=count), range(1, count + 1)):
            if count % replica_size == 0:
                parts = divide(hosts, replica_size)
                (size,) = set(map(len, parts))
                assert size % replica_size == 0 or replica_size % size == 0
                assert sorted(rank for part in parts for rank in part) == list(range(count)) and parts[0][0] == 0
                assert all(len({hosts[rank] for rank in part}) == 1 for part in parts)
