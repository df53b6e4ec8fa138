"""Gives each request of a route its hold on the budget, and writes its reply in pieces, under a deadline.

It needs only ASGI, and a host whose `send` waits for a client that lags. A host buffers all that it is given, so
a piece is the most that is held outside the budget.
"""

import asyncio
import time

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from kvrelay.core.errors import RequestError
from kvrelay.frontend.generation.generation import ClientGoneError
from kvrelay.frontend.http.memory_budget import HOLD, Budget, Hold
from kvrelay.frontend.http.middleware import VISIT

ABORT = "kvrelay.abort"  # Among the ASGI scope's extensions, a host may offer a function that drops the connection.

WRITE_TIMEOUT_S = 60.0
STREAM_WRITE_TIMEOUT_S = 300.0  # As long as a stream may be paused.

_PIECE_BYTES = 2**16


class BudgetedRoute:
    """A request whose hold is ended stops wherever it waits, and raises the reason."""

    def __init__(self, app: ASGIApp, budget: Budget) -> None:
        self._app = app
        self._budget = budget

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        task = asyncio.current_task()
        assert task is not None
        reasons: list[RequestError] = []

        def stop(reason: RequestError) -> None:
            reasons.append(reason)
            task.cancel()

        scope[HOLD] = hold = self._budget.hold(stop)
        hold.tenant = scope[VISIT].tenant
        writer = _Writer(send, hold)
        try:
            return await self._app(scope, receive, writer.send)
        except asyncio.CancelledError:
            if not reasons or task.uncancel():  # The host cancelled it.
                raise
        except RequestError as error:
            # Its frames hold the body, and the refusal may have to wait for the client too.
            error.__traceback__ = error.__context__ = error.__cause__ = None
            reasons.append(error)
        finally:
            hold.release()
        if writer.has_started and (abort := scope.get("extensions", {}).get(ABORT)):
            abort()
        raise reasons.pop()


class _Writer:
    def __init__(self, send: Send, hold: Hold) -> None:
        self.has_started = False
        self._send = send
        self._hold = hold
        self._timeout_s = STREAM_WRITE_TIMEOUT_S

    async def send(self, message: Message) -> None:
        hold = self._hold
        if not self.has_started:
            hold.on_deadline = _not_read
            for name, value in message["headers"]:
                if name == b"content-length":  # Counted now, while it can still be refused with a status.
                    hold.resize(max(hold.size, int(value)))
                    self._timeout_s = WRITE_TIMEOUT_S
            self.has_started = True
        size, body = hold.size, message.get("body", b"")
        if len(body) > _PIECE_BYTES:
            hold.resize(max(size, len(body)))
            *starts, last = range(0, len(body), _PIECE_BYTES)
            for start in starts:
                self._start_waiting()
                await self._send({**message, "body": body[start : start + _PIECE_BYTES], "more_body": True})
            message = {**message, "body": body[last:]}
        self._start_waiting()
        await self._send(message)
        hold.go_on()
        if hold.size > size:
            hold.resize(size)

    def _start_waiting(self) -> None:
        self._hold.waiting_since = now = time.monotonic()
        self._hold.deadline = now + self._timeout_s


def _not_read() -> RequestError:
    return ClientGoneError("The client stopped reading.")
