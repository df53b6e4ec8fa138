"""Turns `--transfer` into a transport."""

import logging

import torch

from kvrelay.core.errors import StartupError
from kvrelay.kvtransfer.nixl_transport import NixlTransport
from kvrelay.kvtransfer.tcp_transport import TcpTransport
from kvrelay.kvtransfer.transport import Transport

logger = logging.getLogger(__name__)


def open_transport(choice: str, pool: torch.Tensor, host: str, secret: bytes, timeout_s: float) -> Transport:
    if choice in ("auto", "nixl"):
        try:
            return NixlTransport(pool, host)
        except Exception as error:  # NIXL's exceptions share no base class.
            if choice == "nixl":
                raise StartupError(f"--transfer nixl cannot be used: {error}. Try --transfer tcp.") from error
            logger.warning("NIXL cannot be used (%s), so KV blocks will move over TCP.", error)
    return TcpTransport(pool, host, secret, timeout_s)
