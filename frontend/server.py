"""Hosts the app with uvicorn, on the running event loop."""

import asyncio
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager
from math import inf
from pathlib import Path

import uvicorn

from kvrelay.core.checkpoint import Checkpoint
from kvrelay.core.config import ServeConfig
from kvrelay.core.errors import UnavailableError
from kvrelay.core.ports import bind
from kvrelay.core.tokenizer import Tokenizer
from kvrelay.core.wire import Membership
from kvrelay.frontend.app import Frontend
from kvrelay.frontend.connections import BoundedHttp
from kvrelay.router.links import Router

_CONNECTING_S = 1.0
_LAST_WORDS_S = 2.0  # After the drain timeout, for the errors to reach their clients.


class _Uvicorn(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # The process belongs to whoever hosts us, and so do its signals.


class FrontendServer:
    def __init__(
        self,
        config: ServeConfig,
        checkpoint: Checkpoint,
        tokenizer_folder: Path,
        secret: bytes,
        membership: Membership | None = None,
    ) -> None:
        tokenizer = Tokenizer(tokenizer_folder, config.trust_remote_code)
        self._drain_timeout_s = config.drain_timeout_s
        self._drain_deadline = inf
        self._router = Router(config, secret)
        self._router.set_membership(membership or Membership())
        frontend = Frontend(config, checkpoint, tokenizer, self._router)
        self.family = frontend.family.summary
        settings = uvicorn.Config(
            frontend.app,
            http=BoundedHttp,
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            server_header=False,
            timeout_keep_alive=75,  # Longer than clients' and load balancers', so that they close first.
        )
        self._uvicorn = _Uvicorn(settings)
        # Last, because on a shared port it is given connections from here on.
        listener = bind(config.host, config.port, shared=config.frontends > 1)
        self.port: int = listener.getsockname()[1]
        self.serving = asyncio.create_task(self._serve(listener))

    def set_membership(self, membership: Membership) -> None:
        if not self.serving.done():
            self._router.set_membership(membership)

    async def wait_until_connected(self) -> None:
        """Returns when the port is open and every ready worker has been heard from."""
        while not (self._uvicorn.started and self._is_connected):  # noqa: ASYNC110
            await asyncio.sleep(0.01)

    async def finish_requests(self) -> None:
        """Fails /health and refuses new requests, with the port open. Returns when the admitted ones have ended."""
        dispatcher = self._router.dispatcher
        dispatcher.closed = True
        while dispatcher.flights and self._drain_left_s() > 0:  # noqa: ASYNC110
            await asyncio.sleep(0.02)
        self._give_up()

    async def drain(self) -> None:
        """Closes the port and lets open requests finish. Those that outlast the timeout get an error."""
        self._uvicorn.should_exit = True
        await asyncio.wait([self.serving], timeout=max(0, self._drain_left_s()))
        self._give_up()
        await asyncio.wait([self.serving], timeout=_LAST_WORDS_S)
        for connection in list(self._uvicorn.server_state.connections):  # Their clients neither send nor read.
            connection.transport.abort()
        self._uvicorn.force_exit = True
        await self.serving

    async def _serve(self, listener: socket.socket) -> None:
        """A frontend that joins a running cluster would refuse whatever came before it had heard from a worker."""
        deadline = time.monotonic() + _CONNECTING_S
        while not self._is_connected and time.monotonic() < deadline:  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        await self._uvicorn.serve([listener])
        self._router.close()

    @property
    def _is_connected(self) -> bool:
        workers = self._router.dispatcher.fleet.workers.values()
        return all(worker.live for worker in workers if worker.member.state == "ready")

    def _drain_left_s(self) -> float:
        """The timeout runs from the first call."""
        self._drain_deadline = min(self._drain_deadline, time.monotonic() + self._drain_timeout_s)
        return self._drain_deadline - time.monotonic()

    def _give_up(self) -> None:
        self._router.dispatcher.closed = True
        self._router.dispatcher.fail_all(UnavailableError("The server shut down before the reply was finished."))
