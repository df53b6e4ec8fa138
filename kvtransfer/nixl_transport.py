"""Reads a peer's DRAM or VRAM through NIXL's UCX back end."""

import ipaddress
import os
import queue
import time
from contextlib import suppress
from typing import NamedTuple

import msgspec
import numpy as np
import torch

from kvrelay.core.process.background import start_thread
from kvrelay.kvtransfer.handoff import Read
from kvrelay.kvtransfer.local_ucx import PeerProcess, close_port
from kvrelay.kvtransfer.nixl_internals import Agent
from kvrelay.kvtransfer.transport import ReadEnded, check_blocks, part_to_read

# A read over TCP advances only while it is polled or the progress thread runs. One that stays open
# has a frozen peer, and is polled less and less often.
_POLL_S = (50e-6, 0.05)


class _Region(msgspec.Struct):
    """A registered pool, in plain integers: NIXL's own serialiser for descriptors is pickle."""

    agent: bytes
    memory: str
    address: int
    device: int
    block_bytes: int
    num_blocks: int
    pid: int | None = None  # Only if UCX has no TCP port, so that a reader can notice this process's death.


class _Pool(NamedTuple):
    name: str  # Of its NIXL agent.
    region: _Region
    descriptors: dict[tuple[int, int], int]  # Prepared lists, by the offset and the size of their run in a block.
    process: PeerProcess | None = None


class NixlTransport:
    name = "nixl"

    def __init__(self, pool: torch.Tensor, host: str) -> None:
        if pool.is_cuda:  # Without this, UCX reads another process's VRAM 500 times more slowly, and says nothing.
            os.environ.setdefault("UCX_CUDA_IPC_ENABLE_GET_ZCOPY", "on")
        has_no_port = ipaddress.ip_address(host).is_loopback and close_port(on_gpu=pool.is_cuda)
        self._pool = pool
        memory, device = ("VRAM_SEG", pool.device.index) if pool.is_cuda else ("DRAM_SEG", 0)
        self._agent = Agent(memory, pool.data_ptr(), pool.nbytes, device)
        region = _Region(self._agent.metadata, memory, pool.data_ptr(), device, pool[0].nbytes, len(pool))
        region.pid = os.getpid() if has_no_port else None
        self.endpoint = msgspec.msgpack.encode(region)
        self._local = _Pool(self._agent.local_name, region, {})
        self._describe(self._local, 0, region.block_bytes)
        self._peers: dict[bytes, _Pool] = {}  # By endpoint.
        self._forgotten: set[bytes] = set()  # To be disconnected once their open reads have ended.

        # The agent has no lock, so from here on only this thread touches it.
        self._queue: queue.Queue[tuple[Read, ReadEnded] | bytes | None] = queue.Queue()
        self._thread = start_thread("nixl", self._run)

    def read(self, read: Read, ended: ReadEnded) -> None:
        self._queue.put((read, ended))

    def forget(self, endpoint: bytes) -> None:
        self._queue.put(endpoint)

    def close(self) -> None:
        self._queue.put(None)
        self._thread.join()

    def _run(self) -> None:
        if self._pool.is_cuda:
            torch.cuda.set_device(self._pool.device)  # UCX needs the device's context on this thread.
        open_reads: dict[int, tuple[Read, ReadEnded]] = {}
        posted_at = 0.0
        while True:
            pause = min(max((time.monotonic() - posted_at) / 20, _POLL_S[0]), _POLL_S[1])
            with suppress(queue.Empty):
                if (job := self._queue.get(timeout=pause if open_reads else None)) is None:
                    break
                if isinstance(job, bytes):
                    self._forgotten.add(job)
                elif (handle := self._post(*job)) is not None:
                    open_reads[handle], posted_at = job, time.monotonic()
            for handle, (read, ended) in list(open_reads.items()):
                if self._has_ended(handle, read, ended):
                    del open_reads[handle]
            for endpoint in self._forgotten.difference(read.endpoint for read, _ in open_reads.values()):
                self._forgotten.remove(endpoint)
                self._disconnect(endpoint)
        self._shut_down(open_reads)

    def _post(self, read: Read, ended: ReadEnded) -> int | None:
        handle = None
        try:
            peer = self._peers.get(read.endpoint) or self._connect(read.endpoint)
            part = part_to_read(read, peer.region.block_bytes, self._local.region.block_bytes)
            check_blocks(read.remote, peer.region.num_blocks)
            check_blocks(read.local, len(self._pool))
            local = self._describe(self._local, part.local_offset, part.size)
            remote = self._describe(peer, part.remote_offset, part.size)
            ours, theirs = np.array(read.local, np.int32), np.array(read.remote, np.int32)
            handle = self._agent.new_read(local, ours, remote, theirs)
            self._agent.post(handle)  # On one host this does the whole copy, without the GIL.
        except Exception as error:
            self._end(handle, read, ended, error)
            return None
        return handle

    def _has_ended(self, handle: int, read: Read, ended: ReadEnded) -> bool:
        # Releasing a handle does not stop its writes, so a read is never given up: it ends when NIXL says,
        # or when its peer is gone.
        try:
            if self._agent.is_running(handle):
                if (process := self._peers[read.endpoint].process) and process.is_gone():
                    raise ConnectionError("the peer has died")
                return False
        except Exception as error:
            self._end(handle, read, ended, error)
        else:
            self._end(handle, read, ended, None)
        return True

    def _end(self, handle: int | None, read: Read, ended: ReadEnded, error: Exception | None) -> None:
        if error is not None:  # NIXL never mends a broken connection, although the peer may live on.
            self._forgotten.add(read.endpoint)
        if handle is not None:
            with suppress(Exception):  # It may have gone with its peer.
                self._agent.release_read(handle)
        ended(None if error is None else f"NIXL read failed: {type(error).__name__}: {error}")

    def _connect(self, endpoint: bytes) -> _Pool:
        region = msgspec.msgpack.decode(endpoint, type=_Region)
        process = PeerProcess(region.pid) if region.pid else None
        self._peers[endpoint] = _Pool(self._agent.connect(region.agent).decode(), region, {}, process)
        return self._peers[endpoint]

    def _disconnect(self, endpoint: bytes) -> None:
        """On a GPU, a dead peer's pool stays allocated for as long as anyone has it mapped."""
        if peer := self._peers.pop(endpoint, None):
            self._release(peer)
            with suppress(Exception):  # NIXL has done so itself if a read met the peer's death.
                self._agent.disconnect(peer.name)

    def _describe(self, pool: _Pool, offset: int, size: int) -> int:
        """One descriptor for that run of each block, prepared once, so that a read names blocks by index."""
        if (offset, size) not in pool.descriptors:
            region = pool.region
            rows = np.empty((region.num_blocks, 3), np.uint64)
            rows[:, 0] = region.address + offset + np.arange(region.num_blocks, dtype=np.uint64) * region.block_bytes
            rows[:, 1:] = size, region.device
            pool.descriptors[offset, size] = self._agent.prepare(pool.name, region.memory, rows)
        return pool.descriptors[offset, size]

    def _release(self, pool: _Pool) -> None:
        for descriptors in pool.descriptors.values():
            self._agent.release_descriptors(descriptors)

    def _shut_down(self, open_reads: dict[int, tuple[Read, ReadEnded]]) -> None:
        for handle in open_reads:
            with suppress(Exception):
                self._agent.release_read(handle)
        for pool in [*self._peers.values(), self._local]:
            self._release(pool)
        self._agent.deregister()
        del self._agent  # Destroying the agent closes its connections. Only then has every read ended.
        for _, ended in open_reads.values():
            ended("the transport was closed")
