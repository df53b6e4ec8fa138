"""A rank after the first. It holds a shard of the weights and of the KV pool, and does as the leader says."""

import time
from concurrent.futures import Future
from functools import partial

from kvrelay.core.checkpoint import Checkpoint
from kvrelay.core.config import ServeConfig
from kvrelay.core.errors import StartupError
from kvrelay.workers.cores import CoreShare
from kvrelay.workers.group import messages
from kvrelay.workers.group.mailbox import GroupBrokenError, Lost, Mailbox
from kvrelay.workers.group.messages import Done
from kvrelay.workers.group.store import GroupStore
from kvrelay.workers.models.shard import Shard
from kvrelay.workers.rank import Rank

_POLL_S = 0.2  # How soon a failure of the model's thread is seen.


class Follower:
    def __init__(
        self,
        config: ServeConfig,
        checkpoint: Checkpoint,
        cores: CoreShare | None,
        rank: int,
        size: int,
        address: str,
        host: str,
        secret: bytes,
    ) -> None:
        """`address` is what the leader's `open_group` returned, and `host` is where this rank listens."""
        self._make_rank = partial(Rank, config, checkpoint, cores, Shard(rank, size))
        self._index, self._size = rank, size
        self._leader_address = address
        self._host, self._secret = host, secret
        self._timeout_s = config.worker_timeout_s
        self._failure: BaseException | None = None

    def run(self) -> None:
        """Returns when the leader closes the group.

        If it raises, the model's thread may be stuck in a collective, and only the process's end frees the device.
        """
        self._mailbox = mailbox = Mailbox(self._host, self._secret, self._timeout_s)
        self._store = GroupStore(mailbox.send)
        try:
            mailbox.connect(0, self._leader_address)
            mailbox.send(messages.Join(self._index, self._size, mailbox.address))
            self._follow(self._make_rank())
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
                case messages.Forget(endpoint) if rank.transport:
                    rank.transport.forget(endpoint)
                case messages.Stored():
                    self._store.take(message)
                case messages.Close():
                    rank.model_thread.shutdown()
                    if rank.transport:
                        rank.transport.close()
                    return
                case Lost():
                    raise GroupBrokenError("The worker's first rank has ended the group, or is lost.")
                case _:
                    assert isinstance(message, messages.Order)
                    rank.submit(partial(self._carry_out, rank, message)).add_done_callback(self._answer)
        raise self._failure

    def _carry_out(self, rank: Rank, order: messages.Order) -> Done:
        match order:
            case messages.Forward():
                rank.runner.follow(order.unpack(), order.graphed)
            case messages.CheckRoom(sharers):
                return rank.check_room(sharers)
            case messages.Load():
                rank.join(self._store, self._host)
                return rank.load()
            case messages.WarmUp():
                return rank.warm_up()
            case messages.PlanPool(sharers):
                return rank.plan_pool(sharers)
            case messages.Start(num_blocks):
                return rank.start(num_blocks, self._host, self._secret)
        return Done(self._index)

    def _answer(self, work: Future[Done]) -> None:
        if (failure := work.exception()) is None:
            self._mailbox.send(work.result())
        else:
            self._failure = failure

    def _pulled(self, read_id: int, error: str | None) -> None:
        self._mailbox.send(messages.Pulled(self._index, read_id, error))

    def _report(self, error: Exception) -> None:
        """Stays until the leader hangs up, so that it learns the reason before it sees this rank go."""
        reason = str(error) if isinstance(error, StartupError) else f"{type(error).__name__}: {error}"
        self._mailbox.send(messages.Failed(self._index, reason))
        deadline = time.monotonic() + self._timeout_s
        while self._mailbox.ranks and time.monotonic() < deadline:
            self._mailbox.receive(_POLL_S)
