"""A worker's host memory and disk, whose copies take virtual time and move one block after another."""

import pickle

from kvrelay.workers.engine.tiers.copies import FromDisk, ToDevice, ToDisk, ToHost
from kvrelay.workers.engine.tiers.lower_tiers import TierSizes
from kvrelay.workers.offload import file_format
from tests.simulation.world import ViolationError


class ToyTiers:
    def __init__(self, cluster, worker):
        self._cluster, self._worker, self._world = cluster, worker, cluster.world
        scenario = cluster.scenario
        self._torn = ["torn"] * scenario.config.block_size
        self.files = cluster.disks[worker.seat]  # By key, a header and blocks. They outlive the worker.
        on_disk = {key: len(blocks) for key, (_, blocks) in self.files.items()}
        self._world.counts["disk: files from an earlier run"] += bool(on_disk)
        self.sizes = TierSizes(*scenario.tier_blocks[worker.seat], scenario.batch_blocks, on_disk)
        self._slots = [self._torn] * self.sizes.num_slots
        self.open = {}  # By id, the copies whose end the engine has not been told of.

    def copy(self, copy):
        self._world.log(self._worker.name, f"copy {copy}")
        self.open[copy.id], failed = copy, []
        self._go_on(copy, self._parts(copy, failed), failed)

    def damage(self, rng):
        """One file gets the contents of another, loses its own, or is deleted."""
        if self.files:
            key, other = rng.choices(list(self.files), k=2)
            header, blocks = self.files.pop(key)
            if (kind := rng.choice(["foreign", "damaged", "deleted"])) == "damaged":
                self.files[key] = header, [*blocks[:-1], pickle.dumps(self._torn)]
            elif kind == "foreign" and len(self.files.get(other, ((), ()))[1]) == len(blocks):
                self.files[key] = self.files[other]

    def _go_on(self, copy, parts, failed):
        # The world's timer and not the process's: a device goes on copying for a frozen process.
        stall_s = self._cluster.faults.meddle_with_tier(self._worker, "disk" if hasattr(copy, "files") else "copy")
        delay = stall_s + self._cluster.scenario.copy_s / 4 * self._world.rng.random()
        self._world.after(delay, self._do_part, copy, parts, failed)

    def _do_part(self, copy, parts, failed):
        worker = self._worker
        if worker.alive and next(parts, False):
            self._go_on(copy, parts, failed)
        else:
            worker.do(worker._call_soon, self._end, copy, failed)

    def _end(self, copy, failed):
        del self.open[copy.id]
        self._worker.engine.copy_ended(copy.id, failed)

    def _parts(self, copy, failed):
        pool, slots, counts = self._worker.pool, self._slots, self._world.counts
        match copy:
            case ToHost(_, blocks, targets):
                return self._to_host(blocks, targets, [pool.versions[block] for block in blocks])
            case ToDevice(_, sources, blocks):
                counts["host: a copy to the device"] += 1
                return (pool.overwrite(it, slots[slot]) or True for slot, it in zip(sources, blocks, strict=True))
            case ToDisk(_, files, dropped):
                return self._write(files, dropped, failed)
            case FromDisk(_, files):
                return self._read(files, failed)

    def _to_host(self, blocks, targets, versions):
        pool = self._worker.pool
        for block, slot, version in zip(blocks, targets, versions, strict=True):
            self._world.counts["a block is evicted during its copy"] += pool.versions[block] != version
            self._slots[slot] = list(pool.memory[block])
            yield True

    def _write(self, files, dropped, failed):
        for file in dropped:
            self._world.counts["disk: a file makes room"] += self.files.pop(file.key, None) is not None
        for index, file in enumerate(files):
            if self._cluster.faults.is_disk_full(self._worker):
                failed.append(index)
                continue
            blocks = [pickle.dumps(self._slots[slot]) for slot in file.slots]
            header = file_format.make_header(repr(file.key), blocks)
            self.files[file.key] = header, [pickle.dumps(self._torn)] * len(blocks)  # As a crash would leave it.
            if sum(len(blocks) for _, blocks in self.files.values()) > self.sizes.disk_blocks:
                raise ViolationError(f"overfull: {self._worker.name}'s disk is over its bound")
            yield True
            if file.key in self.files:
                self.files[file.key] = header, blocks

    def _read(self, files, failed):
        for index, file in enumerate(files):
            header, blocks = self.files.get(file.key, (b"", []))
            for slot, block in zip(file.slots, blocks, strict=False):
                self._slots[slot] = pickle.loads(block)
            if blocks and file_format.is_intact(header, repr(file.key), blocks):
                self._world.counts["disk: a file is read"] += 1
            else:
                self._world.counts["disk: a file is a miss"] += 1
                failed.append(index)
            yield True
