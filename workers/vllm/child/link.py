"""The child's connection to its adapter, whose address and key are in the environment."""

import os
from typing import Any, TypeVar

import zmq

from kvrelay.core.protocol import sockets
from kvrelay.workers.vllm.messages import ADDRESS_VARIABLE, KEY_VARIABLE

_Socket = TypeVar("_Socket", bound=zmq.Socket[Any])


def connect(socket: _Socket, name: bytes) -> _Socket:
    socket.routing_id = name
    sockets.connect(socket, os.environ[ADDRESS_VARIABLE], bytes.fromhex(os.environ[KEY_VARIABLE]))
    return socket
