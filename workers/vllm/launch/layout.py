"""Divides a worker's devices into what vLLM calls nodes: equal parts, each on one machine."""

from collections import defaultdict
from collections.abc import Sequence
from math import gcd


def divide(hosts: Sequence[str], replica_size: int) -> list[list[int]]:
    """Takes each rank's machine, and the devices of one data-parallel rank. Returns each part's ranks, 0 first.

    A part holds whole data-parallel ranks or an equal share of one. Where machines differ, one holds several parts.
    """
    by_host = defaultdict(list)
    for rank, host in enumerate(hosts):
        by_host[host].append(rank)
    size = gcd(*map(len, by_host.values()))
    if size % replica_size:
        size = gcd(size, replica_size)
    return [ranks[start : start + size] for ranks in by_host.values() for start in range(0, len(ranks), size)]
