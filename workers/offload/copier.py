"""Carries out a rank's copies between tiers. Each kind has a thread, so that none waits for another, or for a step."""

import queue
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from kvrelay.core.process.background import start_thread
from kvrelay.workers.engine.tiers.copies import Copy, CopyEnded, File, FromDisk, ToDevice, ToDisk, ToHost
from kvrelay.workers.offload.block_files import BlockFiles
from kvrelay.workers.offload.host_memory import HostMemory

_READERS = 4  # An SSD needs several reads at once for its full speed, and so does the checksum.


class RankCopier:
    """A `Copier`. A memory copy that raises fails the process, as the device's state is then unknown."""

    def __init__(self, memory: HostMemory, files: BlockFiles | None) -> None:
        self._memory = memory
        self._files = files
        self._readers = ThreadPoolExecutor(_READERS, "disk-read")
        self._queues = {
            kind: queue.Queue[tuple[Copy, CopyEnded] | None]() for kind in (ToHost, ToDevice, ToDisk, FromDisk)
        }
        for kind, jobs in self._queues.items():
            start_thread(kind.__name__, partial(self._run, jobs))

    def copy(self, copy: Copy, ended: CopyEnded) -> None:
        self._queues[type(copy)].put((copy, ended))

    def close(self) -> None:
        """It does not wait, since the disk may hang."""
        for jobs in self._queues.values():
            jobs.put(None)

    def _run(self, jobs: queue.Queue[tuple[Copy, CopyEnded] | None]) -> None:
        while job := jobs.get():
            copy, ended = job
            ended([index for index, is_done in enumerate(self._carry_out(copy)) if not is_done])
        if jobs is self._queues[FromDisk]:
            self._readers.shutdown()

    def _carry_out(self, copy: Copy) -> list[bool]:
        """Whether each of its files was read or written."""
        match copy:
            case ToHost(_, blocks, slots):
                self._memory.to_host(blocks, slots)
            case ToDevice(_, slots, blocks):
                self._memory.to_device(slots, blocks)
            case ToDisk(_, files, dropped):
                assert self._files is not None
                for file in dropped:
                    self._files.drop(file)
                self._files.touch(copy.touched)
                return [self._files.write(file, self._memory.views(file.slots)) for file in files]
            case FromDisk(_, files):
                return list(self._readers.map(self._read, files))
        return []

    def _read(self, file: File) -> bool:
        assert self._files is not None
        return self._files.read(file, self._memory.views(file.slots))
