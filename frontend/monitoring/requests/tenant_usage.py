"""One frontend's usage by tenant, in all and in the last minute."""

from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Mapping

from msgspec.structs import replace

from kvrelay.core.protocol.wire import Record
from kvrelay.core.tenants import Tenant
from kvrelay.frontend.monitoring.reply_models import RequestRecord
from kvrelay.frontend.monitoring.requests.counts import Tally, TenantCounts
from kvrelay.frontend.monitoring.visit import Visit

_WINDOW_S = 60.0
_MARK_S = 2.0  # Between two marks. The window is longer by up to this.
_LINGER_S = 300.0  # A tenant that has left the file is reported for this long, so that its last counts are scraped.


class TenantFigures(Record):
    tenant: Tenant | None  # None once it has left the file.
    counts: TenantCounts
    open_requests: int
    last_minute: Tally


class UsageFigures(Record):
    tenants: dict[str, TenantFigures]
    window_s: float  # How long `last_minute` really is.


class TenantUsage:
    """Nothing is counted for a token. The output of open requests is read from them when figures are taken."""

    def __init__(self, now: float) -> None:
        self.counts: defaultdict[str, TenantCounts] = defaultdict(TenantCounts)
        self._missed_since: dict[str, float] = {}
        self._marks: deque[tuple[float, dict[str, Tally]]] = deque([(now, {})])  # Earlier totals, the oldest first.

    def add(self, tenant: str, record: RequestRecord, seconds: float) -> None:
        counts, outcome = self.counts[tenant], record.outcome
        assert outcome != "running"
        counts.outcomes[outcome] = counts.outcomes.get(outcome, 0) + 1
        if outcome == "ok":
            counts.add_success(record, seconds)
        elif outcome == "limited" and record.cause:
            counts.limited[record.cause] = counts.limited.get(record.cause, 0) + 1
        if outcome in ("ok", "cancelled") or record.output_tokens:  # Any other got nothing for its prompt.
            counts.prompt_tokens += record.prompt_tokens
            counts.cached_tokens += record.cached_tokens
            counts.output_tokens += record.output_tokens

    def figures(self, in_file: Mapping[str, Tenant], running: Iterable[Visit], now: float) -> UsageFigures:
        """It must be called every few seconds, as it also notes where a later minute begins."""
        num_open, output = Counter[str](), Counter[str]()
        for visit in running:
            if visit.tenant and visit.generation:
                num_open[visit.tenant.name] += 1
                output[visit.tenant.name] += visit.generation.num_tokens
        self._follow([*in_file, *num_open], now)
        counts = {name: replace(it, output_tokens=it.output_tokens + output[name]) for name, it in self.counts.items()}
        totals = {name: Tally.of(it) for name, it in counts.items()}
        began_at, before = self._mark(totals, now)
        lately = {name: total - before[name] if name in before else total for name, total in totals.items()}
        tenants = {
            name: TenantFigures(in_file.get(name), counts[name], num_open[name], lately[name]) for name in counts
        }
        return UsageFigures(tenants, max(_MARK_S, now - began_at))

    def _follow(self, present: list[str], now: float) -> None:
        for name in present:
            if name not in self.counts:
                self.counts[name] = TenantCounts()
        self._missed_since = {name: self._missed_since.get(name, now) for name in self.counts.keys() - present}
        for name, since in self._missed_since.items():
            if now - since > _LINGER_S:
                del self.counts[name]
                for _, totals in self._marks:
                    totals.pop(name, None)

    def _mark(self, totals: dict[str, Tally], now: float) -> tuple[float, dict[str, Tally]]:
        """Returns the latest mark that is a minute old, or else the first."""
        marks = self._marks
        if now // _MARK_S > marks[-1][0] // _MARK_S:
            marks.append((now, totals))
        while len(marks) > 1 and marks[1][0] <= now - _WINDOW_S:
            marks.popleft()
        return marks[0]
