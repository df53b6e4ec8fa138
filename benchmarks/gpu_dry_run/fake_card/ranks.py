"""Stand-ins for a worker's other ranks, so that one process runs the driver rank of any size."""

from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch

from kvrelay.benchmarks.gpu_dry_run.fake_card.ledger import Ledger
from kvrelay.benchmarks.gpu_dry_run.fake_card.tensors import tensors_in
from kvrelay.workers.kernels.cuda.all_reduce import DTYPES, OneShotSum
from kvrelay.workers.tensors.shard import Shard


class _Followers:
    """A `Driver` whose followers do as they are told, and report nothing."""

    address = host = store = ""

    def __init__(self, *args: Any) -> None:
        self.broken: Future[Exception] = Future()

    def collect(self) -> list[Any]:
        return []

    def copier_with(self, own: Any) -> Any:
        return own

    loader_with = copier_with

    def _pass(self, *args: Any) -> None:
        pass

    wait_for_followers = wait_for = order = raise_if_broken = fail = close = _pass


class _Nccl:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger

    def _launch(self, *args: Any) -> Any:
        tensors = list(tensors_in(args))
        if not all(tensor.is_cuda and tensor.is_contiguous() for tensor in tensors):
            self._ledger.fault_here("devices", "NCCL takes only contiguous tensors on the GPU")
        self._ledger.launch(tensors)
        return SimpleNamespace(wait=lambda: None)

    allreduce = gather = _launch


def _one_shot(store: object, shard: Shard, device: torch.device, memory: object, trusted_sum: object) -> OneShotSum:
    """As on cards that share NVLink. It compiles what `open_one_shot` does."""
    one_shot = OneShotSum([0] * shard.size, shard.rank, device)
    for dtype in DTYPES:
        one_shot(torch.empty(0, dtype=dtype, device=device))
    return one_shot


@contextmanager
def other_ranks(ledger: Ledger) -> Iterator[None]:
    with (
        mock.patch("kvrelay.workers.startup.worker.Driver", _Followers),
        mock.patch("kvrelay.workers.collectives.collectives._open_backend", lambda *args: _Nccl(ledger)),
        mock.patch("kvrelay.workers.collectives.collectives.PeerMemory"),
        mock.patch("kvrelay.workers.collectives.one_shot.open_one_shot", _one_shot),
    ):
        yield
