"""Starts a torch worker, one phase at a time, since workers that share a device must size their pools together.

A worker is one rank or several behind one scheduler. This is rank 0, the driver rank.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Self

from kvrelay.core.checkpoints.checkpoint import Checkpoint
from kvrelay.core.config import ServeConfig
from kvrelay.core.errors import StartupError
from kvrelay.core.grammars import spellings_of
from kvrelay.core.protocol.membership import Limits
from kvrelay.core.protocol.wire import Adapter
from kvrelay.core.tokenizer import Tokenizer
from kvrelay.kvtransfer.handoff import Identity
from kvrelay.kvtransfer.sharded import HeadSplit, ShardedTransport
from kvrelay.kvtransfer.transport import Transport
from kvrelay.workers.collectives.group_errors import GroupBrokenError
from kvrelay.workers.engine.step import Histories, PendingResult, Step
from kvrelay.workers.engine.tiers.copies import Copier
from kvrelay.workers.engine.tiers.lower_tiers import TierSizes, batch_blocks
from kvrelay.workers.execution.runner import Runner
from kvrelay.workers.loop.worker_loop import WorkerLoop
from kvrelay.workers.offload.disk_folder import DiskFolder
from kvrelay.workers.parallel import messages
from kvrelay.workers.parallel.driver import Driver
from kvrelay.workers.parallel.messages import Done
from kvrelay.workers.sampling.grammar_matcher import MatcherFactory
from kvrelay.workers.startup import interface, tiers
from kvrelay.workers.startup.cores import CoreShare
from kvrelay.workers.startup.rank import Rank
from kvrelay.workers.tensors.shard import Shard


class Worker:
    """The torch engine's `WorkerInterface` and `DraftingRunner`. With a `size` above 1, call `open_group` first."""

    runner: Runner
    loop: WorkerLoop
    progress = ""

    def __init__(
        self,
        config: ServeConfig,
        checkpoint: Checkpoint,
        cores: CoreShare | None = None,
        find_tokenizer: Callable[[], Path] | None = None,
        size: int = 1,
        ram_share: float = 1.0,
        draft: Checkpoint | None = None,
        find_adapter: Callable[[Adapter], Path] = interface.folder_of,
    ) -> None:
        assert (draft is not None) == (config.speculation == "draft")
        self.rank = Rank(config, checkpoint, cores, Shard(0, size), ram_share, draft, find_adapter)
        self.device_name: str = self.rank.device.type
        self.dtype_name = self.rank.dtype_name
        self.transport: Transport | None = None
        self._config = config
        self._checkpoint = checkpoint
        self._draft = draft
        self._find_tokenizer = find_tokenizer or (lambda: checkpoint.path)  # Called at the first grammar.
        self._size = size
        self._disk = DiskFolder(config.kv_disk_dir) if config.kv_disk_dir else None
        self._step_failed = False
        self._group: Driver | None = None
        self._matchers: MatcherFactory | None = None

    @classmethod
    def create(cls, setup: interface.WorkerSetup) -> Self:
        place = setup.shard.size, setup.ram_share
        return cls(
            setup.config, setup.checkpoint, setup.cores, setup.find_tokenizer, *place, setup.draft, setup.find_adapter
        )

    @property
    def transport_name(self) -> str | None:
        return self.transport.name if self.transport and self._config.may_hand_off else None

    @property
    def kernels_name(self) -> str:
        return type(self.rank.model.kernels).__name__

    def open_group(self, host: str, secret: bytes) -> str:
        """Returns the address that each `Follower` is to be given."""
        self._group = Driver(self._size, host, secret, self._config.worker_timeout_s)
        return self._group.address

    def check_room(self, sharers: int) -> None:
        ranks = self._on_every_rank(messages.CheckRoom(sharers), partial(self.rank.check_room, sharers))
        if len({done.device for done in ranks}) > 1:
            raise StartupError("Some of a worker's ranks have a GPU and some have none. Choose a --device.")

    def load(self) -> None:
        def load() -> Done:
            if self._group:
                self.rank.join(self._group.store, self._group.host)
            return self.rank.load()

        self._on_every_rank(messages.Load(), load)
        self._on_every_rank(messages.WarmUp(self.rank.image_format), self.rank.warm_up)

    def size_pool(self, sharers: int, untouched: int = 0) -> tuple[int, Limits]:
        order = messages.SizePool(sharers, untouched)
        ranks = self._on_every_rank(order, partial(self.rank.size_pool, sharers, untouched))
        blocks = min(done.num_blocks for done in ranks)
        limits = self._limits(blocks)
        if self._disk:
            with self._disk.opening():
                limits.hash_key = self._disk.key()
        return blocks, limits

    def start(
        self, num_blocks: int, host: str, secret: bytes, shared: interface.SetIdentity = interface.NO_DISK
    ) -> None:
        config, rank, group = self._config, self.rank, self._group
        started = self._on_every_rank(messages.Start(num_blocks), partial(rank.start, num_blocks, host, secret))
        self.runner = rank.runner
        layout, shards = rank.layout, [Shard(index, self._size) for index in range(self._size)]
        if len({done.transport for done in started}) > 1:
            raise StartupError("NIXL works on some of a worker's ranks and not on others. Use --transfer tcp.")
        assert rank.transport is not None
        others = [group.transport_of(done) for done in started[1:]] if group else []
        splits = [HeadSplit(it.head_bytes, [own.kv_heads(it.heads)[:2] for own in shards]) for it in layout.shapes]
        draft_bytes = layout.draft.block_bytes if layout.draft else 0
        self.transport = ShardedTransport([rank.transport, *others], splits, (layout.draft_offset, draft_bytes))
        fingerprint = interface.fingerprint(config, self._checkpoint, self)
        fingerprint["layout"] = str(layout)
        if draft := self._draft:
            fingerprint["draft model"] = f"{draft.name} {draft.revision} {interface.config_digest(draft)}"
        identity = Identity(fingerprint, self.transport.endpoint, layout.worker_bytes)
        tier_sizes, copier = self._open_tiers(fingerprint, shared)
        sizes, hash_key = (num_blocks, rank.max_num_seqs, rank.max_step_tokens), shared.hash_key or secret
        engine = interface.build_engine(
            config,
            identity,
            hash_key,
            *sizes,
            groups=layout.groups,
            tier_sizes=tier_sizes,
            speculation=rank.speculation,
            images=rank.vision.cache if rank.vision else None,
        )
        self._matchers = MatcherFactory(self._read_spellings, rank.model.vocab_size, drafts=bool(rank.speculation))
        self.loop = WorkerLoop(
            engine,
            self,
            rank.model_thread,
            self._matchers,
            self.transport,
            host,
            secret,
            self._limits(num_blocks),
            config.step_timeout_s,
            config.async_scheduling,
            copier,
            group.loader_with(rank.adapters) if group else rank.adapters,
            rank.vision.encoder if rank.vision else None,
        )
        if group:
            self.runner.announce = lambda packed: group.order(messages.Forward.of(packed))
            group.broken.add_done_callback(lambda broken: self.loop.fail(broken.result()))

    def close(self) -> None:
        if hasattr(self, "loop"):
            self.loop.close()
        if self._group:
            with suppress(GroupBrokenError):  # The step that is running needs the followers.
                self._group.wait_for(self.rank.submit(lambda: None))
            self._group.close()
        self.rank.model_thread.shutdown(wait=self._group is None)
        if self._matchers:
            self._matchers.close()
        if transport := self.transport or self.rank.transport:
            transport.close()
        self.rank.close()
        if self._disk:
            self._disk.close()

    def forward(self, step: Step) -> None:
        with self._stepping():
            self.runner.forward(step)

    def sample(self, step: Step, histories: Histories) -> PendingResult:
        with self._stepping():
            return self.runner.sample(step, histories)

    def with_drafts(self, step: Step) -> Step:
        return self.runner.with_drafts(step)

    @contextmanager
    def _stepping(self) -> Iterator[None]:
        if self._step_failed:  # This step's sums must not pair up with the failed one's on the other ranks.
            raise GroupBrokenError("An earlier step has failed.")
        try:
            with self.rank.busy():
                yield
        except Exception as error:
            self._step_failed = True
            if self._group and isinstance(error, RuntimeError):
                self._group.raise_if_broken()
            raise

    def _open_tiers(self, facts: dict[str, str], shared: interface.SetIdentity) -> tuple[TierSizes, Copier | None]:
        rank, store, fingerprint = self.rank, "", ""
        host_blocks = min(done.num_blocks for done in self._on_every_rank(messages.SizeHostTier(), rank.size_host_tier))
        if self._disk:
            fingerprint = interface.disk_fingerprint(facts, self._config, shared, self._size)
            with self._disk.opening():
                self._disk.key(shared.hash_key)
                store = self._disk.claim_store(self._config.name, fingerprint)
        if not (host_blocks or store):
            return TierSizes(), None
        batch = batch_blocks(rank.layout.block_bytes, rank.layout.groups.state_blocks)
        order = messages.OpenTiers(host_blocks, batch, store, fingerprint)
        sizes = tiers.common_sizes(order, self._on_every_rank(order, partial(rank.open_tiers, order)))
        assert rank.copier is not None
        return sizes, self._group.copier_with(rank.copier) if self._group else rank.copier

    def _on_every_rank(self, order: messages.Order, own_part: Callable[[], Done]) -> list[Done]:
        if (group := self._group) is None:
            assert self._size == 1, "open_group comes first"
            return [self.rank.submit(own_part).result()]
        try:
            group.wait_for_followers()
            group.order(order)
            group.wait_for(own := self.rank.submit(own_part))
            if isinstance(own.exception(), RuntimeError):
                group.raise_if_broken()
            return [own.result(), *group.collect()]
        except GroupBrokenError as error:
            group.fail(error)
            raise StartupError(str(error)) from error
        except Exception as error:
            group.fail(GroupBrokenError(f"Rank 0 of {self._size} failed: {error}"))
            raise

    def _limits(self, num_blocks: int) -> Limits:
        rank = self.rank
        limits = interface.pool_limits(
            self._config,
            num_blocks,
            rank.max_model_len,
            rank.model.vocab_size,
            rank.layout.groups,
            rank.max_step_tokens,
            rank.memory_advice,
        )
        limits.speculation_obstacle = rank.speculation_obstacle
        limits.takes_images, limits.image_obstacle = rank.vision is not None, rank.image_obstacle
        if rank.speculation:
            limits.speculation, limits.takes_predictions = self._config.speculation, True
        return limits

    def _read_spellings(self) -> list[bytes]:
        return spellings_of(Tokenizer(self._find_tokenizer(), self._config.trust_remote_code))
