"""ZeroMQ sockets that only holders of the cluster's secret can use.

The CURVE key pair is derived from the secret. A handshake cannot begin without the server's public
key, which never crosses the wire, so that key serves as the credential.
"""

import uuid
from contextlib import suppress
from typing import Any, TypeVar

import zmq
from zmq.utils import z85

from kvrelay.core.process.open_files import raise_open_file_limit
from kvrelay.core.protocol.block_hashes import derive_key

_Socket = TypeVar("_Socket", bound=zmq.Socket[Any])

# A monitored peer takes three. ZeroMQ's default of 1,023 would end at the 342nd peer.
_MAX_SOCKETS = 2**14
_READABLE = int(zmq.POLLIN)  # Arithmetic on the enum is slow.


def new_context() -> zmq.Context[zmq.Socket[bytes]]:
    """With room for 5,000 peers. Each socket also takes a file descriptor, and each connection another."""
    raise_open_file_limit()
    context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()
    context.set(zmq.MAX_SOCKETS, _MAX_SOCKETS)
    return context


def listen(socket: zmq.Socket[Any], host: str, secret: bytes) -> str:
    """Binds to a free port on `host`, and returns the address."""
    _never_block(socket)
    socket.curve_secretkey, socket.curve_publickey = _key_pair(secret)
    socket.curve_server = True
    socket.bind(f"tcp://{host}:*")
    return socket.getsockopt_string(zmq.LAST_ENDPOINT)


def connect(socket: zmq.Socket[Any], address: str, secret: bytes) -> None:
    _never_block(socket)
    socket.curve_publickey, socket.curve_secretkey = zmq.curve_keypair()
    socket.curve_serverkey = _key_pair(secret)[1]
    socket.connect(address)


def send(socket: zmq.Socket[Any], frame: bytes) -> None:
    """For a socket from `connect`. Its queue has no limit, so this never waits.

    ZeroMQ gives a connection up for good if another protocol answers, as it may on a dead peer's port. The frame is
    then lost, as with any break, and the socket's monitor reports that break.
    """
    with suppress(zmq.Again):
        socket.send(frame, zmq.NOBLOCK)


def has_message(socket: zmq.Socket[Any]) -> bool:
    return bool(int(socket.get(zmq.EVENTS)) & _READABLE)


def monitor(socket: _Socket, events: int) -> _Socket:
    """A socket that gets a message at each of those events. End both with `close_monitored`."""
    return socket.get_monitor_socket(events, f"inproc://monitor-{uuid.uuid4().hex}")


def close_monitored(socket: _Socket, watcher: _Socket) -> None:
    socket.disable_monitor()  # First, or ZeroMQ's thread may block on an event that nobody can take.
    watcher.close(linger=0)
    socket.close()


def _key_pair(secret: bytes) -> tuple[bytes, bytes]:
    private = z85.encode(derive_key(secret, "sockets"))
    return private, zmq.curve_public(private)


def _never_block(socket: zmq.Socket[Any]) -> None:
    # At a high-water mark ZeroMQ blocks the loop or drops tokens. The requests in flight bound the queues.
    socket.sndhwm = socket.rcvhwm = 0
    socket.linger = 0
