"""GET /status: a census, added up into rates and percentiles."""

from collections import defaultdict
from collections.abc import Sequence
from math import inf

from kvrelay.core.protocol.wire import Fetched
from kvrelay.frontend.monitoring.frontend_counts import Census, Figures
from kvrelay.frontend.monitoring.history import STEP_S, Growth, step_at
from kvrelay.frontend.monitoring.journal import NUM_RECENT
from kvrelay.frontend.monitoring.reply_models import ClusterView, StatusView, Traffic
from kvrelay.frontend.monitoring.reports.health import Health
from kvrelay.frontend.monitoring.reports.percentiles import latency
from kvrelay.frontend.monitoring.reports.tenant_view import describe_tenants
from kvrelay.frontend.monitoring.requests.counts import OUTCOMES

_MINUTE_STEPS = 60 // STEP_S
_POINTS = 90
_POINT_STEPS = 3  # Behind each point of a plot. One alone has too few requests for a steady line.
STEPS_NEEDED = _POINTS + _POINT_STEPS

_Part = tuple[str, int]  # A frontend's run, and one of its steps. Its growth never changes.


class Summary:
    """An open page asks each second, on the loop that streams tokens. So only the new points are worked out."""

    def __init__(self) -> None:
        self._known: dict[tuple[float, tuple[_Part, ...]], Traffic] = {}

    def status(self, census: Census, cluster: ClusterView, health: Health) -> StatusView:
        last_minute, *history = self._spans(census)
        recent = sorted((entry for figures in census.figures for entry in figures.recent), key=lambda it: it.age_s)
        return StatusView(
            cluster=cluster,
            verdict=health.verdict,
            problem=health.problem,
            outage=health.outage,
            silent_frontends=census.silent,
            open_requests=sum(figures.open_requests for figures in census.figures),
            queued_requests=sum(figures.queued_requests for figures in census.figures),
            last_minute=last_minute,
            history=history,
            history_step_s=STEP_S,
            recent=recent[:NUM_RECENT],
            tenants=describe_tenants(census.figures),
            refused_files=census.refused_files,
        )

    def _spans(self, census: Census) -> list[Traffic]:
        """The last minute, and then each point."""
        growths: dict[_Part, Growth] = {}
        by_step, first = defaultdict[int, list[_Part]](list), inf
        for figures in census.figures:
            # Another machine's clock has another origin. Rounding down counts each of its steps in the one of ours
            # in which it ended, so the latest point is never short of a step.
            ahead = step_at(figures.taken_at - census.began_at)
            first = min(first, step_at(figures.started_at) - ahead)
            for step, growth in figures.steps:
                growths[part := (figures.run, step)] = growth
                by_step[step - ahead].append(part)
        end, known, spans = step_at(census.began_at), self._known, []
        self._known = {}
        for stop, steps in [(end, _MINUTE_STEPS), *((end - age, _POINT_STEPS) for age in reversed(range(_POINTS)))]:
            parts = tuple(part for step in range(stop - steps, stop) for part in by_step[step])
            seconds = STEP_S * max(1, min(steps, stop - first))
            traffic = known.get((seconds, parts)) or _traffic([growths[it] for it in parts], seconds, census.figures[0])
            self._known[seconds, parts] = traffic
            spans.append(traffic)
        return spans


def _traffic(growths: Sequence[Growth], seconds: float, anyone: Figures) -> Traffic:
    """All frontends have the same buckets as `anyone`."""
    if not growths:
        return Traffic(0.0, 0.0, 0.0, None, None, None, {})
    total = Growth(*(list(map(sum, zip(*part, strict=True))) for part in zip(*growths, strict=True)))
    (prompt, cached, output), (hand_overs, queue_moves) = total.tokens, total.moves
    hits = Fetched(*total.fetched).by_source(cached)
    return Traffic(
        requests_per_s=round(sum(total.outcomes) / seconds, 3),
        prompt_tokens_per_s=round(prompt / seconds, 2),
        output_tokens_per_s=round(output / seconds, 2),
        cached_share=round(cached / prompt, 4) if prompt else None,
        first_token=latency(anyone.requests.first_token.bounds, total.first_token),
        inter_token=latency(anyone.routing.inter_token.bounds, total.inter_token),
        outcomes={outcome: count for outcome, count in zip(OUTCOMES, total.outcomes, strict=True) if count},
        cached_share_by_source={name: round(tokens / prompt, 4) for name, tokens in hits.items()} if prompt else None,
        hand_overs=hand_overs,
        queue_moves=queue_moves,
    )
