"""How a response's body is delimited: in chunks, or for HTTP/1.0 by the end of the connection."""

import asyncio
from typing import Any

from uvicorn.protocols.http.flow_control import FlowControl
from uvicorn.protocols.http.httptools_impl import RequestResponseCycle


class StreamWriter:
    """The `BodyWriter` of a response with no stated length."""

    def __init__(self, transport: asyncio.Transport, flow: FlowControl, *, chunked: bool) -> None:
        self._transport = transport
        self._flow = flow
        self._chunked = chunked
        self._pieces: list[bytes] = []
        self._call_soon = asyncio.get_running_loop().call_soon

    def is_ready(self) -> bool:
        return not (self._flow.write_paused or self._transport.is_closing())

    def write(self, data: bytes) -> None:
        """One system call takes all that this turn of the loop brings. A task that is woken later runs after it."""
        if not self._pieces:
            self._call_soon(self._flush)
        self._pieces.append(data)

    def _flush(self) -> None:
        data, self._pieces = b"".join(self._pieces), []
        if not self._transport.is_closing():
            self._transport.write(b"%x\r\n%b\r\n" % (len(data), data) if self._chunked else data)


class ClosingCycle(RequestResponseCycle):
    """An exchange that may be its connection's last: HTTP/1.0, `Connection: close` or `Expect: 100-continue`.

    uvicorn sends chunks even to HTTP/1.0. It also closes a socket on which a refused body is still arriving, and
    the kernel's reset then destroys the refusal, so that nginx reports a 502 in place of a 401 or a 413.
    """

    lingers = False  # The response is over, and the connection is to be closed once the client stops sending.

    async def send(self, message: Any) -> None:
        if message["type"] == "http.response.start":
            if self.waiting_for_100_continue and self.more_body:  # The next bytes could be the body, or a request.
                self.keep_alive = False
        elif self.more_body and not (self.keep_alive or message.get("more_body")):
            self.lingers = self.keep_alive = True
        if self.scope["http_version"] != "1.1":
            self.chunked_encoding, self.expected_content_length = False, len(message.get("body", b""))
        await super().send(message)
