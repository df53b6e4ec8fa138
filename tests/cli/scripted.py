"""An OpenAI-compatible server with whatever faults a test gives it."""

import json
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from typer.testing import CliRunner

from kvrelay.cli.app import app

DONE = b"data: [DONE]\n\n"
CUT = object()  # Drops the connection.


def event(**fields):
    return f"data: {json.dumps(fields)}\n\n".encode()


def delta(finish=None, **fields):
    return event(choices=[{"delta": fields, "finish_reason": finish}])


def says(*texts, finish="stop"):
    return [delta(role="assistant"), *(delta(content=text) for text in texts), delta(finish), DONE]


class ScriptedServer(ThreadingHTTPServer):
    """`script` takes a request's body, and gives a stream's frames or a (status, message) refusal."""

    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.script = lambda body: says("Hello", " there")
        self.models = ["tiny"]
        self.key = None
        self.bodies = []
        self.closing = threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.01,)).start()

    def __exit__(self, *_):
        self.closing.set()
        self.shutdown()
        self.server_close()

    def run(self, command, *flags, **options):
        return kvrelay(command, "--url", self.url, *flags, **options)


def kvrelay(*arguments, input=None, env=None):
    env = {"KVRELAY_API_KEY": None} | (env or {})
    return CliRunner().invoke(app, list(map(str, arguments)), input=input, env=env, catch_exceptions=False)


class QuietHandler(BaseHTTPRequestHandler):
    """Keeps connections alive, and prints nothing, not even for a client that leaves."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with suppress(ConnectionError):
            super().handle()

    def log_message(self, *_):
        pass


class _Handler(QuietHandler):
    def do_GET(self):
        if self.server.key and self.headers["Authorization"] != f"Bearer {self.server.key}":
            self._json(401, {"error": {"message": "No."}})
        else:
            self._json(200, {"data": [{"id": name} for name in self.server.models]})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.bodies.append(body)
        frames = self.server.script(body)
        if isinstance(frames, tuple):
            self._json(frames[0], {"error": {"message": frames[1]}})
            return
        self._head(200, {"Content-Type": "text/event-stream", "Transfer-Encoding": "chunked"})
        for frame in frames:
            if frame is CUT:
                self.close_connection = True
                return
            self.wfile.write(b"%x\r\n%s\r\n" % (len(frame), frame))
        self.wfile.write(b"0\r\n\r\n")

    def _json(self, status, content):
        data = json.dumps(content).encode()
        self._head(status, {"Content-Type": "application/json", "Content-Length": len(data)})
        self.wfile.write(data)

    def _head(self, status, headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
