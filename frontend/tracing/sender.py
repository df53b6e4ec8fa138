"""A bounded queue of ended requests, and the thread that makes their spans and sends them."""

import logging
import threading
import time
from collections import deque
from math import inf
from typing import TYPE_CHECKING

from kvrelay.core.process.tracebacks import without_messages
from kvrelay.frontend.monitoring.visit import Visit
from kvrelay.frontend.tracing.ended_request import EndedRequest, copy_request
from kvrelay.frontend.tracing.settings import TraceSettings

if TYPE_CHECKING:
    from opentelemetry.sdk.trace import ReadableSpan

    from kvrelay.frontend.tracing.collector import Collector
    from kvrelay.frontend.tracing.spans import SpanMaker

logger = logging.getLogger(__name__)
logger.setLevel(logging.INFO)

PAUSE_S = 5.0  # After a batch has failed.
FLUSH_S = 1.5  # The most that a shutdown waits, in all.
_QUIET_S = 600.0  # Between warnings, for a collector that comes and goes.
_SPANS_A_REQUEST = 6  # With a hand-off. The standard variables count spans, and the queue holds requests.


class Sender:
    """Nothing that befalls its thread fails the frontend."""

    def __init__(self, settings: TraceSettings, frontend: str, cluster: str) -> None:
        self.settings = settings
        self._queue: deque[EndedRequest] = deque()
        self._room = max(1, settings.queue_spans // _SPANS_A_REQUEST)
        self._batch = max(1, min(settings.batch_spans // _SPANS_A_REQUEST, self._room // 2))
        self._is_due, self._is_closed = threading.Event(), threading.Event()
        self._collector: Collector | None = None
        self._is_sending = False
        self._is_failing = False
        self._flush_left_s = FLUSH_S
        self._counting = threading.Lock()
        self._dropped = 0  # Since the collector last kept up.
        self._has_warned, self._warned_at = False, -inf
        threading.Thread(target=self._run, args=(frontend, cluster), name="traces", daemon=True).start()

    def add(self, visit: Visit) -> None:
        """All that the event loop pays."""
        if len(self._queue) >= self._room:
            self._drop(1)
            return
        self._queue.append(copy_request(visit))
        if len(self._queue) == self._batch:
            self._is_due.set()

    def flush(self) -> None:
        """For a shutdown. It blocks until the queue is sent, but not for a collector that is known to fail."""
        self._batch = 1
        self._is_due.set()
        deadline = time.monotonic() + self._flush_left_s
        while (self._queue or self._is_sending) and not self._is_failing and time.monotonic() < deadline:
            time.sleep(0.005)
        self._flush_left_s = deadline - time.monotonic()

    def close(self) -> None:
        """Returns at once. The thread sends what is left, and ends."""
        self._is_closed.set()
        self._is_due.set()

    def _run(self, frontend: str, cluster: str) -> None:
        try:
            from kvrelay.frontend.tracing.collector import Collector
            from kvrelay.frontend.tracing.spans import SpanMaker

            collector = self._collector = Collector(self.settings)
            maker = SpanMaker(self.settings, frontend, cluster)
        except Exception as error:
            self._is_failing = self._has_warned = True
            logger.error("OpenTelemetry's SDK cannot start, so there are no traces.\n%s", without_messages(error))
            return
        while not self._is_closed.is_set() or (self._queue and not self._is_failing):
            if len(self._queue) < self._batch and not self._is_closed.is_set():
                self._is_due.wait(self.settings.delay_s)
                self._is_due.clear()
            self._is_sending = True
            self._send_batch(maker, collector)
            self._is_sending = False
            if self._is_failing:
                self._is_closed.wait(PAUSE_S)
        collector.close()

    def _send_batch(self, maker: "SpanMaker", collector: "Collector") -> None:
        """A collector that fails is tried with one trace at a time, so it costs next to nothing."""
        spans: list[ReadableSpan] = []
        traces, room = 0, 1 if self._is_failing else self.settings.batch_spans - _SPANS_A_REQUEST
        try:
            while self._queue and len(spans) < max(room, 1):
                if more := maker.spans_of(self._queue.popleft()):
                    spans += more
                    traces += 1
                    time.sleep(0)  # The event loop may be waiting for the GIL.
            if not spans:
                return
            self._is_failing = not collector.send(spans)
        except Exception as bug:  # Its message might quote a header.
            self._is_failing, collector.reason = True, f"the SDK raised {type(bug).__name__}"
        if self._is_failing:
            self._drop(max(traces, 1))
        elif self._dropped and len(self._queue) <= self._batch:
            self._note_recovery()

    def _drop(self, count: int) -> None:
        with self._counting:
            self._dropped += count
            if self._has_warned or time.monotonic() - self._warned_at < _QUIET_S:
                return
            self._has_warned, self._warned_at = True, time.monotonic()
        reason = (self._collector and self._collector.reason) or "requests end faster than it takes their traces"
        logger.warning("Traces for %s are being dropped: %s. Requests are not affected.", self.settings.shown, reason)

    def _note_recovery(self) -> None:
        with self._counting:
            dropped, has_warned, self._dropped, self._has_warned = self._dropped, self._has_warned, 0, False
        if has_warned:
            logger.info("Traces reach %s again. Those of %d request(s) were dropped.", self.settings.shown, dropped)
