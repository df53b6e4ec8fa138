"""How the frontends ask each other for their figures."""

import asyncio
import logging
from collections.abc import Callable

import msgspec
import zmq
import zmq.asyncio

from kvrelay.core.process import background
from kvrelay.core.process.tracebacks import without_messages
from kvrelay.core.protocol import sockets
from kvrelay.frontend.monitoring.frontend_counts import Figures

logger = logging.getLogger(__name__)

PATIENCE_S = 1.0

_decoder = msgspec.msgpack.Decoder(Figures)


class Peers:
    def __init__(self, node: str, secret: bytes, own_figures: Callable[[], Figures]) -> None:
        self._secret = secret
        self._own_figures = own_figures
        self._context = zmq.asyncio.Context()
        self._server = self._context.socket(zmq.ROUTER)
        self.address = sockets.listen(self._server, node, secret)
        self._answering = background.start_task("answering other frontends", self._answer())

    async def ask(self, address: str) -> Figures | None:
        """None if no answer comes in time. Each question has its own connection, so no late answer is taken for new."""
        if self._context.closed:
            return None
        with self._context.socket(zmq.DEALER) as socket:
            try:
                sockets.connect(socket, address, self._secret)
                await socket.send(b"")
                # If this loop was the slow one, the answer is waiting although the time is up.
                if await socket.poll(int(PATIENCE_S * 1000)) or int(socket.get(zmq.EVENTS)) & zmq.POLLIN:
                    return _decoder.decode(await socket.recv())
            except (zmq.ZMQError, msgspec.DecodeError) as error:
                logger.warning("Another frontend's figures could not be read: %s", error)
        return None

    def ask_self(self) -> Figures:
        """A copy, which stays as it is while the counting goes on."""
        return _decoder.decode(msgspec.msgpack.encode(self._own_figures()))

    def close(self) -> None:
        self._answering.cancel()
        self._context.destroy(linger=0)

    async def _answer(self) -> None:
        while True:
            asker, *_ = await self._server.recv_multipart()
            try:
                await self._server.send_multipart([asker, msgspec.msgpack.encode(self._own_figures())])
            except Exception as bug:  # The next question must still be read.
                logger.error("Another frontend could not be answered.\n%s", without_messages(bug))
            await asyncio.sleep(0)  # Neither call above yields while questions are waiting.
