"""Percentiles from a histogram's buckets."""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate

from kvrelay.frontend.monitoring.reply_models import Latency


def latency(bounds: Sequence[float], counts: list[int]) -> Latency | None:
    """Estimated as Prometheus does it, with each bucket's values spread evenly."""
    below = [0, *accumulate(counts)]

    def quantile_ms(share: float) -> float:
        rank = share * below[-1]
        bucket = bisect_left(below, rank) - 1
        low, high = bounds[bucket - 1] if bucket else 0.0, bounds[min(bucket, len(bounds) - 1)]
        return round(1000 * (low + (high - low) * (rank - below[bucket]) / counts[bucket]), 2)

    return Latency(quantile_ms(0.5), quantile_ms(0.99)) if below[-1] else None
