"""The records of a frontend's latest requests, which a lookup searches."""

from collections import deque
from collections.abc import Iterator

from kvrelay.frontend.monitoring.reply_models import RequestRecord

Ended = tuple[float, RequestRecord]  # With the monotonic time of its end.

_DROPPED_AT_ONCE = 64  # So that few requests pay for finding the tenant that has the most.


class Archive:
    """When it is full, the tenant that has the most records loses its oldest, so a busy one displaces only its own.

    It has no index, since every request would pay for one, and few are ever looked up.
    """

    def __init__(self, capacity: int) -> None:
        self._room = capacity
        self._by_tenant: dict[str | None, deque[Ended]] = {}

    def add(self, ended: Ended) -> None:
        if not self._room:
            self._make_room()
        self._room -= 1
        if (records := self._by_tenant.get(tenant := ended[1].tenant)) is None:
            records = self._by_tenant[tenant] = deque()
        records.append(ended)

    def find(self, wanted: str, tenant: str | None) -> Iterator[Ended]:
        """By either id, among one tenant's records or, with None, among all."""
        for records in self._by_tenant.values() if tenant is None else [self._by_tenant.get(tenant, deque())]:
            yield from [it for it in records if it[1].id == wanted or it[1].reply_id == wanted]

    def _make_room(self) -> None:
        records = max(self._by_tenant.values(), key=len)
        self._room = min(_DROPPED_AT_ONCE, len(records) // 4 + 1)
        for _ in range(self._room):
            _, dropped = records.popleft()
        if not records:
            del self._by_tenant[dropped.tenant]
