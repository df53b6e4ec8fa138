"""Speculative decoding: what the workers do, and how many of their drafts were right."""

from collections.abc import Sequence

from kvrelay.core.protocol.membership import Limits
from kvrelay.core.protocol.wire import DRAFT_SOURCES, Status
from kvrelay.frontend.monitoring.reply_models import DraftCounts, SpeculationCard


def describe_speculation(limits: Limits | None, statuses: Sequence[Status]) -> SpeculationCard:
    """Adds up some workers, or a worker's data-parallel ranks. `limits` is None while they load."""
    drafts = {}
    for source in DRAFT_SOURCES:
        parts = [it.drafts[source] for it in statuses if source in it.drafts]
        if proposed := sum(it.proposed for it in parts):
            drafts[source] = DraftCounts(proposed, sum(it.accepted for it in parts))
    if limits is None:
        return SpeculationCard(drafts=drafts)
    return SpeculationCard(limits.speculation, limits.speculation_obstacle or None, drafts)
