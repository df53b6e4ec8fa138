"""Picture files, sound and broken, and a web server on loopback to fetch them from."""

import base64
import io
import struct
import threading
import zlib
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from PIL import Image

CORNERS = [(255, 0, 0), (0, 255, 0), (0, 0, 255), (0, 0, 0)]  # Of `quadrants`, in reading order.


def quadrants(width=48, height=32):
    """A picture that no turn or mirror leaves the same."""
    image = Image.new("RGB", (2, 2))
    image.putdata(CORNERS)
    return image.resize((width, height), Image.Resampling.NEAREST)


def saved(image, format="PNG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def data_url(data, media_type="image/png"):
    return f"data:{media_type};base64,{base64.b64encode(data).decode()}"


def png(width, height, depth, colour_type, rows, before=(), after=()):
    """For what Pillow does not write. `before` and `after` are (name, content) of chunks around the pixels."""
    header = struct.pack(">IIBBBBB", width, height, depth, colour_type, 0, 0, 0)
    pixels = zlib.compress(b"".join(b"\0" + row for row in rows))
    chunks = [(b"IHDR", header), *before, (b"IDAT", pixels), *after, (b"IEND", b"")]
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(data)) + name + data + struct.pack(">I", zlib.crc32(name + data)) for name, data in chunks
    )


def claiming_size(format, width, height):
    """A small file whose header claims that size."""
    if format == "PNG":
        return png(width, height, 8, 2, [b"\0\0\0"])
    if format == "JPEG":
        data = saved(quadrants(), format)
        at, size = data.index(b"\xff\xc0") + 5, struct.pack(">HH", height, width)
    elif format == "GIF":  # In its first frame, whose disposal has Pillow allocate a canvas as it opens the file.
        data = saved(quadrants(), format, disposal=2)
        at, size = data.index(b",\0\0\0\0") + 5, struct.pack("<HH", width, height)
    else:
        data = saved(quadrants(), format, xmp=b"for the extended header")
        at, size = 24, (width - 1).to_bytes(3, "little") + (height - 1).to_bytes(3, "little")
    return data[:at] + size + data[at + len(size) :]


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append((self.path, self.headers))
        answer = self.server.routes.get(self.path, (404, {}, b""))
        with suppress(ConnectionError):
            if callable(answer):
                answer(self)
            else:
                self.send(*((200, {}, answer) if isinstance(answer, bytes) else answer))

    def send(self, status, headers, body):
        """A header whose value is None is left out."""
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | headers).items():
            if value is not None:
                self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextmanager
def image_host(routes=(), tls=None):
    """`routes` has for each path a file, or (status, headers, body), or a function of the handler."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        server.routes, server.requests, server.domain = dict(routes), [], f"127.0.0.1:{server.server_port}"
        server.url = f"{'https' if tls else 'http'}://{server.domain}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
