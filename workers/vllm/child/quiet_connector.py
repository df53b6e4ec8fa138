"""vLLM's NIXL connector, for a CPU: NIXL's idle thread sleeps, where it would spin on a core that the model needs."""

import sys
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.nixl import NixlConnector
from vllm.distributed.nixl_utils import NixlWrapper

from kvrelay.kvtransfer.nixl_internals import PROGRESS_DELAY_US

__all__ = ["NixlConnector"]

_bindings = sys.modules[NixlWrapper.__module__].nixlBind
_make_agent = _bindings.nixlAgent


def _make_quiet_agent(name: str, config: Any) -> Any:
    config.pthrDelay = PROGRESS_DELAY_US
    return _make_agent(name, config)


_bindings.nixlAgent = _make_quiet_agent
