"""Reads between groups of ranks that split the KV heads differently."""

import queue
import sys
from contextlib import ExitStack

import pytest
import torch

from kvrelay.kvtransfer.handoff import Read
from kvrelay.kvtransfer.open_transport import open_transport
from kvrelay.kvtransfer.sharded import HeadSplit, ShardedTransport
from kvrelay.workers.tensors.shard import Shard

NAMES = ["nixl", "tcp"] if sys.platform == "linux" else ["tcp"]


def heads_of(size, total):
    return [Shard(rank, size).kv_heads(total)[:2] for rank in range(size)]


class Recorder:
    """A rank's transport, whose reads the test ends."""

    name = "recorder"

    def __init__(self, endpoint):
        self.endpoint, self.reads, self.forgotten = endpoint, [], []
        self.forget = self.forgotten.append

    def read(self, read, ended):
        self.reads.append((read, ended))


def recorded(size, total, head_bytes=8, draft=(0, 0)):
    ranks = [Recorder(b"%d" % rank) for rank in range(size)]
    return ShardedTransport(ranks, [HeadSplit(head_bytes, heads_of(size, total))], draft), ranks


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(("total", "theirs", "ours"), [(6, 2, 3), (2, 1, 4), (2, 4, 1)])
def test_each_rank_gets_its_own_heads_and_nothing_else_changes(name, total, theirs, ours):
    whole, remote, local = torch.randn(8, total, 50), [7, 2, 3], [0, 4, 5]
    with ExitStack() as stack:

        def group(content, size):
            pools = [content[:, first:end].clone() for first, end in heads_of(size, total)]
            ranks = [open_transport(name, pool, "127.0.0.1", b"secret", 10) for pool in pools]
            stack.callback((transport := ShardedTransport(ranks, [HeadSplit(200, heads_of(size, total))])).close)
            return transport, pools

        (source, _), (target, pools) = group(whole, theirs), group(expected := torch.zeros_like(whole), ours)
        target.read(Read(0, source.endpoint, remote, local), (ended := queue.Queue()).put)
        assert ended.get(timeout=30) is None
    expected[local] = whole[remote]
    for pool, (first, end) in zip(pools, heads_of(ours, total), strict=True):
        assert torch.equal(pool, expected[:, first:end])


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(("theirs", "ours", "gap"), [(1, 1, 0), (1, 2, 0), (2, 1, 0), (2, 2, 0), (4, 2, 0), (1, 1, 6)])
def test_a_draft_models_kv_goes_between_the_first_ranks_with_the_first_group(name, theirs, ours, gap):
    """Two heads of 50 numbers, then a gap, and on the first rank 30 numbers of the draft model's."""
    with ExitStack() as stack:

        def group(heads, draft, size):
            parts = [(heads[:, first:end].flatten(1), torch.zeros(8, gap)) for first, end in heads_of(size, 2)]
            pools = [torch.cat([*own, draft[:, : 0 if rank else None]], 1) for rank, own in enumerate(parts)]
            return pools, (4 * (pools[0].shape[1] - 30), 4 * 30)

        def transport(pools, place):
            ranks = [open_transport(name, pool, "127.0.0.1", b"secret", 10) for pool in pools]
            stack.callback((it := ShardedTransport(ranks, [HeadSplit(200, heads_of(len(pools), 2))] * 2, place)).close)
            return it

        heads, draft, ended = torch.randn(8, 2, 50), torch.randn(8, 30), queue.Queue()
        our_heads, our_draft = torch.zeros_like(heads), torch.zeros_like(draft)
        pools, place = group(our_heads, our_draft, ours)
        source, target = transport(*group(heads, draft, theirs)), transport(pools, place)
        target.read(Read(0, source.endpoint, [7, 2], [0, 4]), ended.put)
        target.read(Read(1, source.endpoint, [3], [5], group=1), ended.put)
        assert [ended.get(timeout=30), ended.get(timeout=30)] == [None, None]
    our_heads[[0, 4, 5]], our_draft[[0, 4]] = heads[[7, 2, 3]], draft[[7, 2]]
    assert all(map(torch.equal, pools, group(our_heads, our_draft, ours)[0]))


def test_between_equal_workers_a_draft_model_adds_no_read():
    (target, ranks), source = (recorded(2, 4, draft=(16, 24)) for _ in range(2))
    target.read(Read(0, source[0].endpoint, [1], [2]), None)
    assert [[read.part for read, _ in rank.reads] for rank in ranks] == [[(0, 0, 40)], [(0, 0, 16)]]


def test_a_read_ends_only_when_every_part_has_even_if_one_fails():
    (target, ranks), results = recorded(2, 4), []
    target.read(Read(0, recorded(4, 4)[0].endpoint, [1], [2]), results.append)
    first, *others, last = (ended for rank in ranks for _, ended in rank.reads)
    first("broke")
    for ended in others:
        ended(None)
    assert len(others) == 2 and not results
    last(None)
    assert results == ["broke"]


def test_the_copies_of_a_replicated_head_share_the_reads_and_are_all_forgotten():
    (target, ranks), source = recorded(4, 2), recorded(4, 2)[0]
    target.read(Read(0, source.endpoint, [1], [2]), None)
    target.forget(source.endpoint)
    sources = [[read.endpoint for read, _ in rank.reads] for rank in ranks]
    assert sources == [rank.forgotten for rank in ranks] == [[b"0"], [b"1"], [b"2"], [b"3"]]


@pytest.mark.parametrize(
    "endpoint", [b"nonsense", *(recorded(2, *shape)[0].endpoint for shape in [(2,), (4, 16), (4, 8, (16, 24))])]
)
def test_a_pool_of_another_shape_is_not_read(endpoint):
    (target, ranks), results = recorded(2, 4), []
    target.read(Read(0, endpoint, [1], [2]), results.append)
    target.forget(endpoint)
    assert "cannot be read" in results[0] and not any(rank.reads for rank in ranks)
