"""The SDK's exporter for a collector, with what it would have logged kept as the reason for a failure."""

import logging
import os
import re
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.sdk.trace.export import SpanExporter, SpanExportResult
from opentelemetry.util.re import parse_env_headers

from kvrelay.frontend.tracing.settings import TraceSettings

_SPANS_IN_A_TURN = 6
_REASON_CHARS = 300

_this_thread = threading.local()


class Collector:
    """Make it and use it on one thread, for which the SDK then logs nothing."""

    def __init__(self, settings: TraceSettings) -> None:
        self.reason = ""  # Why the latest batch has not arrived, from its first try on.
        _this_thread.collector = self
        self._exporter = _grpc_exporter(settings) if settings.uses_grpc else _http_exporter(settings)

    def send(self, spans: list[ReadableSpan]) -> bool:
        """Blocks for up to the timeout."""
        self.reason = ""
        has_arrived = self._exporter.export(_Batch(spans)) is SpanExportResult.SUCCESS
        self.reason = "" if has_arrived else self.reason or "it gave no answer"
        return has_arrived

    def close(self) -> None:
        self._exporter.shutdown()


class _Batch(list[ReadableSpan]):
    """Gives the GIL up as it is encoded. Otherwise the event loop would wait 5 ms for it after each system call."""

    def __iter__(self) -> Iterator[ReadableSpan]:
        for start in range(0, len(self), _SPANS_IN_A_TURN):
            yield from self[start : start + _SPANS_IN_A_TURN]
            time.sleep(0)


class _SdkLog(logging.Handler):
    """The SDK logs each try, and quotes bad headers. What it logs for others, such as Ray, is passed on."""

    def emit(self, record: logging.LogRecord) -> None:
        collector: Collector | None = getattr(_this_thread, "collector", None)
        if collector is None:
            logging.getLogger().handle(record)
        elif record.name.startswith("opentelemetry.exporter") and not collector.reason:
            collector.reason = _reason(record.getMessage())


def _reason(message: str) -> str:
    """Its gist, and never a URL's query, which may hold a token."""
    message = " ".join(re.sub(r"\?\S+", "", message).split())
    gist = re.search(r"\[Errno -?\d+\] ([\w ]+)|details: (.+)|code: None, reason: (.+)|batch (code: .+)", message)
    if "due to timeout" in message:
        return "it gave no answer in time"
    text = next(filter(None, gist.groups())) if gist else re.sub(r" encountered while exporting .*", "", message)
    return text[:_REASON_CHARS].rstrip(".")


def _http_exporter(settings: TraceSettings) -> SpanExporter:
    import requests
    from opentelemetry.exporter.otlp.proto.http import Compression
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter

    class Session(requests.Session):
        def send(self, request: requests.PreparedRequest, **options: Any) -> requests.Response:
            """Otherwise REQUESTS_CA_BUNDLE would beat the collector's own certificate."""
            options["verify"] = settings.tls_files.certificate or options["verify"]
            return super().send(request, **options)

    # The exporter adds this process's headers, even if `kvrelay apply` has replaced them. None takes one out again.
    own = (os.environ.get(f"OTEL_EXPORTER_OTLP_{name}", "") for name in ("HEADERS", "TRACES_HEADERS"))
    headers: dict[str, Any] = dict.fromkeys(parse_env_headers(",".join(own), liberal=True))
    return OTLPSpanExporter(
        settings.url,
        *settings.tls_files,
        headers=headers | settings.headers,
        timeout=settings.timeout_s,
        compression=Compression(settings.compression),
        session=Session(),
    )


def _grpc_exporter(settings: TraceSettings) -> SpanExporter:
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")  # Or its C code prints each handshake that fails.
    import grpc  # type: ignore[import-untyped]
    from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter

    uses_tls = settings.url.startswith("https")
    certificate, key, chain = (Path(file).read_bytes() if file else None for file in settings.tls_files)
    return OTLPSpanExporter(
        settings.url,
        insecure=not uses_tls,
        credentials=grpc.ssl_channel_credentials(certificate, key or chain, chain) if uses_tls else None,
        headers=settings.headers or ",",  # Given nothing, it would take this process's.
        timeout=settings.timeout_s,
        compression=grpc.Compression[{"gzip": "Gzip", "deflate": "Deflate"}.get(settings.compression, "NoCompression")],
    )


_sdk_logger = logging.getLogger("opentelemetry")
_sdk_logger.addHandler(_SdkLog())
_sdk_logger.propagate = False
