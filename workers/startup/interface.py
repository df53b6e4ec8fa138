"""What an engine implements to be a worker, and the start-up code that engines share. `core/engines.py` lists them."""

import hashlib
import json
import time
from collections.abc import Callable
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Protocol, Self

from kvrelay.core.checkpoints.checkpoint import QUANT_CONFIG, Checkpoint
from kvrelay.core.checkpoints.digests import digest_bytes
from kvrelay.core.config import ServeConfig
from kvrelay.core.errors import StartupError
from kvrelay.core.protocol.block_hashes import BlockHasher
from kvrelay.core.protocol.membership import Limits, Role
from kvrelay.core.protocol.wire import Adapter
from kvrelay.kvtransfer.handoff import Identity
from kvrelay.kvtransfer.transport import Transport
from kvrelay.workers.engine.cache.block_pool import BlockPool
from kvrelay.workers.engine.cache.groups import ALL_FULL, LayerGroups
from kvrelay.workers.engine.cache.image_cache import ImageCache
from kvrelay.workers.engine.engine import Engine
from kvrelay.workers.engine.scheduling.scheduler import Scheduler
from kvrelay.workers.engine.sequence import Sequence
from kvrelay.workers.engine.speculation.speculator import SpeculationSettings
from kvrelay.workers.engine.tiers.lower_tiers import TierSizes
from kvrelay.workers.tensors.shard import Shard

if TYPE_CHECKING:  # It imports torch.
    from kvrelay.workers.startup.cores import CoreShare

# The code that a block's bytes depend on.
_KV_SOURCES = "execution", "vision", "models", "collectives", "kernels", "tensors", "../core/images"


def folder_of(adapter: Adapter) -> Path:
    return Path(adapter.source)


@dataclass(frozen=True, slots=True)
class WorkerSetup:
    """What each rank of a worker is made from."""

    config: ServeConfig
    checkpoint: Checkpoint
    find_tokenizer: Callable[[], Path]  # Returns its folder.
    role: Role
    shard: Shard
    host: str  # Its node's address.
    num_cores: int  # Its node's.
    gpu: str  # Its own, as its node numbers it. Empty if it has none.
    gpu_share: float  # How much of that GPU is its.
    cores: "CoreShare | None"  # For the native engine.
    ram_share: float = 1.0  # Of its node's memory, by its share of the node's GPUs.
    draft: Checkpoint | None = None  # Of `--speculative-model`, with its weights on this node.
    # Returns a folder on this node that has the adapter's files. It may have to download them.
    find_adapter: Callable[[Adapter], Path] = folder_of


class SetIdentity(NamedTuple):
    """What the workers of one set share, and what the files of a disk tier depend on."""

    hash_key: bytes = b""  # As in the set's `Limits`.
    model_digest: str = ""  # Of the contents of the checkpoint's files.


NO_DISK = SetIdentity()


class Loop(Protocol):
    @property
    def addresses(self) -> list[str]:
        """One for each of the worker's schedulers, which are separate targets for the routers."""

    def run(self) -> None:
        """Serves until the end of a drain. It raises if the worker has failed."""

    def drain(self, timeout_s: float) -> None:
        """Safe from any thread, and from a signal handler."""


class WorkerInterface(Protocol):
    """Call `check_room`, `load`, `size_pool` and `start` in turn. Workers that share a device do each together."""

    device_name: str
    dtype_name: str
    transport: Transport | None  # kvrelay's own.

    @classmethod
    def create(cls, setup: WorkerSetup) -> Self: ...

    @property
    def loop(self) -> Loop: ...

    @property
    def transport_name(self) -> str | None:
        """How its hand-offs move, once it has started. None if it has none."""

    @property
    def progress(self) -> str:
        """How far a long `load` has come, if the engine can tell. Safe from any thread."""

    @property
    def kernels_name(self) -> str:
        """For `kvrelay doctor`, once it has loaded. Empty if it has no kernels."""

    def open_group(self, host: str, secret: bytes) -> str:
        """Called before the rest, if it has rank actors and several ranks. Returns the address for them to join."""

    def check_room(self, sharers: int) -> None: ...

    def load(self) -> None: ...

    def size_pool(self, sharers: int, untouched: int = 0) -> tuple[int, Limits]:
        """The number of blocks to allocate, and what the worker could then take.

        Its running neighbours have `untouched` blocks that they have not used yet. On a CPU, their room looks free.
        """

    def start(self, num_blocks: int, host: str, secret: bytes, shared: SetIdentity = NO_DISK) -> None:
        """After this, `loop.run` serves."""

    def close(self) -> None:
        """In any phase. It ends the loop if that runs, and closes its sockets if it never ran."""


class FollowerInterface(Protocol):
    """A rank after a worker's first."""

    device_name: str
    dtype_name: str

    @classmethod
    def create(cls, setup: WorkerSetup) -> Self: ...

    @property
    def kernels_name(self) -> str: ...

    def run(self, address: str, host: str, secret: bytes) -> None:
        """Returns or raises when the worker ends. `address` is from its `open_group`, and `host` is this rank's."""


def choose_max_model_len(config: ServeConfig, checkpoint: Checkpoint, most: int) -> int:
    if (config.max_model_len or 0) > most:
        raise StartupError(
            f"--max-model-len {config.max_model_len} is more than the {most} "
            f"tokens that {checkpoint.name} can be served with."
        )
    return config.max_model_len or most


def pool_limits(
    config: ServeConfig,
    num_blocks: int,
    max_model_len: int,
    vocab_size: int,
    groups: LayerGroups = ALL_FULL,
    step_tokens: int = 0,
    advice: str = "",
) -> Limits:
    # A request that is alone in the pool must fit, or it would be preempted for ever.
    capacity = groups.longest(num_blocks, config.block_size, step_tokens, max_model_len)
    if (config.max_model_len or 0) > capacity:
        raise StartupError(
            f"--max-model-len {config.max_model_len} does not fit a KV pool of {capacity} tokens "
            f"({num_blocks} blocks of {config.block_size}). Lower it, or raise --kv-blocks.{advice}"
        )
    limits = Limits(capacity, vocab_size, config.block_size, wants_resume_marks=not groups.resumes_anywhere)
    limits.takes_adapters = bool(config.lora_slots)
    return limits


def config_digest(checkpoint: Checkpoint) -> str:
    formats = file.read_bytes() if (file := checkpoint.path / QUANT_CONFIG).is_file() else b""
    return hashlib.sha256(json.dumps(checkpoint.config, sort_keys=True).encode() + formats).hexdigest()[:16]


def fingerprint(config: ServeConfig, checkpoint: Checkpoint, worker: WorkerInterface) -> dict[str, str]:
    return {
        "model": checkpoint.name,
        "revision": checkpoint.revision,
        "config": config_digest(checkpoint),
        "load format": config.load_format,
        "device": worker.device_name,
        "dtype": worker.dtype_name,
        "quantization": config.quantization or "",
        "KV dtype": config.kv_cache_dtype,
        "block size": str(config.block_size),
        "transport": worker.transport_name or "",
    }


def disk_fingerprint(fingerprint: dict[str, str], config: ServeConfig, shared: SetIdentity, num_ranks: int) -> str:
    """Peers run the same code on the same files. What is on a disk may come from any, so this covers both."""
    workers = Path(__file__).parents[1]
    sources = sorted(it for name in _KV_SOURCES for it in (workers / name).rglob("*") if it.suffix in (".py", ".c"))
    code = [*map(version, ("torch", "transformers", "pillow")), config.trust_remote_code]
    code += [digest_bytes(source.read_bytes()) for source in sources]
    facts = fingerprint | {"transport": ""}, shared.hash_key.hex(), shared.model_digest, num_ranks, code
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:32]


def build_engine(
    config: ServeConfig,
    identity: Identity,
    hash_key: bytes,
    num_blocks: int,
    max_num_seqs: int,
    max_step_tokens: int,
    sequence_type: type[Sequence] = Sequence,
    groups: LayerGroups = ALL_FULL,
    tier_sizes: TierSizes | None = None,
    speculation: SpeculationSettings | None = None,
    images: ImageCache | None = None,
) -> Engine:
    hasher = BlockHasher(hash_key, config.block_size)
    scheduler = Scheduler(
        BlockPool(num_blocks), hasher, max_num_seqs, max_step_tokens, groups, config.lora_slots, images
    )
    return Engine(scheduler, identity, config.worker_timeout_s, time.monotonic, sequence_type, tier_sizes, speculation)
