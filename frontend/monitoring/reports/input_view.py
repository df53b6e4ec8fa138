"""The workers' slots for adapters and their caches of image embeddings. Each function adds up some statuses."""

from collections.abc import Sequence

from kvrelay.core.protocol.wire import Adapter, Status, Transfers
from kvrelay.frontend.monitoring.reply_models import AdapterCard, ImageCard, Jobs


def describe_adapters(statuses: Sequence[Status], named: Sequence[Adapter]) -> AdapterCard | None:
    if not (parts := [it.adapters for it in statuses if it.adapters]):
        return None
    resident = {digest for it in parts for digest in it.resident}
    return AdapterCard(
        slots=sum(it.slots for it in parts),
        filled=sum(len(it.resident) for it in parts),
        in_use=sum(it.in_use for it in parts),
        resident=[adapter.name for adapter in named if adapter.digest in resident],
        loads=_jobs([it.loads for it in parts]),
    )


def describe_images(statuses: Sequence[Status]) -> ImageCard | None:
    if not (parts := [it.images for it in statuses if it.images]):
        return None
    return ImageCard(
        total_tokens=sum(it.total_tokens for it in parts),
        used_tokens=sum(it.used_tokens for it in parts),
        hits=sum(it.hits for it in parts),
        encodes=_jobs([it.encodes for it in parts]),
    )


def _jobs(parts: list[Transfers]) -> Jobs:
    done, seconds = sum(it.done for it in parts), sum(it.seconds for it in parts)
    return Jobs(done, sum(it.failed for it in parts), round(1000 * seconds / done, 1) if done else None)
