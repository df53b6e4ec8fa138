"""Checks each read of the toy model's KV, and each cached block, against what undisturbed requests would hold."""

from msgspec.structs import replace

from kvrelay.workers.engine.block_pool import BlockPool
from tests.simulation.scenario import VOCABULARY
from tests.simulation.world import ViolationError
from tests.support.toy_model import ToyRunner


class CheckedRunner(ToyRunner):
    def __init__(self, num_blocks, block_size, truths):
        super().__init__(num_blocks, block_size, VOCABULARY)
        self._truths = truths  # By request id.
        self._unmasked = frozenset()  # The rows whose masks were late in the last step.

    def conclude(self, step, histories, late_rows):
        """Samples the step, with no masks for `late_rows`, and returns its result."""
        result = self.sample(step, {row: it for row, it in histories.items() if row not in late_rows}).wait()
        self._unmasked = late_rows
        return replace(result, late_rows=late_rows)

    def _read(self, chunk, length):
        slots, truth = super()._read(chunk, length), self._truths[chunk.request.id].slots
        # A step that was scheduled ahead may have one position past the request's end, which has no right KV.
        # Nor has a token that was sampled without its mask, and whose chunk is dropped.
        if not chunk.tokens and (chunk.start == len(truth) or chunk.row in self._unmasked):
            length = chunk.start
        if slots[:length] != truth[:length]:
            raise ViolationError(f"wrong KV: a step of {chunk.request.key} read it from blocks {chunk.blocks}")
        return slots


class CheckedPool(BlockPool):
    """The real block pool, beside the memory that it describes. A cached block must hold what its hash says."""

    def __init__(self, runner, contents):
        super().__init__(len(runner.pool))
        self.memory = runner.pool
        self._runner = runner
        self._contents = contents  # By block hash.

    @property
    def block_hashes(self):
        return set(self._block_of)

    @property
    def pinned(self):
        return {block for block, holders in enumerate(self._holders) if holders}

    def cache_full_block(self, block, block_hash):
        super().cache_full_block(block, block_hash)
        self._check_contents(block)

    def overwrite(self, block, slots):
        self.memory[block] = list(slots)
        self._check_contents(block)

    def compute(self, chunk):
        self._runner.compute(chunk)
        size = self._runner.block_size
        for block in chunk.blocks[chunk.start // size : (chunk.end - 1) // size + 1]:
            self._check_contents(block)

    def _check_contents(self, block):
        if (block_hash := self._hash_of.get(block)) and self.memory[block] != self._contents.get(block_hash):
            raise ViolationError(f"wrong KV: block {block} is in a prefix cache, and is not what its hash says")
