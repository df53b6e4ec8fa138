"""Measures a cluster's demand and latency over a window, from the workers' running totals."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from operator import add, sub
from typing import NamedTuple

from msgspec.structs import astuple

from kvrelay.core.protocol.membership import Member
from kvrelay.core.protocol.screening import is_sound
from kvrelay.core.protocol.wire import Status, Work

LONGEST_WINDOW_S = 320.0
_FEWEST_REQUESTS = 60  # A window is stretched to hold these, since fewer say little about the mix.
_MOST_STRETCH_S = 120.0


@dataclass(frozen=True, slots=True)
class Demand:
    """Means over a window. The first three are in busy workers, and do not depend on how the pools are split."""

    prompts: float = 0.0  # Computing new prompts.
    streams: float = 0.0  # What the streams add to the shortest step.
    room: float = 0.0  # The places or blocks that the streams would hold, if every step were the shortest.
    tokens_per_s: float = 0.0
    shortest_step_s: float = 0.0
    prompt_s: float = 0.0  # For one request.
    unserved: float = 0.0  # How much the queues grew, over the requests that were served.
    # These depend on the present split.
    ttft_s: float = 0.0
    itl_s: float = 0.0
    fullness: float = 0.0  # The share of the decode pool's places or blocks that is now taken or waited for.


class _Reading(NamedTuple):
    at: float
    work: Work  # Of all workers, since the first reading.
    per_rank: Work  # The same, with each worker's divided by its data-parallel ranks, which work side by side.
    queued: int  # Requests on decode workers that are not running.
    backlog_s: float  # On prefill workers.


class Gauge:
    def __init__(self) -> None:
        self._readings: deque[_Reading] = deque()
        self._seen: dict[tuple[str, str, int], Work] = {}
        self._shortest_step_s = self._fullness = 0.0

    def read(self, now: float, workers: Sequence[tuple[Member, Status]]) -> None:
        heard = [(m, status) for m, status in workers if m.state in ("ready", "draining") and is_sound(status)]
        total = astuple(self._readings[-1].work if self._readings else Work())
        per_rank = astuple(self._readings[-1].per_rank if self._readings else Work())
        seen, self._seen = self._seen, {}
        for member, status in heard:
            key = member.id, member.address, member.pid
            self._seen[key] = status.work
            added = tuple(map(sub, astuple(status.work), astuple(seen.get(key, status.work))))
            if min(added) >= 0:  # Otherwise it has restarted.
                total, ranks = tuple(map(add, total, added)), len(member.targets)
                per_rank = tuple(before + more / ranks for before, more in zip(per_rank, added, strict=True))
        decoders = [status for member, status in heard if member.role == "decode"]
        backlog_s = sum(
            status.backlog_tokens * status.prefill.seconds / status.prefill.count / len(member.targets)
            for member, status in heard
            if member.role == "prefill" and status.prefill.count > 1
        )
        queued = sum(status.waiting for status in decoders)
        self._readings.append(_Reading(now, Work(*total), Work(*per_rank), queued, backlog_s))
        while len(self._readings) > 1 and now - self._readings[1].at >= LONGEST_WINDOW_S:
            self._readings.popleft()
        steps_s = (status.shortest_step_s for status in decoders if status.shortest_step_s)
        self._shortest_step_s = min(steps_s, default=self._shortest_step_s)
        shares = [_fullness(status) for member, status in heard if (member.role, member.state) == ("decode", "ready")]
        self._fullness = sum(shares) / max(1, len(shares))

    def demand(self, window_s: float) -> Demand | None:
        """None until it has read for long enough."""
        last = self._readings[-1]
        for first in reversed(self._readings):
            seconds, requests = last.at - first.at, last.work.first_tokens - first.work.first_tokens
            if seconds >= window_s and (requests >= _FEWEST_REQUESTS or seconds >= _MOST_STRETCH_S):
                break
        else:
            return None
        work, step_s = Work(*map(sub, astuple(last.work), astuple(first.work))), self._shortest_step_s
        busy = Work(*map(sub, astuple(last.per_rank), astuple(first.per_rank)))
        return Demand(
            prompts=max(0.0, busy.prompt_s + last.backlog_s - first.backlog_s) / seconds,
            streams=max(0.0, busy.step_s - busy.steps * step_s) / seconds,
            room=busy.room * step_s / seconds,
            tokens_per_s=work.tokens / seconds,
            shortest_step_s=step_s,
            prompt_s=work.prompt_s / max(1, requests),
            unserved=max(0, last.queued - first.queued) / max(_FEWEST_REQUESTS, requests),
            ttft_s=work.first_token_s / max(1, requests),
            itl_s=work.token_s / max(1, work.tokens),
            fullness=self._fullness,
        )


def _fullness(status: Status) -> float:
    places = (status.running + status.waiting) / status.max_running
    return max(places, (status.pinned_blocks + status.wanted_blocks) / status.total_blocks)
