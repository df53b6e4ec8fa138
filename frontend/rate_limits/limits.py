"""Holds a frontend's requests to their tenants' limits. Use it on one event loop."""

import asyncio
import secrets
import time
from collections.abc import Mapping
from math import inf

from kvrelay.core.errors import RateLimitError, RequestError
from kvrelay.core.protocol.membership import Membership
from kvrelay.core.tenants import Tenant
from kvrelay.frontend.api.errors import is_anthropic
from kvrelay.frontend.generation.generation import Generation
from kvrelay.frontend.monitoring.monitor import KeysInForce
from kvrelay.frontend.monitoring.visit import Visit
from kvrelay.frontend.rate_limits.gossip import Gossip
from kvrelay.frontend.rate_limits.headers import allowance_headers, retry_headers
from kvrelay.frontend.rate_limits.limiter import Limiter, Report, Ticket

_TICK_S = 0.25
# A client may send its next request before the end of its last one is known here, so max-concurrent waits this long.
_GRACE_S = 0.05
_CATCHING_UP_S = 1.0  # The longest that a new frontend waits to hear what is left of the allowances.


class RateLimits:
    def __init__(self, node: str, secret: bytes) -> None:
        self._gossip = Gossip(node, secret, self._receive)
        self.address = self._gossip.address
        self._limiter = Limiter(secrets.token_hex(8), self._gossip.send, time.monotonic)
        self._keys: KeysInForce | None = None
        self._tickets: dict[int, Ticket] = {}  # By the visit's `id()`.
        self._caught_up_by = inf
        self._timer: asyncio.TimerHandle | None = None

    def follow(self, keys: KeysInForce | None, membership: Membership) -> None:
        """With no keys, which stands for no tenants file, it neither sends nor hears anything."""
        self._keys = keys
        others = (it.limits_address for it in membership.frontends if it.state != "lost")
        self._gossip.set_peers(set(others) if keys else set())
        if self._gossip.has_peers:
            self._caught_up_by = min(self._caught_up_by, time.monotonic() + _CATCHING_UP_S)
        if keys and not self._timer:
            self._tick()

    async def admit(self, visit: Visit, tenant: Tenant) -> None:
        """Counts the request, or raises `RateLimitError`. Call it before the body is read."""
        self._gossip.read()
        while not self._limiter.has_peers and time.monotonic() < self._caught_up_by < inf:  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        account = self._limiter.account(tenant)
        if self._limiter.is_crowded(account):
            await asyncio.sleep(_GRACE_S)
            self._gossip.read()
            account = self._limiter.account(tenant)
        self._tickets[id(visit)] = self._limiter.open(account)

    def check_prompt(self, visit: Visit, tokens: int) -> None:
        """Raises `RateLimitError` if the tenant has too few tokens left."""
        if (tenant := self._tickets[id(visit)].account.tenant).tokens_per_minute:
            self._gossip.read()
            self._limiter.check_prompt(self._limiter.account(tenant), tokens)

    def charge(self, visit: Visit, prompt_tokens: int, generation: Generation) -> None:
        self._limiter.charge(self._tickets[id(visit)], prompt_tokens, generation)

    def describe(self, visit: Visit, tenant: Tenant, error: RequestError | None = None) -> None:
        """Gives its reply the headers of the allowances as they are now."""
        account = ticket.account if (ticket := self._tickets.get(id(visit))) else self._limiter.account(tenant)
        headers = allowance_headers(account, is_anthropic=is_anthropic(visit.path))
        visit.reply_headers = headers + retry_headers(error) if isinstance(error, RateLimitError) else headers

    def note_end(self, visit: Visit) -> None:
        if ticket := self._tickets.pop(id(visit), None):
            self._limiter.close(ticket)

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._gossip.close()

    @property
    def _tenants(self) -> Mapping[str, Tenant]:
        return self._keys.tenants if self._keys else {}

    def _receive(self, report: Report) -> None:
        self._limiter.receive(report, self._tenants)

    def _tick(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(_TICK_S, self._tick) if self._keys else None
        self._limiter.tick(self._tenants)
