"""A frontend's last minutes, as the growth of its counts in each step, so that a page opens with its plots full."""

import asyncio
import time
from collections import deque
from collections.abc import Callable
from operator import sub
from typing import NamedTuple

from kvrelay.frontend.monitoring.requests.counts import OUTCOMES, RequestCounts
from kvrelay.router.counts import RouterCounts

STEP_S = 2


class Growth(NamedTuple):
    tokens: list[int]  # Prompt, cached, output.
    fetched: list[int]  # Of the cached ones: from the host, the disk and peers.
    moves: list[int]  # Hand-overs, and moves of queued requests.
    outcomes: list[int]
    first_token: list[int]  # By bucket.
    inter_token: list[int]


def step_at(moment: float) -> int:
    """Steps go by the monotonic clock, which never jumps. A machine's processes share it, and so cut together."""
    return int(moment // STEP_S)


class History:
    def __init__(
        self, requests: RequestCounts, routing: RouterCounts, num_steps: int, on_tick: Callable[[], object]
    ) -> None:
        self._on_tick = on_tick
        self._requests = requests
        self._routing = routing
        self._steps: deque[tuple[int, Growth]] = deque(maxlen=num_steps)
        self._open_step = step_at(time.monotonic())
        self._totals = self._read_totals()
        self._tick()

    def steps(self) -> list[tuple[int, Growth]]:
        """Those that have ended, and in which something happened."""
        self._advance()
        return list(self._steps)

    def close(self) -> None:
        self._timer.cancel()

    def _tick(self) -> None:
        wait_s = STEP_S - time.monotonic() % STEP_S + 0.002  # A timer may fire a millisecond early.
        self._timer = asyncio.get_running_loop().call_later(wait_s, self._tick)
        self._advance()  # Last, so that an error in it does not end the ticks.
        self._on_tick()

    def _advance(self) -> None:
        if (step := step_at(time.monotonic())) != self._open_step:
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
            [routing.fetched.host, routing.fetched.disk, routing.fetched.peer],
            [routing.hand_overs, routing.queue_moves],
            list(outcomes.values()),
            list(self._requests.first_token.counts),
            list(routing.inter_token.counts),
        )
