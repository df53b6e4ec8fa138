"""A frontend's last minutes, as the growth of its counts in each step, so that a page opens with its plots full."""

import asyncio
import time
from bisect import bisect_left
from collections import deque
from collections.abc import Sequence
from itertools import accumulate
from operator import sub
from typing import NamedTuple

from kvrelay.frontend.monitoring.journal import OUTCOMES, RequestCounts
from kvrelay.frontend.monitoring.views import Latency, Traffic
from kvrelay.router.counts import RouterCounts

STEP_S = 2


class Growth(NamedTuple):
    tokens: list[int]  # Prompt, cached, output.
    outcomes: list[int]
    first_token: list[int]  # By bucket.
    inter_token: list[int]


def add_up(growths: Sequence[Growth]) -> Growth:
    if len(growths) == 1:
        return growths[0]
    return Growth(*(list(map(sum, zip(*part, strict=True))) for part in zip(*growths, strict=True)))


def step_at(wall_time: float) -> int:
    """Steps go by the wall clock, so that all frontends cut theirs together."""
    return int(wall_time // STEP_S)


class History:
    def __init__(self, requests: RequestCounts, routing: RouterCounts, num_steps: int) -> None:
        self._requests = requests
        self._routing = routing
        self._steps: deque[tuple[int, Growth]] = deque(maxlen=num_steps)
        self._open_step = step_at(time.time())
        self._totals = self._read_totals()
        self._tick()

    def steps(self) -> list[tuple[int, Growth]]:
        """Those that have ended, and in which something happened."""
        self._advance()
        return list(self._steps)

    def traffic(self, growths: Sequence[Growth], seconds: float) -> Traffic:
        """What any frontends' growths come to, if they took that long."""
        if not growths:
            return Traffic(0.0, 0.0, 0.0, None, None, None, {})
        total = add_up(growths)
        prompt, cached, output = total.tokens
        return Traffic(
            requests_per_s=round(sum(total.outcomes) / seconds, 3),
            prompt_tokens_per_s=round(prompt / seconds, 2),
            output_tokens_per_s=round(output / seconds, 2),
            cached_share=round(cached / prompt, 4) if prompt else None,
            first_token=_latency(self._requests.first_token.bounds, total.first_token),
            inter_token=_latency(self._routing.inter_token.bounds, total.inter_token),
            outcomes={outcome: count for outcome, count in zip(OUTCOMES, total.outcomes, strict=True) if count},
        )

    def close(self) -> None:
        self._timer.cancel()

    def _tick(self) -> None:
        self._advance()
        wait_s = STEP_S - time.time() % STEP_S + 0.002  # A timer may fire a millisecond early.
        self._timer = asyncio.get_running_loop().call_later(wait_s, self._tick)

    def _advance(self) -> None:
        if (step := step_at(time.time())) != self._open_step:
            before, self._totals = self._totals, self._read_totals()
            if self._totals != before:
                growth = Growth(*(list(map(sub, new, old)) for new, old in zip(self._totals, before, strict=True)))
                self._steps.append((self._open_step, growth))
            self._open_step = step

    def _read_totals(self) -> Growth:
        routing, outcomes = self._routing, dict.fromkeys(OUTCOMES, 0)
        for (_, outcome), count in self._requests.outcomes.items():
            outcomes[outcome] += count
        return Growth(
            [routing.prompt_tokens, routing.cached_tokens, routing.output_tokens],
            list(outcomes.values()),
            list(self._requests.first_token.counts),
            list(routing.inter_token.counts),
        )


def _latency(bounds: Sequence[float], counts: list[int]) -> Latency | None:
    """Estimated as Prometheus does it, with each bucket's values spread evenly."""
    below = [0, *accumulate(counts)]

    def quantile_ms(share: float) -> float:
        rank = share * below[-1]
        bucket = bisect_left(below, rank) - 1
        low, high = bounds[bucket - 1] if bucket else 0.0, bounds[min(bucket, len(bounds) - 1)]
        return round(1000 * (low + (high - low) * (rank - below[bucket]) / counts[bucket]), 2)

    return Latency(quantile_ms(0.5), quantile_ms(0.99)) if below[-1] else None
