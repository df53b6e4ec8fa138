"""One frontend, whatever hosts it: its ASGI app, its routers, and how it ends. Use it on one event loop."""

import asyncio
import logging
import time
from collections.abc import Mapping
from math import inf

from kvrelay.core.config import ServeConfig
from kvrelay.core.errors import UnavailableError
from kvrelay.core.protocol.membership import Member, Membership
from kvrelay.frontend.http.connection_limit import ConnectionLimit
from kvrelay.frontend.monitoring.monitor import Monitor
from kvrelay.frontend.preprocessing.served_model import ServedModel
from kvrelay.frontend.preprocessing.versions import Versions
from kvrelay.frontend.rate_limits.limits import RateLimits
from kvrelay.frontend.server.app import Frontend
from kvrelay.frontend.tracing.tracer import Tracer
from kvrelay.router.worker_sets import Routers

logger = logging.getLogger(__name__)

_SHEDDING_S = 0.05  # For shed connections to give their files back.


class Replica:
    def __init__(
        self,
        name: str,
        node: str,
        model: ServedModel,
        secret: bytes,
        version: int = 0,
        trace_variables: Mapping[str, str] | None = None,
    ) -> None:
        """`name` is its id in the membership, and `node` the address on which other frontends can reach it."""
        self.name = name
        self.routers = Routers(secret)
        self.versions = Versions(self.routers, version, model)
        self._tracer = Tracer(name, self.versions)
        self._tracer.add_version(model, trace_variables or {})
        self._monitor = Monitor(name, node, self.routers, secret)
        self.peer_address = self._monitor.address
        self._limits = RateLimits(node, secret)
        self.limits_address = self._limits.address
        self.app = Frontend(self.versions, self._monitor, self._limits)
        self.app.observers.append(self._tracer.note_end)
        self._tracer.follow_versions()
        self.budget = self.app.budget
        self.connection_limit = ConnectionLimit()  # For a host that shows us its connections.
        self._drain_deadline = inf
        self._postponed: Membership | None = None
        self._closed = False

    @property
    def config(self) -> ServeConfig:
        return self.versions.current.config

    @property
    def unheard(self) -> list[Member]:
        """The ready workers that it has not heard from."""
        return [it.member for it in self.routers.workers if it.member.state == "ready" and not it.live]

    def add_version(self, number: int, model: ServedModel, trace_variables: Mapping[str, str] | None = None) -> None:
        """It counts from the next membership on."""
        self._tracer.add_version(model, trace_variables or {})
        self.app.add_version(model)
        self.versions.loaded[number] = model

    def set_membership(self, membership: Membership) -> None:
        if self._closed:
            return
        if self._postponed:
            self._postponed = membership
        elif self.connection_limit.reserve_for(membership):
            self._postponed = membership
            asyncio.get_running_loop().call_later(_SHEDDING_S, self._take_postponed)
        else:
            self.versions.set_membership(membership)
            self.app.follow_versions()
            self._tracer.follow_versions()

    def _take_postponed(self) -> None:
        membership, self._postponed = self._postponed, None
        assert membership is not None
        self.set_membership(membership)

    async def wait_until_connected(self, timeout_s: float, *, warn: bool = True) -> None:
        """Returns when every ready worker has been heard from, or after that time."""
        deadline = time.monotonic() + timeout_s
        while (silent := self.unheard) and time.monotonic() < deadline:  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        if silent and warn:
            places = ", ".join(f"{target} at {address}" for it in silent for target, address in it.targets.items())
            logger.warning("No answer in %g s from %s. Is a firewall in the way?", timeout_s, places)

    async def finish_requests(self) -> None:
        """Fails /health and refuses new requests. Returns when the admitted ones have ended."""
        self.routers.refuse_requests()
        while self.routers.num_open_requests and self.drain_left_s() > 0:  # noqa: ASYNC110
            await asyncio.sleep(0.02)
        self.give_up()
        await self._tracer.flush()  # Not every host calls `close` before it ends the process.

    def drain_left_s(self) -> float:
        """The timeout runs from the first call."""
        self._drain_deadline = min(self._drain_deadline, time.monotonic() + self.config.drain_timeout_s)
        return self._drain_deadline - time.monotonic()

    def give_up(self) -> None:
        self.routers.refuse_requests()
        for dispatcher in self.routers.dispatchers:
            dispatcher.fail_all(UnavailableError("The server shut down before the reply was finished."))

    def close(self) -> None:
        self._closed = True
        self._monitor.close()
        self._limits.close()
        self.routers.close()
        self._tracer.close()
