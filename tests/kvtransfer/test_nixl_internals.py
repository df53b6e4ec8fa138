"""NIXL still has the private names that kvrelay uses. No agent is started."""

import sys
from importlib.metadata import version
from pkgutil import resolve_name

import pytest

NAMES = [
    *["DRAM_SEG", "VRAM_SEG", "NIXL_INIT_AGENT", "NIXL_IN_PROG", "NIXL_READ", "nixlRegDList", "nixlXferDList"],
    *(f"nixlAgentConfig.{name}" for name in ["useProgThread", "useListenThread", "pthrDelay"]),
    *(f"nixlAgent.{name}" for name in ["getAvailPlugins", "createBackend", "registerMem", "deregisterMem"]),
    *(f"nixlAgent.{name}" for name in ["getLocalMD", "loadRemoteMD", "invalidateRemoteMD"]),
    *(f"nixlAgent.{name}" for name in ["prepXferDlist", "releasedDlistH"]),
    *(f"nixlAgent.{name}" for name in ["makeXferReq", "postXferReq", "getXferStatus", "releaseXferReq"]),
]


@pytest.mark.skipif(sys.platform != "linux", reason="NIXL exists only for Linux")
@pytest.mark.parametrize("name", NAMES)
def test_nixl_has_the_name(name):
    try:
        resolve_name(f"nixl:_bindings.{name}")
    except (ImportError, AttributeError):
        pytest.fail(f"NIXL {version('nixl')} no longer has _bindings.{name}. Adapt kvtransfer/nixl_internals.py.")
