"""The timed read of a peer's pool, between real workers."""

import sys

import pytest
import torch

from kvrelay.benchmarks.harness.random_model import TINY_LLAMA, write_checkpoint
from kvrelay.core.protocol import wire
from tests.workers.parallel.groups import serving

BLOCKS = 8


@pytest.mark.parametrize(("transfer", "size"), [("tcp", 1), ("nixl" if sys.platform == "linux" else "tcp", 2)])
def test_a_pool_full_of_cache_is_probed_into_and_keeps_all_of_it(tmp_path, transfer, size):
    model = write_checkpoint(tmp_path, TINY_LLAMA)
    flags = {"load_format": "dummy", "transfer": transfer, "kv_blocks": BLOCKS, "block_size": 4}
    with serving(model, 1, size, **flags) as (source, target):
        source.generate([list(range(100, 120))], 1)
        target.generate([list(range(3, 3 + 4 * BLOCKS - 1))], 1)
        loop, pool = target.worker.loop, target.worker.runner.pool.blocks
        books = loop._engine.scheduler.pool
        # A request leaves its last block unnamed.
        target.receive(wire.Status)
        books.cache_full_block((last := books.allocate(1))[0], b"last")
        books.release(last)
        assert books.num_cached == BLOCKS
        before = pool.clone()

        peer = wire.Peer("prefill", source.worker.loop.address)
        assert loop.probe(peer, source.worker.transport.endpoint, BLOCKS).result(60) > 0
        assert books.num_cached == BLOCKS and torch.equal(pool, before)
        with pytest.raises(ConnectionError, match="outside the pool"):
            loop.probe(peer, source.worker.transport.endpoint, BLOCKS + 2).result(60)
