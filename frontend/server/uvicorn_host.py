"""Hosts a replica with uvicorn, on the running event loop."""

import asyncio
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import uvicorn

from kvrelay.core.ports import IDLE_TIMEOUT_S, bind
from kvrelay.frontend.api.errors import encode_error
from kvrelay.frontend.http.connections import BoundedHttp
from kvrelay.frontend.server.replica import Replica

_ACCEPTED_IN_A_TURN = 8  # Of the event loop. Each takes a file before another connection can be shed for it.
_BACKLOG = 2048
# In the kernel, for each connection. With its usual megabytes, a slow reader seems not to read for minutes at a time.
_UNSENT_BYTES = 2**17
_GIVING_UP_S = 30.0
_CONNECTING_S = 1.0
_LAST_WORDS_S = 2.0  # After the drain timeout, for the errors to reach their clients.


class _Uvicorn(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # The process belongs to whoever hosts us, and so do its signals.

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        """asyncio takes one number as both the queue's length and what it accepts in a turn."""
        await super().startup(sockets)
        for listener in sockets or ():
            listener.listen(_BACKLOG)


class FrontendServer:
    def __init__(self, replica: Replica) -> None:
        self.replica, config = replica, replica.config
        settings = uvicorn.Config(
            replica.app,
            http=partial(BoundedHttp, replica.budget, replica.connection_limit, encode_error),  # type: ignore[arg-type]
            backlog=_ACCEPTED_IN_A_TURN,
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            server_header=False,
            timeout_keep_alive=IDLE_TIMEOUT_S,
        )
        self._uvicorn = _Uvicorn(settings)
        # Last, because it is given connections from here on.
        listener = bind(config.host, config.port, shared=config.frontends > 1)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _UNSENT_BYTES)
        self.port: int = listener.getsockname()[1]
        self.serving = asyncio.create_task(self._serve(listener))

    async def wait_until_connected(self) -> None:
        """Returns when the port is open and every ready worker has been heard from, or given up on."""
        while not self._uvicorn.started:  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        await self.replica.wait_until_connected(_GIVING_UP_S)

    async def drain(self) -> None:
        """Closes the port and lets open requests finish. Those that outlast the timeout get an error."""
        self._uvicorn.should_exit = True
        await asyncio.wait([self.serving], timeout=max(0, self.replica.drain_left_s()))
        self.replica.give_up()
        await asyncio.wait([self.serving], timeout=_LAST_WORDS_S)
        for connection in list(self._uvicorn.server_state.connections):  # Their clients neither send nor read.
            connection.abort()  # type: ignore[union-attr]
        self._uvicorn.force_exit = True
        await self.serving

    async def _serve(self, listener: socket.socket) -> None:
        """A frontend that joins a running cluster would refuse whatever came before it had heard from a worker."""
        await self.replica.wait_until_connected(_CONNECTING_S, warn=False)
        await self._uvicorn.serve([listener])
        self.replica.close()
