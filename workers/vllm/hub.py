"""The adapter's socket for its child: the front and the plug-in of each data-parallel rank connect to it."""

from collections.abc import Iterator

import msgspec
import zmq

from kvrelay.core.protocol import sockets
from kvrelay.workers.loop.endpoint import read_all
from kvrelay.workers.vllm import messages


class Hub:
    def __init__(self, context: zmq.Context[zmq.Socket[bytes]], host: str, key: bytes) -> None:
        self.socket = context.socket(zmq.ROUTER)
        self.socket.router_handover = True  # A sender that connects again keeps its name.
        self.address = sockets.listen(self.socket, host, key)

    def receive(self) -> Iterator[messages.FromChild]:
        return (messages.from_child.decode(frames[-1]) for frames in read_all(self.socket))

    def send(self, rank: int, order: messages.ToFront | messages.ToPlugin) -> None:
        receiver = messages.FRONT if isinstance(order, messages.ToFront) else messages.plugin_name(rank)
        self.socket.send_multipart([receiver, msgspec.msgpack.encode(order)])
