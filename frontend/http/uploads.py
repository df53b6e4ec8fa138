"""Reads a request's body, within the limit on its size and within the frontend's budget."""

import time
from io import BytesIO

from starlette.requests import Request

from kvrelay.core.errors import BodyTooLargeError, InvalidRequestError
from kvrelay.frontend.http.memory_budget import HOLD, Hold

STALL_TIMEOUT_S = 30.0

_NO_CODING = ("", "identity", "utf-8")  # Java clients often put the character set there.
_PROGRESS_BYTES = 2**16  # To the budget, a client that trickles less is keeping the server waiting.


class UploadTimeoutError(InvalidRequestError):
    status = 408


class ContentEncodingError(InvalidRequestError):
    status = 415


async def read_body(http: Request, limit: int) -> bytes:
    """The request's hold is left at the body's size."""
    if (coding := http.headers.get("content-encoding", "").strip().lower()) not in _NO_CODING:
        raise ContentEncodingError(f"Content-Encoding {coding[:50]!r} is not supported. Send the body as it is.")
    _check_size(int(http.headers.get("content-length", "").lstrip("0") or 0), limit)
    hold: Hold = http.scope[HOLD]
    hold.on_deadline = _stalled
    body = BytesIO()  # It grows in place, and hands its bytes over with no copy.
    size = next_progress = 0
    while True:
        now = time.monotonic()
        hold.deadline = now + STALL_TIMEOUT_S
        if size >= next_progress:
            hold.waiting_since, next_progress = now, size + _PROGRESS_BYTES
        message = await http.receive()
        if message["type"] != "http.request":
            raise InvalidRequestError("The request body was cut off.")
        piece = message.get("body", b"")
        _check_size(size := size + len(piece), limit)
        hold.resize(size)
        body.write(piece)
        if not message.get("more_body"):
            hold.go_on()
            return body.getvalue()


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        raise BodyTooLargeError(f"The request body is larger than the limit of {limit} bytes.")


def _stalled() -> UploadTimeoutError:
    return UploadTimeoutError(f"No more of the request body came for {STALL_TIMEOUT_S:g} seconds.")
