"""Tells a server that is down from a request that fails, so that an outage fails no line."""

import asyncio
import time
from math import inf

from kvrelay.benchmarks.harness.client.endpoint import Answer, Endpoint
from kvrelay.benchmarks.harness.client.stream import ReplyError
from kvrelay.cli.batch.answers import Meaning, asked_wait_s, body_of, meaning_of
from kvrelay.cli.batch.requests import smallest_body
from kvrelay.cli.flags.batch_settings import BatchSettings
from kvrelay.core.errors import StartupError

_PROBE_EVERY_S = 1.0
_SILENCE_S = 15.0  # After this long with no answer, the server is asked whether it is still there.
_MODELS_TIMEOUT_S = 15.0


class ServerWatch:
    def __init__(self, endpoint: Endpoint, settings: BatchSettings) -> None:
        self._endpoint = endpoint
        self._settings = settings
        self._worked_at = -inf  # When the latest request that got a final answer was sent.
        self._heard_at = time.monotonic()
        self._down_since: float | None = None
        self._probing = asyncio.Lock()
        self.problem: str | None = None  # Why the server counts as down.

    async def check_access(self) -> Answer | None:
        """Raises unless a server answers and takes the key. Returns its answer on models, unless it is busy or down."""
        try:
            answer = await self._endpoint.exchange("models", timeout_s=_MODELS_TIMEOUT_S)
        except ReplyError as error:
            raise StartupError(str(error)) from None
        return answer if meaning_of(answer) is Meaning.FINAL else None

    async def check_not_found(self, model: str | None) -> None:
        """After a 404: raises if every line would get one, for a wrong URL or as all name `model`, which is wrong."""
        if (answer := await self.check_access()) is None:
            return
        if answer.refusal:
            raise StartupError(f"Check --url: {self._settings.url}/models answers {answer.refusal}")
        listed = body_of(answer).get("data")
        names = [str(it.get("id")) for it in listed if isinstance(it, dict)] if isinstance(listed, list) else []
        if model and names and model not in names:
            raise StartupError(f"The server has no model {model}. Pass --model with one of: {', '.join(names[:5])}.")

    def on_answer(self, meaning: Meaning, sent_at: float) -> None:
        if meaning is not Meaning.FAULT:
            self._heard_at, self._down_since, self.problem = time.monotonic(), None, None
        if meaning is Meaning.FINAL:
            self._worked_at = max(self._worked_at, sent_at)

    async def wait_until_working(self, since: float, route: str, model: str | None) -> None:
        """Returns once a request that was sent after `since` has had a final answer. If none has, it sends tiny ones.

        An earlier request proves nothing, as a server that shuts down finishes those while it refuses new ones.
        """
        async with self._probing:
            while self._worked_at < since:
                sent_at, wait_s = time.monotonic(), _PROBE_EVERY_S
                try:
                    answer = await self._endpoint.exchange(route, smallest_body(route, model))
                except ReplyError as error:
                    self._on_down(str(error), time.monotonic())
                else:
                    self.on_answer(meaning := meaning_of(answer), sent_at)
                    if meaning is Meaning.FINAL:
                        return
                    if meaning is Meaning.BUSY:
                        wait_s = asked_wait_s(answer)
                    else:
                        self._on_down(str(answer.refusal), time.monotonic())
                await asyncio.sleep(wait_s)

    async def watch_silence(self) -> None:
        """Runs until cancelled. Batch work may wait for very long, so only a question shows that a server hangs."""
        is_silent = False
        while True:
            await asyncio.sleep(_PROBE_EVERY_S)
            if (asked_at := time.monotonic()) - self._heard_at < _SILENCE_S:
                continue
            try:
                await self._endpoint.exchange("models", timeout_s=_MODELS_TIMEOUT_S)
            except ReplyError as error:
                if is_silent := self._heard_at < asked_at:
                    self._on_down(str(error), asked_at)
            else:
                self._heard_at = time.monotonic()
                if is_silent and not self._probing.locked():  # A server that lists its models may still lack workers.
                    self._down_since = self.problem = None
                is_silent = False

    def _on_down(self, problem: str, since: float) -> None:
        self.problem = problem
        if self._down_since is None:
            self._down_since = since
        if (down_s := time.monotonic() - self._down_since) >= self._settings.max_outage_s:
            raise StartupError(f"The server has been down for {down_s:.0f} s (--max-outage-s). {problem}")
