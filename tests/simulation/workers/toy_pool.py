"""vLLM's block pool, beside the memory that it describes. It has hashes of its own, and may cache a block twice."""

from collections import OrderedDict
from dataclasses import dataclass
from types import SimpleNamespace

from kvrelay.core.protocol.block_hashes import HashInputs
from kvrelay.workers.vllm.child.translation import KvEventCollector, image_identifier
from tests.simulation.world import ViolationError


@dataclass
class BlockStored:
    block_hashes: list[bytes]
    parent_block_hash: bytes | None
    token_ids: list[int]
    extra_keys: list[tuple | None]
    lora_name: str | None
    group_idx: int = 0


@dataclass
class BlockRemoved:
    block_hashes: list[bytes]
    group_idx: int = 0


class ToyPool:
    """A block's hash is made of the last slot of KV that it should have, which is a digest of all before it."""

    def __init__(self, num_blocks, hasher, counts):
        self.size = hasher.block_size
        self.memory = [[None] * self.size for _ in range(num_blocks)]
        self._hasher = hasher
        self._counts = counts
        self._holders = [0] * num_blocks
        self._free = OrderedDict.fromkeys(range(num_blocks))  # The first is the next to be taken.
        self._cached = {}  # By block: vLLM's hash, the routers' hash, and the slots that it must have.
        self._copies = {}  # By vLLM's hash, the blocks.
        self._events = []
        self._collector = KvEventCollector(0, self.size, self._copies.get)

    @property
    def num_free(self):
        return len(self._free)

    @property
    def num_pinned(self):
        return len(self.memory) - len(self._free)

    @property
    def block_hashes(self):
        return {ours for _, ours, _ in self._cached.values()}

    def check(self):
        assert self._free.keys() == {block for block, holders in enumerate(self._holders) if not holders}

    def take_events(self):
        self._collector.publish(SimpleNamespace(events=self._events))
        self._events = []
        return self._collector.take()

    def match(self, job):
        """The last token is always computed, for its logits."""
        blocks = []
        for index in range((len(job.tokens) - 1) // self.size):
            if not (copies := self._copies.get(self._hash(job, index))):
                break
            blocks.append(copies[0])
        if blocks and job.add.reports_hits:
            self._counts["vLLM: hits are announced again"] += 1
            self._announce(job, 0, len(blocks))
        return blocks

    def lacking(self, job, length, hit=()):
        """The free blocks that it would take to hold so many tokens."""
        return max(0, -(-length // self.size) - len(job.blocks) - len(hit)) + sum(map(self._free.__contains__, hit))

    def allocate(self, job, length, hit=()):
        job.num_cached += len(hit)
        for block in hit:
            self._pin(job, block)
        while len(job.blocks) * self.size < length:
            self._pin(job, block := next(iter(self._free)))
            if entry := self._cached.pop(block, None):
                self._copies[entry[0]].remove(block)
                self._events.append(BlockRemoved([entry[0]]))

    def free(self, job):
        for block in reversed(job.blocks):
            self._holders[block] -= 1
            if not self._holders[block]:
                self._free[block] = None
                self._free.move_to_end(block, last=block in self._cached)
        job.blocks, job.num_cached, job.num_computed = [], 0, 0

    def cache(self, job):
        size, first, end = self.size, job.num_cached, job.num_computed // self.size
        if first >= end:
            return
        self._hasher.extend(
            job.router_hashes, job.tokens, HashInputs(job.add.cache_salt, job.add.adapter, job.add.images)
        )
        for index in range(first, end):
            block, theirs = job.blocks[index], self._hash(job, index)
            self._counts["vLLM: a block is cached twice"] += bool(self._copies.get(theirs))
            self._copies.setdefault(theirs, []).append(block)
            self._cached[block] = theirs, job.router_hashes[index], job.slots[index * size : (index + 1) * size]
            self._check_contents(block)
        self._announce(job, first, end)
        job.num_cached = end

    def compute(self, job, end):
        size, start = self.size, job.num_computed
        if [slot for block in job.blocks for slot in self.memory[block]][:start] != job.slots[:start]:
            raise ViolationError(f"wrong KV: a step of job {job.number} read it from blocks {job.blocks}")
        for at in range(start, end):
            self.memory[block := job.blocks[at // size]][at % size] = job.slots[at]
            self._check_contents(block)
        job.num_computed = end

    def overwrite(self, block, slots):
        self.memory[block] = list(slots)
        self._check_contents(block)

    def _pin(self, job, block):
        self._free.pop(block, None)
        self._holders[block] += 1
        job.blocks.append(block)

    def _hash(self, job, index):
        end = (index + 1) * self.size
        covered = [job.tokens[it.start : min(it.end, end)] for it in job.add.images if it.start < end]
        return b"%d %a" % (job.slots[end - 1], covered)  # No slot depends on the tokens under an image.

    def _announce(self, job, first, end):
        hashes, lora = (
            [self._hash(job, index) for index in range(first, end)],
            job.add.adapter and job.add.adapter.digest,
        )
        parent, tokens = self._hash(job, first - 1) if first else None, job.tokens[first * self.size : end * self.size]
        keys = [self._extra_keys(job.add, index * self.size) for index in range(first, end)]
        self._events.append(BlockStored(hashes, parent, tokens, keys, lora))

    def _extra_keys(self, add, start):
        keys = [add.adapter.digest] if add.adapter else []
        inside = (it for it in add.images if it.start < start + self.size and start < it.end)
        keys += [(image_identifier(it), it.start - start) for it in inside]
        return (*keys, add.cache_salt) if add.cache_salt and not start else tuple(keys) or None

    def _check_contents(self, block):
        if block in self._cached and self.memory[block] != self._cached[block][2]:
            raise ViolationError(f"wrong KV: block {block} is in a prefix cache, and is not what its hash says")
