"""All that kvrelay uses of NIXL's private module `_bindings`. NIXL's version is capped for its sake.

The public `nixl_agent` wrapper will not do: it fixes the progress thread's delay at zero, and so spins a whole core.
"""

import uuid
from collections.abc import Callable

import numpy as np

PROGRESS_DELAY_US = 100_000  # The thread also wakes on traffic, so this adds no latency.


class Agent:
    """Serves one range of memory over UCX, and reads from peers. It has no lock, so use it on one thread at a time."""

    def __init__(self, memory: str, address: int, size: int, device: int) -> None:
        """`memory` is "DRAM_SEG" or "VRAM_SEG"."""
        from nixl import _bindings  # Here, because the package exists only for Linux.

        config = _bindings.nixlAgentConfig()
        config.useProgThread = True  # Without it, peers' reads from us stall.
        config.useListenThread = False
        config.pthrDelay = PROGRESS_DELAY_US
        # Peers remember an agent by name, so each start takes a new one.
        self._nixl, self._agent = _bindings, _bindings.nixlAgent(f"kvrelay-{uuid.uuid4().hex}", config)
        if "UCX" not in self._agent.getAvailPlugins():
            raise RuntimeError("its UCX plugin is missing")
        self._agent.createBackend("UCX", {})
        self._registration = _bindings.nixlRegDList(getattr(_bindings, memory), [(address, size, device, "")])
        self._agent.registerMem(self._registration, [])
        self.local_name: str = _bindings.NIXL_INIT_AGENT  # Stands for this agent in `prepare`.
        self.metadata: bytes = self._agent.getLocalMD()
        self.connect: Callable[[bytes], bytes] = self._agent.loadRemoteMD  # Takes a peer's metadata, gives its name.
        self.disconnect: Callable[[str], object] = self._agent.invalidateRemoteMD
        self.post: Callable[[int], object] = self._agent.postXferReq
        self.release_read: Callable[[int], object] = self._agent.releaseXferReq
        self.release_descriptors: Callable[[int], object] = self._agent.releasedDlistH

    def prepare(self, name: str, memory: str, rows: np.ndarray) -> int:
        """A handle on descriptors of that agent's memory. Each row is an address, a size and a device."""
        return int(self._agent.prepXferDlist(name, self._nixl.nixlXferDList(getattr(self._nixl, memory), rows), []))

    def new_read(self, local: int, ours: np.ndarray, remote: int, theirs: np.ndarray) -> int:
        """A handle to `post`. The arrays index the two prepared lists, and NIXL merges neighbouring descriptors."""
        return int(self._agent.makeXferReq(self._nixl.NIXL_READ, local, ours, remote, theirs))

    def is_running(self, read: int) -> bool:
        """Raises if that read has failed."""
        return bool(self._agent.getXferStatus(read) == self._nixl.NIXL_IN_PROG)

    def deregister(self) -> None:
        self._agent.deregisterMem(self._registration, [])
