"""The cache beyond the devices' memory: the host and disk tiers, and the pulls from peers."""

from collections.abc import Sequence

from kvrelay.core.protocol.wire import Status, TierStatus, Transfers
from kvrelay.frontend.monitoring.reply_models import CacheCard, Copies, TierCard


def describe_cache(statuses: Sequence[Status]) -> CacheCard:
    """Adds up some workers, or a worker's data-parallel ranks."""
    pulls = [it.pulls.transfers for it in statuses if it.pulls]
    return CacheCard(
        host=_tier([(it.host, it.block_bytes) for it in statuses if it.host]),
        disk=_tier([(it.disk, it.block_bytes) for it in statuses if it.disk]),
        pulls=_copies(pulls) if pulls else None,
    )


def _tier(tiers: list[tuple[TierStatus, int]]) -> TierCard | None:
    """Each comes with the size of its blocks, which differs between workers while the model changes."""
    if not tiers:
        return None
    return TierCard(
        total_blocks=sum(tier.total_blocks for tier, _ in tiers),
        used_blocks=sum(tier.used_blocks for tier, _ in tiers),
        total_bytes=sum(tier.total_blocks * size for tier, size in tiers),
        used_bytes=sum(tier.used_blocks * size for tier, size in tiers),
        loads=_copies([tier.loads for tier, _ in tiers]),
        stores=_copies([tier.stores for tier, _ in tiers]),
    )


def _copies(parts: list[Transfers]) -> Copies:
    size, seconds = sum(it.bytes for it in parts), sum(it.seconds for it in parts)
    speed = round(size / seconds) if size and seconds else None
    return Copies(sum(it.done for it in parts), sum(it.failed for it in parts), size, speed)
