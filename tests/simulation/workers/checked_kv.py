"""Checks each read of the toy model's KV, and each cached block, against what undisturbed requests would hold."""

from itertools import chain
from math import inf

from msgspec.structs import replace

from kvrelay.workers.engine.cache.block_pool import BlockPool
from tests.simulation.scenario import VOCABULARY
from tests.simulation.world import ViolationError
from tests.support.toy_model import ToyRunner, block_of


class CheckedRunner(ToyRunner):
    def __init__(self, num_blocks, block_size, truths, groups):
        super().__init__(num_blocks, block_size, VOCABULARY, groups)
        self._truths = truths  # By request id.
        self._unmasked = {}  # For each row whose mask was late in the last step, where its own tokens ended.

    def conclude(self, step, histories, late_rows):
        """Samples the step, with no masks for `late_rows`, and returns its result."""
        result = self.sample(step, {row: it for row, it in histories.items() if row not in late_rows}).wait()
        self._unmasked = {row: self._chunks[row].end for row in late_rows}
        return replace(result, late_rows=late_rows)

    def _read_drafts(self, chunk, accepted, *, is_masked):
        """Drafts that were accepted without their grammar are not the reply's. Their chunk is dropped."""
        is_spoilt = chunk.request.params.grammar and not is_masked
        return self._read(chunk, chunk.end + accepted, (), chunk.end if is_spoilt else inf)

    def _read(self, chunk, length, state, right_until=inf):
        truth, seen = self._truths[chunk.request.id].slots, list(self._in_view(chunk, length))
        # Drafts, and a step that was scheduled ahead, may have positions past the request's end, with no right KV.
        # Nor has a token that was sampled without its mask, and whose chunk is dropped.
        end = min(length, right_until, len(truth))
        end = max(end, min(length, chunk.end)) if chunk.tokens else min(end, self._unmasked.get(chunk.row, inf))
        for group, (first, slots) in enumerate(seen):
            if slots[: max(0, end - first)] != block_of(truth[first:end], group):
                raise ViolationError(f"wrong KV: a step of {chunk.request.key} read it from {chunk.tables[group]}")
        for part, block in enumerate(state if end == length else ()):
            if self.pool[block] != block_of([truth[end - 1]] * self.block_size, len(seen), part):
                raise ViolationError(f"wrong state: a step of {chunk.request.key} read it from {state}")
        return seen[0][1]


class CheckedPool(BlockPool):
    """The real block pool, beside the memory that it describes. A cached block must hold what its hash says."""

    def __init__(self, runner, contents):
        super().__init__(len(runner.pool))
        self.memory = runner.pool
        self._runner = runner
        self._contents = contents  # By block hash.

    @property
    def pinned(self):
        bundled = {block for first in self._cached for block in self.whole(first)}
        return {block for block, holders in enumerate(self._holders) if holders} - bundled

    def cache_full_block(self, block, block_hash):
        super().cache_full_block(block, block_hash)
        self._check_contents(block)

    def overwrite(self, block, slots):
        self.memory[block] = list(slots)
        self._check_contents(block)

    def compute(self, chunk):
        chunk = self._runner.compute(chunk)
        size, groups = self._runner.block_size, len(self._runner.groups.windows)
        last = chunk.end + chunk.lookahead - 1
        written = [table[chunk.start // size : last // size + 1] for table in chunk.tables[:groups]]
        for block in chain(*written, *(table[1:2] for table in chunk.tables[groups:])):
            self._check_contents(block)

    def _check_contents(self, block):
        if key := self._hash_of.get(block):
            block_hash, group = (key, 0) if isinstance(key, bytes) else key
            slots, is_state = self._contents.get(block_hash, []), group == len(self._runner.groups.windows)
            for part, each in enumerate(self.whole(block)):
                if self.memory[each] != block_of(slots[-1:] * len(slots) if is_state else slots, group, part):
                    what = "state" if is_state else "KV"
                    raise ViolationError(
                        f"wrong {what}: block {each} is in a prefix cache, and is not what its hash says"
                    )
