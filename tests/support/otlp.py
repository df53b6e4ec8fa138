"""An OTLP receiver on the official protobufs, over real HTTP or gRPC."""

import gzip
import ssl
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import (
    ExportTraceServiceRequest,
    ExportTraceServiceResponse,
)
from opentelemetry.proto.trace.v1.trace_pb2 import Span, Status

from tests.support.clients import wait_for


class Receiver:
    def __init__(self):
        self.port = 0
        self.calls = []  # Each with its `headers`, its `path` and its `data`, whether or not it was taken.
        self.spans = []
        self.status = 200  # What HTTP answers. With any other, the spans are not taken.
        self.answers = threading.Event()  # Clear it, and calls hang.
        self.answers.set()

    def servers(self):
        """The server spans, by their request's id."""
        return {span.attributes.get("kvrelay.request.id"): span for span in list(self.spans) if span.is_server}

    def trace_of(self, request_id):
        """Waits for a request's server span, and returns it with its `children`, of which `stages` has one a name."""
        server = wait_for(lambda: self.servers().get(request_id))
        server.children = [span for span in list(self.spans) if span.parent_id == server.id]
        server.stages = {span.name: span for span in server.children}
        return server

    def take(self, request, headers, path=""):
        self.calls.append(SimpleNamespace(headers=headers, path=path, data=request.SerializeToString()))
        self.answers.wait()
        if self.status == 200:
            self.spans += [
                _span(span, group.resource)
                for group in request.resource_spans
                for scope in group.scope_spans
                for span in scope.spans
            ]


@contextmanager
def otlp_receiver(protocol="http", tls=None):
    """On loopback. `tls` is the files of a certificate and its key."""
    receiver = Receiver()
    with (_serve_grpc if protocol == "grpc" else _serve_http)(receiver, tls):
        try:
            yield receiver
        finally:
            receiver.answers.set()


@contextmanager
def _serve_http(receiver, tls):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            data = self.rfile.read(int(self.headers["content-length"]))
            data = gzip.decompress(data) if self.headers["content-encoding"] == "gzip" else data
            headers = {name.lower(): value for name, value in self.headers.items()}
            receiver.take(ExportTraceServiceRequest.FromString(data), headers, self.path)
            with suppress(OSError):  # The sender has given up.
                self.send_response(receiver.status)
                self.send_header("content-length", "0")
                self.end_headers()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        if tls:
            (context := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(*tls)
            server.socket = context.wrap_socket(server.socket, server_side=True)
        receiver.port = server.server_port
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield
        finally:
            server.shutdown()


@contextmanager
def _serve_grpc(receiver, tls):
    import grpc
    from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as service

    class Servicer(service.TraceServiceServicer):
        def Export(self, request, context):
            receiver.take(request, dict(context.invocation_metadata()))
            return ExportTraceServiceResponse()

    server = grpc.server(ThreadPoolExecutor(2))
    service.add_TraceServiceServicer_to_server(Servicer(), server)
    if tls:
        credentials = grpc.ssl_server_credentials([(tls[1].read_bytes(), tls[0].read_bytes())])
        receiver.port = server.add_secure_port("127.0.0.1:0", credentials)
    else:
        receiver.port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    try:
        yield
    finally:
        server.stop(0).wait()


def _span(span, resource):
    return SimpleNamespace(
        name=span.name,
        trace_id=span.trace_id.hex(),
        id=span.span_id.hex(),
        parent_id=span.parent_span_id.hex(),
        trace_state=span.trace_state,
        is_server=span.kind == Span.SPAN_KIND_SERVER,
        has_failed=span.status.code == Status.STATUS_CODE_ERROR,
        start_ns=span.start_time_unix_nano,
        end_ns=span.end_time_unix_nano,
        ms=(span.end_time_unix_nano - span.start_time_unix_nano) / 1e6,
        attributes={it.key: _value(it.value) for it in span.attributes},
        resource={it.key: _value(it.value) for it in resource.attributes},
    )


def _value(value):
    found = getattr(value, kind := value.WhichOneof("value"))
    return list(map(_value, found.values)) if kind == "array_value" else found
