"""Reads a peer's pool over a plain TCP connection. It needs nothing but Python, and stages VRAM on the host.

The server sends a random challenge, and the client answers with its keyed hash. Each request is
then an offset, a size, a count and that many block numbers, and the reply is that run of each block's bytes.
"""

import hmac
import secrets
import socket
import struct
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from math import inf

import msgspec
import torch

from kvrelay.core.process.background import start_thread
from kvrelay.core.protocol.block_hashes import derive_key
from kvrelay.kvtransfer.handoff import Read
from kvrelay.kvtransfer.transport import ReadEnded, check_blocks, check_run, part_to_read

_CHALLENGE_BYTES = 32
_ACCEPT_AGAIN_S = 0.1
_REQUEST = struct.Struct("<QQI")


class _Address(msgspec.Struct):
    host: str
    port: int
    block_bytes: int
    num_blocks: int


class _Reader(threading.local):
    """The state of the thread that reads from one peer."""

    failed_at = -inf  # When its connection last broke or timed out.


class TcpTransport:
    name = "tcp"

    def __init__(self, pool: torch.Tensor, host: str, secret: bytes, timeout_s: float) -> None:
        self._blocks = pool.view(len(pool), -1).view(torch.uint8)
        # Copies between host and device run beside the model's work, not behind it.
        self._stream = torch.cuda.Stream(pool.device) if pool.is_cuda else None
        self._key = derive_key(secret, "tcp transport")
        self._timeout_s = timeout_s
        self._listener = socket.create_server((host, 0))
        self._served: set[socket.socket] = set()
        # By endpoint. A peer has a thread of its own, so that a frozen one holds up no other.
        self._readers: dict[bytes, ThreadPoolExecutor] = {}
        self._connections: dict[tuple[bytes, int], socket.socket] = {}  # By endpoint and thread: an old one may linger.
        self._reader = _Reader()
        self._closed = False
        address = _Address(host, self._listener.getsockname()[1], pool[0].nbytes, len(pool))
        self.endpoint = msgspec.msgpack.encode(address)
        start_thread("tcp-accept", self._accept)

    def read(self, read: Read, ended: ReadEnded) -> None:
        if read.endpoint not in self._readers:
            self._readers[read.endpoint] = ThreadPoolExecutor(1, "tcp-read")
        queued_at = time.monotonic()
        self._readers[read.endpoint].submit(lambda: ended(self._pull(read, queued_at)))

    def forget(self, endpoint: bytes) -> None:
        if reader := self._readers.pop(endpoint, None):
            reader.submit(self._hang_up, endpoint)  # Behind its open reads.
            reader.shutdown(wait=False)

    def close(self) -> None:
        self._closed = True
        for connection in [self._listener, *self._served, *self._connections.values()]:
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)  # Wakes the thread that is blocked on it.
        for reader in self._readers.values():
            reader.shutdown()
        for connection in [self._listener, *self._connections.values()]:
            connection.close()

    def _pull(self, read: Read, queued_at: float) -> str | None:
        # Otherwise each read that is queued for a lost node would wait for its own timeout, with its blocks pinned.
        if queued_at < self._reader.failed_at:
            return "TCP read failed: the connection was lost while it was queued"
        try:
            address = msgspec.msgpack.decode(read.endpoint, type=_Address)
            theirs, ours, size = part_to_read(read, address.block_bytes, self._blocks.shape[1])
            check_blocks(read.remote, address.num_blocks)
            check_blocks(read.local, len(self._blocks))
            known = self._connections.get((read.endpoint, threading.get_ident()))
            connection = known or self._connect(read.endpoint, address)
            count = len(read.remote)
            connection.sendall(_REQUEST.pack(theirs, size, count) + struct.pack(f"<{count}I", *read.remote))
            for block in read.local:
                self._receive_block(connection, self._blocks[block, ours : ours + size])
        except Exception as error:  # Whatever went wrong, the read must be reported as ended.
            # The stream's position is unknown now. Closing it also ensures that nothing more arrives.
            self._hang_up(read.endpoint)
            if isinstance(error, OSError):
                self._reader.failed_at = time.monotonic()
            return f"TCP read failed: {error}"
        return None

    def _hang_up(self, endpoint: bytes) -> None:
        if connection := self._connections.pop((endpoint, threading.get_ident()), None):
            connection.close()

    def _connect(self, endpoint: bytes, address: _Address) -> socket.socket:
        if self._closed:
            raise ConnectionError("the transport was closed")
        connection = socket.create_connection((address.host, address.port), self._timeout_s)
        self._connections[endpoint, threading.get_ident()] = connection
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.sendall(self._answer(_receive(connection, _CHALLENGE_BYTES)))
        return connection

    def _receive_block(self, connection: socket.socket, block: torch.Tensor) -> None:
        staged = torch.empty_like(block, device="cpu") if block.is_cuda else block
        _receive_into(connection, staged.numpy().data)
        if block.is_cuda:
            with torch.cuda.stream(self._stream), torch.inference_mode():  # The pool was made in that mode.
                block.copy_(staged)

    def _accept(self) -> None:
        while not self._closed:
            try:
                connection, _ = self._listener.accept()
            except OSError:  # Closed, or out of file descriptors for now.
                time.sleep(_ACCEPT_AGAIN_S)
                continue
            self._served.add(connection)
            threading.Thread(target=self._serve, args=(connection,), name="tcp-serve", daemon=True).start()

    def _serve(self, connection: socket.socket) -> None:
        with connection, suppress(OSError, ValueError):
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)  # Or a lost node keeps this thread.
            connection.settimeout(self._timeout_s)
            challenge = secrets.token_bytes(_CHALLENGE_BYTES)
            connection.sendall(challenge)
            expected = self._answer(challenge)
            if hmac.compare_digest(_receive(connection, len(expected)), expected):
                connection.settimeout(None)
                while True:
                    self._send_blocks(connection)
        self._served.discard(connection)

    def _send_blocks(self, connection: socket.socket) -> None:
        offset, size, count = _REQUEST.unpack(_receive(connection, _REQUEST.size))
        check_run(offset, size, self._blocks.shape[1])
        check_blocks([count - 1], len(self._blocks))
        blocks = list(struct.unpack(f"<{count}I", _receive(connection, 4 * count)))
        check_blocks(blocks, len(self._blocks))
        with torch.cuda.stream(self._stream) if self._stream else nullcontext():
            for block in blocks:
                connection.sendall(self._blocks[block, offset : offset + size].cpu().numpy().data)

    def _answer(self, challenge: bytes) -> bytes:
        return hmac.digest(self._key, challenge, "sha256")


def _receive(connection: socket.socket, size: int) -> bytes:
    data = bytearray(size)
    _receive_into(connection, memoryview(data))
    return bytes(data)


def _receive_into(connection: socket.socket, buffer: memoryview) -> None:
    while buffer:
        if not (received := connection.recv_into(buffer)):
            raise ConnectionError("the peer closed the connection")
        buffer = buffer[received:]
