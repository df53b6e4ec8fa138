"""Hosts a replica with uvicorn, on the running event loop, which must not be the main thread's."""

import asyncio
import socket
from functools import partial

import uvicorn

from kvrelay.core.ports import IDLE_TIMEOUT_S, bind
from kvrelay.frontend.api.errors import encode_error
from kvrelay.frontend.http.uvicorn_internals import BoundedHttp, Server
from kvrelay.frontend.server.replica import Replica

_ACCEPTED_IN_A_TURN = 8  # Of the event loop. Few, as each takes a file before an idle connection can be shed for it.
# The kernel's send buffer for each connection. With the usual megabytes, a slow reader seems stalled for minutes.
_UNSENT_BYTES = 2**17
_GIVING_UP_S = 30.0
_CONNECTING_S = 1.0
_LAST_WORDS_S = 2.0  # After the drain timeout, for the errors to reach their clients.


class FrontendServer:
    def __init__(self, replica: Replica) -> None:
        self.replica, config = replica, replica.config
        protocol = partial(BoundedHttp, replica.budget, replica.connection_limit, encode_error, replica.app.note_unread)
        settings = uvicorn.Config(
            replica.app,
            http=protocol,  # type: ignore[arg-type]
            backlog=_ACCEPTED_IN_A_TURN,
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            server_header=False,
            timeout_keep_alive=IDLE_TIMEOUT_S,
        )
        self._uvicorn = Server(settings)
        # Last, because the kernel starts to queue connections on it at once.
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
        self._uvicorn.stop_accepting()
        await asyncio.wait([self.serving], timeout=max(0, self.replica.drain_left_s()))
        self.replica.give_up()
        await asyncio.wait([self.serving], timeout=_LAST_WORDS_S)
        self._uvicorn.abort()  # The clients that are left neither send nor read.
        await self.serving

    async def _serve(self, listener: socket.socket) -> None:
        """Waits for the workers first, or a frontend that joins a running cluster would refuse its first requests."""
        await self.replica.wait_until_connected(_CONNECTING_S, warn=False)
        await self._uvicorn.serve([listener])
        self.replica.close()
