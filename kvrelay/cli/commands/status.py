"""`kvrelay status`: the status page, or one request, in a terminal."""

import asyncio
import json
import time
from contextlib import suppress
from threading import Timer
from urllib.parse import quote

import msgspec
from rich.console import Console, RenderableType
from rich.live import Live

from kvrelay.benchmarks.harness.client.endpoint import Endpoint
from kvrelay.benchmarks.harness.client.stream import ReplyError
from kvrelay.cli.flags.status_settings import StatusSettings
from kvrelay.cli.terminal.cells import safe_line
from kvrelay.cli.terminal.request_screen import request_screen
from kvrelay.cli.terminal.results import plain_console
from kvrelay.cli.terminal.status_screen import status_screen
from kvrelay.core.errors import StartupError
from kvrelay.frontend.monitoring.reply_models import FoundRequests, StatusView

_STALE_S = 3.0  # /status itself may wait twice for a silent frontend, a second each time.
_NOT_ADMIN = (
    "Only an admin sees the cluster, and this key is not an admin's (HTTP 403). Give one with --api-key or "
    "KVRELAY_API_KEY. With any key, --request ID finds a request of its tenant."
)


def run_status(settings: StatusSettings, as_json: bool) -> int:
    """Returns the exit status."""
    console = plain_console(stderr=False)
    if settings.watch:
        if as_json or not console.is_terminal:
            raise StartupError("--watch needs a terminal, and cannot go with --json.")
        _watch(settings, console)
        return 0
    answer = _fetch(settings)
    if as_json:
        print(json.dumps(msgspec.to_builtins(answer)))
    else:
        console.print(_screen(answer))
    return 1 if isinstance(answer, StatusView) and answer.problem else 0


def _watch(settings: StatusSettings, console: Console) -> None:
    """Fails only if the first request does. Later failures are shown on the screen."""
    silence = safe_line("The server does not answer.", "bold red")
    with suppress(KeyboardInterrupt), Live(_screen(_fetch(settings)), console=console, auto_refresh=False) as live:
        while True:
            time.sleep(1)
            # A frozen server must not keep its last verdict on the screen for the whole timeout.
            late = Timer(_STALE_S, live.update, [silence], {"refresh": True})
            late.start()
            try:
                screen = _screen(_fetch(settings))
            except StartupError as error:
                screen = safe_line(str(error), "bold red")
            finally:
                late.cancel()
            live.update(screen, refresh=True)


def _fetch(settings: StatusSettings) -> StatusView | FoundRequests:
    wanted = settings.request
    route, kind = (f"../requests/{quote(wanted, safe='')}", FoundRequests) if wanted else ("../status", StatusView)

    async def read() -> StatusView | FoundRequests:
        async with Endpoint(settings) as endpoint:
            answer: StatusView | FoundRequests = await endpoint.fetch(route, into=kind)
            return answer

    try:
        return asyncio.run(read())
    except ReplyError as error:
        # A proxy, or a server with no key that is reached by another name, may answer with these too.
        if error.status == 403 and "admin's key" in str(error):
            raise StartupError(_NOT_ADMIN) from None
        if error.status == 404 and "No recent request" in str(error):
            words = str(error).partition(": ")[2]
            raise StartupError(f"{words} Each frontend keeps its last few thousand, until it restarts.") from None
        if error.status not in (404, 405):
            raise StartupError(str(error)) from None
    except (ValueError, RecursionError):
        pass
    raise StartupError(f"The server at {settings.url} gives no status that this kvrelay can read. Check --url.")


def _screen(answer: StatusView | FoundRequests) -> RenderableType:
    return status_screen(answer) if isinstance(answer, StatusView) else request_screen(answer)
