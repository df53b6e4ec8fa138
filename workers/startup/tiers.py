"""Sizes and opens one rank's share of the host and disk tiers."""

from torch import Tensor

from kvrelay.core.config import ServeConfig
from kvrelay.core.errors import StartupError
from kvrelay.workers.engine.tiers.lower_tiers import TierSizes
from kvrelay.workers.offload import host_memory
from kvrelay.workers.offload.block_files import BlockFiles
from kvrelay.workers.offload.copier import RankCopier
from kvrelay.workers.offload.disk_folder import DiskFolder
from kvrelay.workers.parallel.messages import Done, OpenTiers
from kvrelay.workers.tensors.kv_cache import PoolLayout


def given_host_blocks(config: ServeConfig, layout: PoolLayout) -> int | None:
    """In the pool's blocks. None if the user has given no size."""
    if config.kv_host_blocks is not None:
        return (
            config.kv_host_blocks and int(config.kv_host_blocks * layout.attention_share) + layout.groups.state_blocks
        )
    if config.kv_host_gb is None:
        return None
    worker_bytes = layout.worker_bytes
    if 0 < config.kv_host_gb * 1e9 < worker_bytes:
        raise StartupError(f"--kv-host-gb {config.kv_host_gb:g} is less than one KV block, of {worker_bytes:,} bytes.")
    return int(config.kv_host_gb * 1e9) // worker_bytes


def size_host_tier(config: ServeConfig, layout: PoolLayout, pool: Tensor, ram_share: float) -> Done:
    if (blocks := given_host_blocks(config, layout)) is None:
        blocks = host_memory.default_bytes(pool.nbytes, ram_share) // layout.block_bytes if pool.is_cuda else 0
    return Done(layout.shard.rank, num_blocks=blocks)


def open_tiers(config: ServeConfig, layout: PoolLayout, pool: Tensor, order: OpenTiers) -> tuple[RankCopier, Done]:
    shard, groups, files = layout.shard, layout.groups, None
    done = Done(shard.rank)
    if config.kv_disk_dir and order.store:
        with (folder := DiskFolder(config.kv_disk_dir)).opening():
            place, bound = (shard.rank, shard.size), config.disk_bytes // shard.size
            files = BlockFiles(folder, order.store, order.fingerprint, place, layout.block_bytes, bound)
            if files.num_blocks <= groups.state_blocks:
                raise StartupError(f"--kv-disk-gb {config.disk_bytes / 1e9:g} is too little for one block of tokens.")
            done.on_disk = files.scan([*[1] * len(groups.windows), groups.state_blocks])
            done.num_blocks = files.num_blocks
    num_slots = TierSizes(order.host_blocks, done.num_blocks, order.batch_blocks).num_slots
    return RankCopier(host_memory.HostMemory(pool, num_slots), files), done


def common_sizes(order: OpenTiers, ranks: list[Done]) -> TierSizes:
    """A file that only some ranks have is in the books too, so that it is deleted in its turn. It is a miss."""
    disk_blocks = min(done.num_blocks for done in ranks)
    on_disk = {file.key: size for done in ranks for file, size in done.on_disk} if disk_blocks else {}
    return TierSizes(order.host_blocks, disk_blocks, order.batch_blocks, on_disk)
