import pytest
import torch

from kvrelay.benchmarks.harness.random_model import TINY_LLAMA, write_checkpoint
from kvrelay.core.checkpoints.checkpoint import Checkpoint
from kvrelay.core.config import ServeConfig
from kvrelay.core.errors import StartupError
from kvrelay.workers.startup.cores import CoreShare
from kvrelay.workers.startup.worker import Worker
from kvrelay.workers.tensors import memory

BLOCK_BYTES = 2 * 2 * 2 * 16 * 32 * 4


@pytest.fixture
def loaded(tmp_path):
    workers = []

    def load(**flags):
        config = ServeConfig(**{"model": "tiny", "load_format": "dummy", "device": "cpu"} | flags)
        worker = Worker(config, Checkpoint.from_folder(write_checkpoint(tmp_path, TINY_LLAMA)))
        workers.append(worker)
        worker.load()
        return worker

    yield load
    for worker in workers:
        worker.close()


def test_the_pool_is_sized_from_free_memory_and_split_between_sharers(loaded, monkeypatch):
    monkeypatch.setattr(memory, "free_bytes", lambda device: 1000 * BLOCK_BYTES)
    worker = loaded()
    assert [worker.size_pool(sharers)[0] for sharers in (1, 2)] == [400, 200]
    assert worker.size_pool(2)[1].max_model_len == 200 * 16


def test_workers_that_join_one_by_one_never_promise_more_memory_than_there_is(loaded, monkeypatch):
    monkeypatch.setattr(memory, "free_bytes", lambda device: 1000 * BLOCK_BYTES)
    worker, pools = loaded(), [200, 200]
    for _ in range(6):
        pools.append(worker.size_pool(1, sum(pools))[0])
    assert pools[2:4] == [240, 144] and sum(pools) < 1000
    assert loaded(kv_blocks=300).size_pool(1, 600)[0] == 300
    with pytest.raises(StartupError, match="Lower --kv-blocks"):
        loaded(kv_blocks=300).size_pool(1, 900)


def test_on_a_gpu_the_pools_fill_it_to_the_given_share(monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (50 * 2**30, 80 * 2**30))
    assert memory.pool_bytes(torch.device("cuda"), 2, 0.75, explicit=False) == 14 * 2**30


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"kv_blocks": 10**9}, "Too little memory.*--kv-blocks"),
        ({"kv_blocks": 4, "max_model_len": 65}, "65 does not fit a KV pool of 64"),
        ({"max_model_len": 131073}, "more than the 131072"),
    ],
)
def test_impossible_sizes_are_refused_with_the_numbers(loaded, flags, words):
    with pytest.raises(StartupError, match=words):
        loaded(**flags).size_pool(1)


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_asking_for_a_gpu_that_is_not_there_is_an_error(loaded):
    with pytest.raises(StartupError, match="finds no GPU"):
        loaded(device="cuda")


def test_a_worker_takes_every_core_unless_a_neighbour_is_busy(tmp_path):
    before = torch.get_num_threads()
    first, second = (CoreShare(tmp_path / "cores", index, 2, num_cores=4) for index in range(2))
    with first.step():
        assert torch.get_num_threads() == 4
        with second.step():
            assert torch.get_num_threads() == 2
    torch.set_num_threads(before)
