"""One frontend, whatever hosts it: its ASGI app, its router, and how it ends. Use it on one event loop."""

import asyncio
import logging
import time
from math import inf
from pathlib import Path

from kvrelay.core.checkpoint import Checkpoint
from kvrelay.core.config import ServeConfig
from kvrelay.core.errors import UnavailableError
from kvrelay.core.tokenizer import Tokenizer
from kvrelay.core.wire import Membership
from kvrelay.frontend.app import Frontend
from kvrelay.frontend.connection_limit import ConnectionLimit
from kvrelay.frontend.monitoring.monitor import Monitor
from kvrelay.router.links import Router

logger = logging.getLogger(__name__)

_SHEDDING_S = 0.05  # For shed connections to give their files back.


class Replica:
    def __init__(
        self, name: str, node: str, config: ServeConfig, checkpoint: Checkpoint, tokenizer_folder: Path, secret: bytes
    ) -> None:
        """`name` is its id in the membership, and `node` the address on which other frontends can reach it."""
        tokenizer = Tokenizer(tokenizer_folder, config.trust_remote_code)
        self.name = name
        self.config = config
        self._router = Router(config, secret)
        self._monitor = Monitor(name, node, config, self._router, secret)
        self.peer_address = self._monitor.address
        frontend = Frontend(config, checkpoint, tokenizer, self._router, self._monitor)
        self.app = frontend.app
        self.budget = frontend.budget
        self.connection_limit = ConnectionLimit()  # For a host that shows us its connections.
        self.family = frontend.family.summary
        self._drain_deadline = inf
        self._postponed: Membership | None = None
        self._closed = False

    def set_membership(self, membership: Membership) -> None:
        if self._closed:
            return
        if self._postponed:
            self._postponed = membership
        elif self.connection_limit.reserve_for(membership):
            self._postponed = membership
            asyncio.get_running_loop().call_later(_SHEDDING_S, self._take_postponed)
        else:
            self._router.set_membership(membership)

    def _take_postponed(self) -> None:
        membership, self._postponed = self._postponed, None
        assert membership is not None
        self.set_membership(membership)

    async def wait_until_connected(self, timeout_s: float, *, warn: bool = True) -> None:
        """Returns when every ready worker has been heard from, or after that time."""
        deadline, fleet = time.monotonic() + timeout_s, self._router.dispatcher.fleet
        while True:
            silent = [it.member for it in fleet.workers.values() if it.member.state == "ready" and not it.live]
            if not silent or time.monotonic() >= deadline:
                break
            await asyncio.sleep(0.01)
        if silent and warn:
            places = ", ".join(f"{member.id} at {member.address}" for member in silent)
            logger.warning("No answer in %g s from %s. Is a firewall in the way?", timeout_s, places)

    async def finish_requests(self) -> None:
        """Fails /health and refuses new requests. Returns when the admitted ones have ended."""
        dispatcher = self._router.dispatcher
        dispatcher.closed = True
        while dispatcher.flights and self.drain_left_s() > 0:  # noqa: ASYNC110
            await asyncio.sleep(0.02)
        self.give_up()

    def drain_left_s(self) -> float:
        """The timeout runs from the first call."""
        self._drain_deadline = min(self._drain_deadline, time.monotonic() + self.config.drain_timeout_s)
        return self._drain_deadline - time.monotonic()

    def give_up(self) -> None:
        self._router.dispatcher.closed = True
        self._router.dispatcher.fail_all(UnavailableError("The server shut down before the reply was finished."))

    def close(self) -> None:
        self._closed = True
        self._monitor.close()
        self._router.close()
