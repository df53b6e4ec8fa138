"""Batch files, and a server whose answers a test writes."""

import json
import subprocess
import sys
import threading
from contextlib import suppress
from http.server import ThreadingHTTPServer

from tests.cli.scripted import CUT, QuietHandler, kvrelay

OK = 200, {"usage": {"prompt_tokens": 3, "completion_tokens": 2}}, {}


def line(custom_id, url="/v1/completions", **body):
    body = body or {"prompt": str(custom_id), "max_tokens": 2}
    return json.dumps({"custom_id": custom_id, "method": "POST", "url": url, "body": body}, ensure_ascii=False)


def numbered(count):
    return [line(f"r{index}") for index in range(count)]


def refusal(status, message="No.", **headers):
    return status, {"error": {"message": message}}, {name.replace("_", "-"): it for name, it in headers.items()}


class Files:
    def __init__(self, folder):
        self.source, self.output = folder / "in.jsonl", folder / "out.jsonl"

    def write(self, lines):
        self.source.write_text("".join(f"{it}\n" for it in lines))

    def run(self, server, *flags, status=0):
        result = kvrelay("batch", self.source, self.output, "--url", getattr(server, "url", server), *flags)
        assert result.exit_code == status, result.stdout + result.stderr
        return result

    def start(self, server, *flags, **options):
        command = [sys.executable, "-m", "kvrelay", "batch", self.source, self.output, "--url", server.url, *flags]
        return subprocess.Popen(
            command, **{"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True} | options
        )

    def count(self):
        return self.output.read_bytes().count(b"\n") if self.output.exists() else 0

    def results(self):
        return [json.loads(row) for row in self.output.read_text().splitlines()]

    def by_id(self):
        return {result["custom_id"]: result for result in self.results()}

    def assert_each_succeeded_once(self, count):
        results = self.results()
        assert sorted(it["custom_id"] for it in results) == sorted(f"r{index}" for index in range(count))
        assert [it["error"] for it in results] == [None] * count


class AnsweringServer(ThreadingHTTPServer):
    """`answer` takes a request's body, and gives (status, content, headers) or CUT. `models` answers every GET."""

    request_queue_size = 256

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.answer = lambda body: OK
        self.models = lambda: (200, {"data": [{"id": "tiny"}]}, {})
        self.bodies = []
        self.released = threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.005,)).start()

    def __exit__(self, *_):
        self.released.set()
        self.shutdown()
        self.server_close()

    def hold(self, *_):
        """An answer that comes only once `released` is set."""
        self.released.wait()
        return OK

    def prompts(self):
        """Without the tiny requests that check whether the server works."""
        return [body["prompt"] for body in self.bodies if body["prompt"] != "Hi"]


class _Handler(QuietHandler):
    def do_GET(self):
        self._send(self.server.models())

    def do_POST(self):
        with suppress(ValueError):  # A killed client may have sent half of its body.
            self.server.bodies.append(body := json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self._send(self.server.answer(body))

    def _send(self, answer):
        if answer is CUT:
            self.close_connection = True
            return
        status, content, headers = answer
        data = content if isinstance(content, bytes) else json.dumps(content, indent=1).encode()
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(data)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(data)
