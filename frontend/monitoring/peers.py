"""How the frontends ask each other for their figures, and for their records of a request."""

import asyncio
import logging
from collections.abc import Callable
from typing import TypeVar

import msgspec
import zmq
import zmq.asyncio

from kvrelay.core.process import background
from kvrelay.core.process.tracebacks import without_messages
from kvrelay.core.protocol import sockets
from kvrelay.frontend.monitoring.frontend_counts import Figures
from kvrelay.frontend.monitoring.reply_models import RequestRecord

T = TypeVar("T")

logger = logging.getLogger(__name__)

PATIENCE_S = 1.0

_figures = msgspec.msgpack.Decoder(Figures)
_lookup = msgspec.msgpack.Decoder(tuple[str, str | None])  # An id and a tenant. An empty question asks for figures.
_records = msgspec.msgpack.Decoder(list[RequestRecord])


class Peers:
    def __init__(
        self,
        node: str,
        secret: bytes,
        own_figures: Callable[[], Figures],
        own_records: Callable[[str, str | None], list[RequestRecord]],
    ) -> None:
        self._secret = secret
        self._own_figures = own_figures
        self._own_records = own_records
        self._context = zmq.asyncio.Context()
        self._server = self._context.socket(zmq.ROUTER)
        self.address = sockets.listen(self._server, node, secret)
        self._answering = background.start_task("answering other frontends", self._answer())

    async def ask(self, address: str) -> Figures | None:
        return await self._ask(address, b"", _figures)

    async def look_up(self, address: str, wanted: str, tenant: str | None) -> list[RequestRecord] | None:
        return await self._ask(address, msgspec.msgpack.encode((wanted, tenant)), _records)

    def ask_self(self) -> Figures:
        """A copy, which stays as it is while the counting goes on."""
        return _figures.decode(msgspec.msgpack.encode(self._own_figures()))

    def close(self) -> None:
        self._answering.cancel()
        self._context.destroy(linger=0)

    async def _ask(self, address: str, question: bytes, decoder: msgspec.msgpack.Decoder[T]) -> T | None:
        """None if no answer comes in time. Each question has its own connection, so no late answer is taken for new."""
        if self._context.closed:
            return None
        with self._context.socket(zmq.DEALER) as socket:
            try:
                sockets.connect(socket, address, self._secret)
                await socket.send(question)
                # If this loop was the slow one, the answer is waiting although the time is up.
                if await socket.poll(int(PATIENCE_S * 1000)) or sockets.has_message(socket):
                    return decoder.decode(await socket.recv())
            except (zmq.ZMQError, msgspec.DecodeError) as error:
                logger.warning("Another frontend's answer could not be read: %s", error)
        return None

    async def _answer(self) -> None:
        while True:
            asker, *_, question = await self._server.recv_multipart()
            try:
                answer = self._own_records(*_lookup.decode(question)) if question else self._own_figures()
                await self._server.send_multipart([asker, msgspec.msgpack.encode(answer)])
            except Exception as bug:  # The next question must still be read.
                logger.error("Another frontend could not be answered.\n%s", without_messages(bug))
            await asyncio.sleep(0)  # Neither call above yields while questions are waiting.
