"""Each tenant's usage over all frontends, for GET /status."""

from collections import defaultdict
from collections.abc import Sequence
from functools import reduce
from operator import add

from kvrelay.core.protocol.wire import PRIORITIES
from kvrelay.frontend.monitoring.frontend_counts import Figures
from kvrelay.frontend.monitoring.reply_models import TenantCard, TenantTraffic
from kvrelay.frontend.monitoring.reports.percentiles import latency
from kvrelay.frontend.monitoring.requests.counts import OUTCOMES
from kvrelay.frontend.monitoring.requests.tenant_usage import TenantFigures


def describe_tenants(everyone: Sequence[Figures]) -> list[TenantCard]:
    by_name = defaultdict[str, list[TenantFigures]](list)
    for figures in everyone:
        for name, part in figures.usage.tenants.items():
            by_name[name].append(part)
    seconds = max(figures.usage.window_s for figures in everyone)  # A frontend that has just started has less.
    return [_card(name, parts, seconds) for name, parts in sorted(by_name.items())]


def _card(name: str, parts: list[TenantFigures], seconds: float) -> TenantCard:
    tenant = next((part.tenant for part in parts if part.tenant), None)
    minute, anyone = reduce(add, (part.last_minute for part in parts)), parts[0].counts
    prompt, cached, output = minute.tokens
    return TenantCard(
        name=name,
        priority=PRIORITIES[tenant.priority] if tenant else None,
        weight=tenant.weight if tenant else None,
        open_requests=sum(part.open_requests for part in parts),
        requests=sum(sum(part.counts.outcomes.values()) for part in parts),
        prompt_tokens=sum(part.counts.prompt_tokens for part in parts),
        cached_tokens=sum(part.counts.cached_tokens for part in parts),
        output_tokens=sum(part.counts.output_tokens for part in parts),
        last_minute=TenantTraffic(
            prompt_tokens_per_s=round(prompt / seconds, 2),
            output_tokens_per_s=round(output / seconds, 2),
            cached_share=round(cached / prompt, 4) if prompt else None,
            first_token=latency(anyone.first_token.bounds, minute.first_token),
            duration=latency(anyone.duration.bounds, minute.duration),
            outcomes={outcome: count for outcome, count in zip(OUTCOMES, minute.outcomes, strict=True) if count},
        ),
    )
