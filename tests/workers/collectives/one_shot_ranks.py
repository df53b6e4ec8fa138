"""Runs the one-shot sum between forked ranks, in Triton's interpreter and over shared host memory.

It prints what each rank saw in each scenario. It is a program, because a fork needs a process with no threads.
"""

import ctypes
import json
import mmap
import multiprocessing
import threading

import torch

from kvrelay.workers.collectives import one_shot
from kvrelay.workers.collectives.collectives import Collectives
from kvrelay.workers.collectives.group_store import GroupStore
from kvrelay.workers.kernels.cuda import all_reduce
from kvrelay.workers.tensors.shard import Shard

RANKS, CPU = 3, torch.device("cpu")
SCENARIOS = ["sound", "no memory", "no link", "lost writes"]
all_reduce._MOST_SENT = 2 * (RANKS - 1) * 4 * all_reduce._TILE  # Two tiles.


class HostMemory:
    """The last rank has the scenario's fault. Mappings made before the fork have the same address in every rank."""

    def __init__(self, scenario, rank):
        self.pages, self.rank = PAGES[scenario], rank
        self.fault = scenario if rank == RANKS - 1 else None

    def address(self, index):
        return ctypes.addressof(ctypes.c_char.from_buffer(self.pages[index]))

    def allocate(self, size):
        if self.fault == "no memory":
            raise OSError("no memory")
        return self.address(self.rank), bytes([self.rank])

    def open(self, shared):
        if self.fault == "no link":
            raise OSError("no link")
        return self.address(RANKS if self.fault == "lost writes" and shared[0] == 0 else shared[0])


def sums_are_right(ranks, rank):
    """Against float32 sums in the ranks' order, while the call's number wraps round. One size is left to gloo."""
    ranks._one_shot._calls.fill_(-2)
    for count, dtype in [(700, torch.float32), (1, torch.float16), (2047, torch.float16), (1024, torch.float32)]:
        inputs = torch.randn(RANKS, count, generator=torch.Generator().manual_seed(count)).to(dtype)
        if not torch.equal(ranks.sum(inputs[rank].clone()), sum(inputs.float()).to(dtype)):
            return False
    others = torch.ones(1025), torch.ones(3, dtype=torch.int32)
    return all(ranks.sum(x).eq(RANKS).all() for x in others) and ranks._one_shot._calls.tolist() == [2, 1]


def run_rank(rank):
    def listen():
        while True:
            store.take(QUEUES[rank].get())

    store = GroupStore(lambda entry: [queue.put(entry) for queue in QUEUES])
    threading.Thread(target=listen, daemon=True).start()
    shard, seen = Shard(rank, RANKS), {}
    ranks = Collectives(store, shard, CPU, "127.0.0.1")
    for scenario in SCENARIOS:
        ranks._one_shot = None
        one_shot._CHECK_POLLS = 2 if scenario == "lost writes" else 2**22
        prefixed = torch.distributed.PrefixStore(scenario, store)
        ranks._one_shot = one_shot.open_one_shot(prefixed, shard, CPU, HostMemory(scenario, rank), ranks.sum)
        seen[scenario] = "refused" if ranks._one_shot is None else sums_are_right(ranks, rank)
    return seen


context = multiprocessing.get_context("fork")
QUEUES = [context.SimpleQueue() for _ in range(RANKS)]
PAGES = {name: [mmap.mmap(-1, all_reduce.inbox_bytes(RANKS)) for _ in range(RANKS + 1)] for name in SCENARIOS}
with context.Pool(RANKS) as pool:
    print(json.dumps(pool.map_async(run_rank, range(RANKS), chunksize=1).get(120)))
