"""One frontend's copy of each tenant's allowances, with no I/O.

Every frontend has the whole allowance, and takes from it what it admits and what the others report. Reports carry
running totals, so the next one makes up for any that was lost.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from kvrelay.core.errors import RateLimitError
from kvrelay.core.protocol.wire import Record
from kvrelay.core.tenants import Tenant

MINUTE_S = 60.0
_UNREPORTED_SHARE = 0.01  # Of a limit: the change at which the others are told at once.
_SILENCE_S = 3.0  # After this, a frontend's open requests are taken to have ended with it.


class Spending(NamedTuple):
    """What one frontend has admitted of one tenant's."""

    requests: int = 0
    tokens: int = 0
    open: int = 0
    # What is gone from the allowances, by all frontends. For one that has just started.
    used_requests: float = 0.0
    used_tokens: float = 0.0


class Report(Record):
    sender: str
    tenants: dict[str, Spending]
    is_whole: bool


@dataclass(slots=True)
class Allowance:
    """A token bucket, which holds a minute's worth and refills evenly. It may be overdrawn."""

    limit: int = 0  # 0: there is none.
    used: float = 0.0
    spent_here: int = 0

    def refill(self, limit: int | None, seconds: float) -> None:
        self.used = max(0.0, self.used - self.limit * seconds / MINUTE_S) if limit and self.limit else 0.0
        self.limit = limit or 0

    def take(self, amount: int) -> None:
        self.used += amount
        self.spent_here += amount

    def wait_s(self, amount: int) -> float:
        """Until it holds that much."""
        return max(0.0, self.used + amount - self.limit) * MINUTE_S / self.limit if self.limit else 0.0


class Output(Protocol):
    @property
    def num_tokens(self) -> int: ...


@dataclass(slots=True, eq=False)
class Account:
    tenant: Tenant
    refilled_at: float
    requests: Allowance = field(default_factory=Allowance)
    tokens: Allowance = field(default_factory=Allowance)
    tickets: "set[Ticket]" = field(default_factory=set)
    reported: Spending = field(default_factory=Spending)


@dataclass(slots=True, eq=False)
class Ticket:
    """An open request."""

    account: Account
    output: Output | None = None
    charged: int = 0  # Of its output's tokens.


class _Peer(NamedTuple):
    heard_at: float
    tenants: dict[str, Spending]


class Limiter:
    def __init__(self, name: str, send: Callable[[Report], None], clock: Callable[[], float]) -> None:
        """`name` must be new for each process. `send` tells every other frontend."""
        self._name = name
        self._send = send
        self._clock = clock
        self._accounts: dict[str, Account] = {}
        self._peers: dict[str, _Peer] = {}

    @property
    def has_peers(self) -> bool:
        return bool(self._peers)

    def account(self, tenant: Tenant) -> Account:
        """As it is now, under the tenant's present limits."""
        now = self._clock()
        if (account := self._accounts.get(tenant.name)) is None:
            account = self._accounts[tenant.name] = Account(tenant, now)
        seconds, account.refilled_at, account.tenant = now - account.refilled_at, now, tenant
        account.requests.refill(tenant.requests_per_minute, seconds)
        account.tokens.refill(tenant.tokens_per_minute, seconds)
        return account

    def is_crowded(self, account: Account) -> bool:
        if not (most := account.tenant.max_concurrent):
            return False
        name = account.tenant.name
        elsewhere = sum(peer.tenants[name].open for peer in self._peers.values() if name in peer.tenants)
        return len(account.tickets) + elsewhere >= most

    def open(self, account: Account) -> Ticket:
        """Raises `RateLimitError`, or else `close` must follow."""
        tenant = account.tenant
        if wait_s := account.requests.wait_s(1):
            raise _refusal(tenant, "requests-per-minute", account.requests.limit, wait_s)
        if self.is_crowded(account):
            message = f"The tenant {tenant.name} has reached its max-concurrent of {tenant.max_concurrent}."
            raise RateLimitError(f"{message} Try again when a request has ended.", "max-concurrent", 1.0)
        account.requests.take(1)
        account.tickets.add(ticket := Ticket(account))
        self._report_if_due(account)
        return ticket

    def check_prompt(self, account: Account, tokens: int) -> None:
        tenant, limit = account.tenant, account.tokens.limit
        if limit and tokens > limit:
            message = f"The prompt has {tokens} tokens, and the tokens-per-minute of {tenant.name} is {limit}."
            raise RateLimitError(f"{message} Shorten the prompt.", "tokens-per-minute", MINUTE_S, should_retry=False)
        if wait_s := account.tokens.wait_s(tokens):
            raise _refusal(tenant, "tokens-per-minute", limit, max(wait_s, account.requests.wait_s(1)))

    def charge(self, ticket: Ticket, prompt_tokens: int, output: Output) -> None:
        """For a request that has been sent on. Its output is charged as it grows."""
        ticket.output = output
        ticket.account.tokens.take(prompt_tokens)
        self._report_if_due(ticket.account)

    def close(self, ticket: Ticket) -> None:
        account = self.account(ticket.account.tenant)
        account.tickets.remove(ticket)
        _charge_output(ticket)
        self._report_if_due(account)

    def tick(self, tenants: Mapping[str, Tenant]) -> None:
        """Charges what the open requests have generated, and reports on every tenant."""
        lately = self._clock() - _SILENCE_S
        self._peers = {name: peer for name, peer in self._peers.items() if peer.heard_at > lately}
        for name, account in self._accounts.items():
            for ticket in self.account(tenants.get(name, account.tenant)).tickets:
                _charge_output(ticket)
        self._send(Report(self._name, {name: _report(it) for name, it in self._accounts.items()}, True))

    def receive(self, report: Report, tenants: Mapping[str, Tenant]) -> None:
        if (peer := self._peers.get(report.sender)) is None and not report.is_whole:
            return
        known = peer.tenants if peer else {}
        self._peers[report.sender] = _Peer(self._clock(), known)
        for name, new in report.tenants.items():
            old, known[name] = known.get(name, Spending()), new
            if (tenant := tenants.get(name)) is None or (peer and old[:2] == new[:2]):
                continue
            account = self.account(tenant)
            if peer:
                account.requests.used += new.requests - old.requests
                account.tokens.used += new.tokens - old.tokens
            else:  # One of the two has just started, and has missed what the other knows.
                account.requests.used = max(account.requests.used, new.used_requests)
                account.tokens.used = max(account.tokens.used, new.used_tokens)

    def _report_if_due(self, account: Account) -> None:
        last, requests, tokens, most = account.reported, account.requests, account.tokens, account.tenant.max_concurrent
        if (
            0 < _UNREPORTED_SHARE * requests.limit <= requests.spent_here - last.requests
            or 0 < _UNREPORTED_SHARE * tokens.limit <= tokens.spent_here - last.tokens
            or (most and _UNREPORTED_SHARE * most <= abs(len(account.tickets) - last.open))
        ):
            self._send(Report(self._name, {account.tenant.name: _report(account)}, False))


def _report(account: Account) -> Spending:
    requests, tokens = account.requests, account.tokens
    account.reported = Spending(
        requests.spent_here, tokens.spent_here, len(account.tickets), requests.used, tokens.used
    )
    return account.reported


def _charge_output(ticket: Ticket) -> None:
    if ticket.output:
        before, ticket.charged = ticket.charged, ticket.output.num_tokens
        ticket.account.tokens.take(ticket.charged - before)


def _refusal(tenant: Tenant, limit: str, amount: int, wait_s: float) -> RateLimitError:
    message = f"The tenant {tenant.name} has reached its {limit} of {amount}. Try again in {wait_s:.1f} s."
    return RateLimitError(message, limit, wait_s)
