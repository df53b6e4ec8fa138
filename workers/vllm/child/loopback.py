"""A general plug-in, which each of vLLM's processes loads: its stores listen only on the address that they are given.

torch binds a store to every interface, whatever its host. vLLM opens such stores for data parallelism.
"""

import socket
from functools import cache
from typing import Any

from vllm.distributed import utils


@cache
def install() -> None:
    open_store = utils.TCPStore

    def open_bound_store(host_name: str, port: int, *args: Any, **options: Any) -> Any:
        if host_name == "127.0.0.1" and options.get("is_master") and "master_listen_fd" not in options:
            listener = socket.create_server((host_name, port))
            port, options["master_listen_fd"] = listener.getsockname()[1], listener.detach()
        return open_store(host_name, port, *args, **options)

    utils.TCPStore = open_bound_store
