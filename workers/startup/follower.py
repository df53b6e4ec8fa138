"""A rank after the first. It holds a shard of the weights and of the KV pool, and carries out the driver's orders."""

import logging
import time
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import Self

from kvrelay.core.checkpoints.checkpoint import Checkpoint
from kvrelay.core.config import ServeConfig
from kvrelay.core.errors import StartupError
from kvrelay.core.protocol.wire import Adapter
from kvrelay.workers.collectives.group_errors import CAUSE_WAIT_S, GroupBrokenError
from kvrelay.workers.collectives.group_store import GroupStore, Stored
from kvrelay.workers.parallel import messages
from kvrelay.workers.parallel.mailbox import Lost, Mailbox
from kvrelay.workers.parallel.messages import Done
from kvrelay.workers.startup.cores import CoreShare
from kvrelay.workers.startup.interface import WorkerSetup, folder_of
from kvrelay.workers.startup.rank import Rank
from kvrelay.workers.tensors.shard import Shard

logger = logging.getLogger(__name__)

_POLL_S = 0.2  # How soon a failure of the model's thread is seen.


class Follower:
    def __init__(
        self,
        config: ServeConfig,
        checkpoint: Checkpoint,
        cores: CoreShare | None,
        shard: Shard,
        ram_share: float = 1.0,
        find_adapter: Callable[[Adapter], Path] = folder_of,
    ) -> None:
        self.rank = Rank(config, checkpoint, cores, shard, ram_share, find_adapter=find_adapter)
        self.device_name: str = self.rank.device.type
        self.dtype_name = self.rank.dtype_name
        self._index, self._size = shard.rank, shard.size
        self._timeout_s = config.worker_timeout_s
        self._failure: BaseException | None = None

    @classmethod
    def create(cls, setup: WorkerSetup) -> Self:
        return cls(setup.config, setup.checkpoint, setup.cores, setup.shard, setup.ram_share, setup.find_adapter)

    @property
    def kernels_name(self) -> str:
        return type(self.rank.model.kernels).__name__

    def run(self, address: str, host: str, secret: bytes) -> None:
        """Returns when the driver closes the group. `address` is from its `open_group`, and `host` is this rank's.

        If it raises, the model's thread may be stuck in a collective, and only the process's end frees the device.
        """
        self._host, self._secret = host, secret
        self._mailbox = mailbox = Mailbox(host, secret, self._timeout_s, messages.decoder)
        self._store = GroupStore(mailbox.send)
        try:
            mailbox.connect(0, address)
            mailbox.send(messages.Join(self._index, self._size, mailbox.address))
            self._follow(self.rank)
        except Exception as error:
            self._report(error)
            raise
        finally:
            self._store.close()
            mailbox.close()

    def _follow(self, rank: Rank) -> None:
        """This thread only passes messages on, so that a read never waits for a step."""
        while self._failure is None:
            match message := self._mailbox.receive(_POLL_S):
                case None:
                    pass
                case messages.Pull(read) if rank.transport:
                    rank.transport.read(read, partial(self._pulled, read.id))
                case messages.CopyBlocks(copy) if rank.copier:
                    rank.copier.copy(copy, partial(self._copied, copy.id))
                case messages.LoadAdapter(load):
                    rank.adapters.load(load, partial(self._loaded, load.slot))
                case messages.Forget(endpoint) if rank.transport:
                    rank.transport.forget(endpoint)
                case Stored():
                    self._store.take(message)
                case messages.Close():
                    rank.model_thread.shutdown()
                    if rank.transport:
                        rank.transport.close()
                    rank.close()
                    return
                case Lost():
                    raise GroupBrokenError("The worker's driver rank has ended the group, or is lost.")
                case _:
                    assert isinstance(message, messages.Order)
                    rank.submit(partial(self._carry_out, rank, message)).add_done_callback(self._answer)
        raise self._failure

    def _carry_out(self, rank: Rank, order: messages.Order) -> Done | None:
        if self._failure:  # A later step's sums must not pair up with the failed one's on the other ranks.
            return None
        match order:
            case messages.Forward():
                rank.runner.follow(order.unpack())
            case messages.CheckRoom(sharers):
                return rank.check_room(sharers)
            case messages.Load():
                rank.join(self._store, self._host)
                return rank.load()
            case messages.WarmUp(images):
                rank.image_format = images
                return rank.warm_up()
            case messages.SizePool(sharers, untouched):
                return rank.size_pool(sharers, untouched)
            case messages.Start(num_blocks):
                return rank.start(num_blocks, self._host, self._secret)
            case messages.SizeHostTier():
                return rank.size_host_tier()
            case messages.OpenTiers():
                return rank.open_tiers(order)
        return None

    def _answer(self, work: Future[Done | None]) -> None:
        if failure := work.exception():
            self._failure = self._failure or failure
        elif done := work.result():
            self._mailbox.send(done)

    def _pulled(self, read_id: int, error: str | None) -> None:
        self._mailbox.send(messages.Pulled(self._index, read_id, error))

    def _copied(self, copy_id: int, failed: list[int]) -> None:
        self._mailbox.send(messages.Copied(copy_id, failed))

    def _loaded(self, slot: int, error: str | None) -> None:
        self._mailbox.send(messages.Loaded(slot, error))

    def _report(self, error: Exception) -> None:
        """Stays until the driver hangs up, so that the driver learns the reason before it sees this rank go."""
        reason = str(error)
        if isinstance(error, GroupBrokenError):
            self._wait_for_hang_up(CAUSE_WAIT_S)
        elif not isinstance(error, StartupError):
            logger.error("This rank has failed.", exc_info=error)
            reason = f"{type(error).__name__}: {error}"
        self._mailbox.send(messages.Failed(self._index, reason))
        self._wait_for_hang_up(self._timeout_s)

    def _wait_for_hang_up(self, timeout_s: float) -> None:
        deadline = time.monotonic() + timeout_s
        while self._mailbox.ranks and time.monotonic() < deadline:
            self._mailbox.receive(_POLL_S)
