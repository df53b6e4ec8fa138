"""Reads request bodies, within limits on each one and on all that are arriving at once."""

import asyncio
from dataclasses import dataclass, field

from starlette.requests import Request

from kvrelay.core.errors import BodyTooLargeError, InvalidRequestError, OverloadedError

STALL_TIMEOUT_S = 30.0


class UploadTimeoutError(InvalidRequestError):
    status = 408


class ContentEncodingError(InvalidRequestError):
    status = 415


@dataclass(slots=True, eq=False)
class _Upload:
    timeout: asyncio.Timeout
    pieces: list[bytes] = field(default_factory=list)
    size: int = 0


class Uploads:
    """When the bodies pass `budget` together, the largest is refused. So stalled ones cannot keep others out."""

    def __init__(self, limit: int, budget: int) -> None:
        self._limit = limit
        self._budget = budget
        self._open: set[_Upload] = set()
        self._held = 0

    async def read(self, http: Request) -> bytes:
        if (coding := http.headers.get("content-encoding", "").strip().lower()) not in ("", "identity"):
            raise ContentEncodingError(f"Content-Encoding {coding[:50]!r} is not supported. Send the body as it is.")
        self._check_size(int(http.headers.get("content-length", "").lstrip("0") or 0))
        self._open.add(upload := _Upload(asyncio.timeout(None)))
        try:
            async with upload.timeout:
                return await self._receive(http, upload)
        except TimeoutError:
            if upload not in self._open:
                raise _crowded_out() from None
            raise UploadTimeoutError(f"No more of the request body came for {STALL_TIMEOUT_S:g} seconds.") from None
        finally:
            self._drop(upload)

    async def _receive(self, http: Request, upload: _Upload) -> bytes:
        loop = asyncio.get_running_loop()
        while upload in self._open:
            upload.timeout.reschedule(loop.time() + STALL_TIMEOUT_S)
            message = await http.receive()
            if message["type"] != "http.request":
                raise InvalidRequestError("The request body was cut off.")
            if upload not in self._open:
                break
            self._add(upload, message.get("body", b""))
            if not message.get("more_body"):
                return b"".join(upload.pieces)
            self._make_room()
        raise _crowded_out()

    def _add(self, upload: _Upload, piece: bytes) -> None:
        self._check_size(upload.size + len(piece))
        upload.size += len(piece)
        self._held += len(piece)
        if upload.pieces and len(upload.pieces[-1]) < 4096:  # Or a trickle would cost far more than its size.
            piece = upload.pieces.pop() + piece
        upload.pieces.append(piece)

    def _make_room(self) -> None:
        while self._held > self._budget:
            self._drop(largest := max(self._open, key=lambda upload: upload.size))
            if not largest.timeout.expired():
                largest.timeout.reschedule(0)  # Wakes its reader.

    def _drop(self, upload: _Upload) -> None:
        self._open.discard(upload)
        self._held -= upload.size
        upload.pieces, upload.size = [], 0

    def _check_size(self, size: int) -> None:
        if size > self._limit:
            raise BodyTooLargeError(f"The request body is larger than the limit of {self._limit} bytes.")


def _crowded_out() -> OverloadedError:
    return OverloadedError("Too many large request bodies are arriving at once, and this was the largest. Try again.")
