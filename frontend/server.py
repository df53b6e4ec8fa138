"""Hosts the app with uvicorn, on the running event loop."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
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


class _Uvicorn(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # The process belongs to whoever hosts us, and so do its signals.


class FrontendServer:
    def __init__(self, config: ServeConfig, checkpoint: Checkpoint, tokenizer_folder: Path, secret: bytes) -> None:
        tokenizer = Tokenizer(tokenizer_folder, config.trust_remote_code)
        listener = bind(config.host, config.port, shared=config.frontends > 1)
        self.port: int = listener.getsockname()[1]
        self._drain_timeout_s = config.drain_timeout_s
        self._router = Router(config, secret)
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
            timeout_graceful_shutdown=int(config.drain_timeout_s) + 2,
        )
        self._uvicorn = _Uvicorn(settings)
        self.serving = asyncio.create_task(self._uvicorn.serve([listener]))

    def set_membership(self, membership: Membership) -> None:
        self._router.set_membership(membership)

    async def wait_until_connected(self) -> None:
        """Returns when the port is open and every ready worker has been heard from."""
        fleet = self._router.dispatcher.fleet
        while not self._uvicorn.started or not all(  # noqa: ASYNC110
            worker.live for worker in fleet.workers.values() if worker.member.state == "ready"
        ):
            await asyncio.sleep(0.01)

    async def drain(self) -> None:
        """Closes the port and lets open requests finish. Those that outlast the timeout get an error."""
        self._uvicorn.should_exit = True
        await asyncio.wait([self.serving], timeout=self._drain_timeout_s)
        self._router.dispatcher.fail_all(UnavailableError("The server shut down before the reply was finished."))
        await self.serving
        self._router.close()
