"""Matches, allocates, caches and frees a sequence's blocks in every group of layers, so the scheduler knows no kind.

Full attention keeps every block, so any prefix can resume. A window lets go of the blocks that have left it, and a
recurrent state is overwritten by each token. For those, only a sequence's *resume points* stay in the cache for long.
"""

from bisect import bisect_right
from collections.abc import Collection
from itertools import chain, islice, repeat, takewhile
from operator import eq
from typing import Protocol

from kvrelay.core.protocol.block_hashes import BlockHasher, cache_key
from kvrelay.core.protocol.wire import Request
from kvrelay.workers.engine.cache.block_pool import BlockPool
from kvrelay.workers.engine.cache.groups import LayerGroups, Window, blocks_in_use
from kvrelay.workers.engine.cache.prefix_hits import Hit, find_hit
from kvrelay.workers.engine.held_blocks import HeldBlocks, SavedState
from kvrelay.workers.engine.sequence import Sequence
from kvrelay.workers.engine.step import state_table

# Nobody knows where a reply will end, so its state is saved this often. The last two stay in the cache.
REPLY_INTERVAL = 32
# A template may write a reply's tool call in another way than the model did. So windows can resume this far back.
REPLY_TAIL = 256


def marked_points(request: Request, block_size: int) -> list[int]:
    """The resume points, in blocks, that the request alone gives: the frontend's marks, and its prompt's end."""
    last = len(request.prompt) - 1
    marks = [min(mark, last) for mark in request.resume_marks]
    if last - max(marks, default=-REPLY_INTERVAL) >= REPLY_INTERVAL:
        marks.append(last)
    return sorted({mark // block_size for mark in marks} - {0})


class CacheWatcher(Protocol):
    """Learns what is worth keeping beyond the device."""

    def advanced(self, sequence: Sequence, first_block: int) -> None:
        """Its blocks from this one up to `num_cached_blocks` have just been cached."""

    def freeing(self, sequence: Sequence) -> None: ...

    def shared_depth(self, sequence: Sequence) -> int:
        """As `Hit.shared_depth`, over all the tiers."""


class CacheManager:
    def __init__(self, pool: BlockPool, hasher: BlockHasher, groups: LayerGroups, step_tokens: int) -> None:
        self.pool = pool
        self.groups = groups
        self.block_size = size = hasher.block_size
        self.is_plain = groups.resumes_anywhere  # Then a sequence has blocks for all its tokens, and nothing else.
        self.watcher: CacheWatcher | None = None
        self._hasher = hasher
        self._step_tokens = step_tokens
        self._state_group = len(groups.windows)
        self.reply_interval = max(1, REPLY_INTERVAL // size) * size

    @property
    def can_rewind(self) -> bool:
        """Whether a chunk may be computed again. A recurrent state cannot give its tokens back."""
        return not self.groups.state_blocks

    def most_blocks(self, tokens: int) -> int:
        if self.is_plain:
            return -(-tokens // self.block_size)
        return self.groups.most_blocks(tokens, self.block_size, self._step_tokens)

    def first_block(self, window: Window, num_tokens: int) -> int:
        """The first that a group holds once so many tokens are computed."""
        return window.first_seen(num_tokens - 1) // self.block_size

    def deepest_hit(self, sequence: Sequence) -> int:
        """In blocks. A hit must end before the first position whose logits are needed."""
        unscored = sequence.unscored
        return (unscored.start if unscored and not sequence.source else len(sequence.tokens) - 1) // self.block_size

    def match(self, sequence: Sequence) -> Hit:
        """Its prefix-cache hit. Sets `num_lacking`."""
        self._hasher.extend(sequence.hashes, sequence.tokens, sequence.request)
        length = len(sequence.tokens)
        hit = find_hit(self.pool, self.groups, self.block_size, sequence.hashes, self.deepest_hit(sequence))
        if self.is_plain:
            sequence.num_lacking = -(-length // self.block_size) - hit.depth
            return hit
        if sequence.source:  # It goes on from the end of its prompt, and needs of the hit only what is in view there.
            counts = [max(0, hit.depth - self.first_block(window, length)) for window in self.groups.windows]
            tables = [table[len(table) - count :] for table, count in zip(hit.tables, counts, strict=True)]
            hit = hit._replace(tables=tables, state=None)
        sequence.num_lacking = sum(map(len, self._lacking(sequence, hit))) + self.groups.state_blocks
        return hit

    def allocate(self, sequence: Sequence, hit: Hit) -> bool:
        """Gives it the hit that `match` has just found, and the blocks that it lacks. False if they do not fit."""
        pool, shared = self.pool, hit.blocks
        if (blocks := pool.allocate(sequence.num_lacking, shared)) is None:
            return False
        fresh, tables, firsts = islice(blocks, len(shared), None), [], []
        for lacking, cached in zip(self._lacking(sequence, hit), hit.tables, strict=True):
            firsts.append(first := lacking.start - len(cached))
            tables.append((*[0] * first, *cached, *islice(fresh, len(lacking))))
        num_hit = sum(map(len, hit.tables))
        held = sequence.blocks = HeldBlocks(tuple(tables), firsts, min(map(len, tables)) * self.block_size)
        if self.groups.state_blocks:
            held.tables, held.state = (*tables, ()), pool.bundle(fresh)
        if hit.state is not None:
            held.saved.append(SavedState(hit.depth * self.block_size, pool.whole(hit.state)))
            num_hit += self.groups.state_blocks
        if not self.is_plain:
            shared_depth = self.watcher.shared_depth(sequence) if self.watcher else hit.shared_depth
            points = {*marked_points(sequence.request, self.block_size), hit.depth, shared_depth}
            held.resume_points = sorted(points - {0})
        held.count, held.num_hit = num_hit + sequence.num_lacking, num_hit
        sequence.num_cached_blocks = hit.depth
        sequence.num_computed = sequence.num_scheduled = hit.depth * self.block_size
        return True

    def wait_for(self, owner: Sequence, follower: Sequence, depth: int) -> int:
        """How many blocks `owner` must cache, for `follower` to hit `depth` or more of them. 0 if it is past that.

        Where not every prefix resumes, that is their whole common prefix, which becomes a resume point.
        """
        if not self.is_plain:
            usable = islice(follower.hashes, (len(follower.tokens) - 1) // self.block_size)
            depth = sum(takewhile(bool, map(eq, owner.hashes, usable)))
            if owner.num_cached_blocks < depth:
                owner.blocks.resume_points = sorted({*owner.blocks.resume_points, depth})
        return depth if owner.num_cached_blocks < depth else 0

    def num_needed(self, sequence: Sequence, tokens: int) -> int:
        """The further blocks that it needs to have room for so many tokens."""
        wanted = -(-tokens // self.block_size)
        return sum(max(0, wanted - len(table)) for table in sequence.blocks.tables[: self._state_group])

    def grow(self, sequence: Sequence, tokens: int) -> bool:
        """Makes room for so many tokens, at least its `room`, or does nothing if the blocks do not fit."""
        held, wanted = sequence.blocks, -(-tokens // self.block_size)
        tables = list(held.tables)
        needed = wanted - len(tables[0]) if self.is_plain else self.num_needed(sequence, tokens)
        if (blocks := self.pool.allocate(needed)) is None:
            return False
        for group in range(self._state_group):
            if (count := wanted - len(tables[group])) > 0:
                tables[group] += tuple(blocks[:count])
                del blocks[:count]
        held.tables, held.room, held.count = tuple(tables), wanted * self.block_size, held.count + needed
        return True

    def trim(self, sequence: Sequence) -> None:
        """Frees the blocks beyond its computed tokens."""
        assert self.is_plain and sequence.num_scheduled == sequence.num_computed
        held, used = sequence.blocks, -(-sequence.num_computed // self.block_size)
        self.pool.release(held.tables[0][used:])
        held.tables, held.room, held.count = (held.tables[0][:used],), used * self.block_size, used

    def prepare_chunk(self, sequence: Sequence, start: int, end: int) -> int:
        """Gets its tables ready for a chunk, and returns where that must end. Not needed while `is_plain`.

        A window grows as far as the free blocks allow. A state can be saved only where a chunk ends.
        """
        held = sequence.blocks
        if end > held.room:
            end = min(end, held.room + self.pool.num_free // self._state_group * self.block_size)
            self.grow(sequence, end)
        if not held.state:
            return end
        source, target = self.state_after(sequence, start), held.state
        if (position := self._next_save(sequence, start, end)) and (fresh := self._spare_state(sequence, position)):
            held.saved.append(SavedState(end := position, target))
            held.state, held.count = fresh, held.count + len(fresh)
        if source is not held.state_pair[0] or target is not held.state_pair[1]:
            held.tables, held.state_pair = (*held.tables[:-1], state_table(source, target)), (source, target)
        return end

    def state_after(self, sequence: Sequence, num_tokens: int) -> tuple[int, ...]:
        """The blocks of its recurrent state, given that so many of its tokens are scheduled."""
        saved = sequence.blocks.saved
        return saved[-1].blocks if saved and saved[-1].position == num_tokens else sequence.blocks.state

    def advance(self, sequence: Sequence, num_computed: int) -> None:
        """Caches what is now final, and lets go of what no later token needs."""
        sequence.num_computed, held = num_computed, sequence.blocks
        if (num_full := num_computed // self.block_size) > (num_cached := sequence.num_cached_blocks):
            hashes = sequence.hashes
            self._hasher.extend(hashes, sequence.tokens, sequence.request)
            for group, window in enumerate(self.groups.windows):
                new = slice(max(num_cached, held.firsts[group]), num_full)
                keys = map(cache_key, hashes[new], repeat(group)) if group else hashes[new]
                for block, key in zip(held.tables[group][new], keys, strict=True):
                    self.pool.cache_full_block(block, key)
                if window.size:
                    self._slide(sequence, group, window)
            while held.lingering and held.lingering[0][0] + REPLY_TAIL < num_computed:
                self.pool.evict_first(held.lingering.popleft()[1])
            sequence.num_cached_blocks = num_full
        if held.saved:
            self._cache_states(sequence)
        if self.watcher and num_full > num_cached:
            self.watcher.advanced(sequence, num_cached)

    def free(self, sequence: Sequence) -> None:
        if self.watcher and sequence.blocks.tables:
            self.watcher.freeing(sequence)
        held, sequence.blocks = sequence.blocks, HeldBlocks()
        self.pool.release(held.reserved + [blocks[0] for blocks in held.bundles()])
        for table in reversed(held.by_group()):
            self.pool.release(table)
        # A next turn may drop a reply's last few tokens, such as white space. Few part from it before those.
        since_last = sequence.num_computed % self.reply_interval
        last_but_one = sequence.num_computed - since_last - self.reply_interval
        if held.state and since_last >= self.reply_interval / 4 and self._is_in_reply(sequence, last_but_one):
            self.pool.evict_first(self._state_key(sequence, last_but_one))
        sequence.num_computed = sequence.num_scheduled = 0

    def import_targets(self, sequence: Sequence) -> list[int]:
        """The blocks that an import's reads may write to."""
        held, depth = sequence.blocks, sequence.num_cached_blocks
        tables = (table[max(first, depth) :] for table, first in zip(held.tables, held.firsts, strict=False))
        return list(chain(*tables, *held.bundles()))

    def num_freed_by(self, sequence: Sequence, kept: Collection[int]) -> int:
        """How many blocks its preemption would free at the least, besides those in `kept`."""
        held = sequence.blocks
        if sequence.source or sequence.is_fetching:
            return held.count - held.num_hit

        def is_unshared(block: int) -> bool:
            return self.pool.holders(block) == 1 and block not in kept

        tails = sum(len(list(takewhile(is_unshared, reversed(table)))) for table in held.by_group())
        return tails + sum(len(blocks) for blocks in held.bundles() if is_unshared(blocks[0]))

    def _lacking(self, sequence: Sequence, hit: Hit) -> list[range]:
        """By attention group, the entries of its table that get new blocks when it is admitted."""
        length, size = len(sequence.tokens), self.block_size
        ranges, whole = [], -(-length // size)
        for window, cached in zip(self.groups.windows, hit.tables, strict=True):
            if sequence.source or not window.size:
                ranges.append(range(max(hit.depth, self.first_block(window, length)), whole))
            else:
                end = hit.depth - len(cached) + blocks_in_use(window, size, self._step_tokens)
                ranges.append(range(hit.depth, min(whole, end)))
        return ranges

    def _slide(self, sequence: Sequence, group: int, window: Window) -> None:
        """Blocks that no resume point needs are evicted first. The first group's are not: routers go by those."""
        held, num_computed = sequence.blocks, sequence.num_computed
        left = range(held.firsts[group], self.first_block(window, num_computed))
        table, points, is_reply = held.tables[group], held.resume_points, self._is_in_reply(sequence, num_computed)
        for index in left:
            point = next(islice(points, bisect_right(points, index), None), None)
            is_needed = point is not None and window.first_seen(point * self.block_size) // self.block_size <= index
            is_spare = group > 0 and not is_needed
            self.pool.release((table[index],), evict_first=is_spare and not is_reply)
            if is_spare and is_reply:
                held.lingering.append((num_computed, cache_key(sequence.hashes[index], group)))
        held.firsts[group] += len(left)
        held.count -= len(left)

    def _cache_states(self, sequence: Sequence) -> None:
        held, position = sequence.blocks, sequence.num_computed
        while held.saved and held.saved[0].position < position:
            blocks = held.saved.pop(0).blocks
            self.pool.release(blocks[:1])
            held.count -= len(blocks)
        if held.saved and held.saved[0].position == position:
            self.pool.cache_full_block(held.saved[0].blocks[0], self._state_key(sequence, position))

    def _next_save(self, sequence: Sequence, start: int, end: int) -> int:
        """The first position in a chunk after which its state is worth saving. 0 if there is none."""
        points = sequence.blocks.resume_points
        index = bisect_right(points, start // self.block_size)
        if index < len(points) and (position := points[index] * self.block_size) <= end:
            return position
        return end if end % self.reply_interval == 0 and self._is_in_reply(sequence, end) else 0

    def _spare_state(self, sequence: Sequence, position: int) -> tuple[int, ...]:
        """Blocks to go on in, after a state is saved. A reply reuses its own older ones, and so evicts no more."""
        older = position - 2 * self.reply_interval
        is_stale = older % self.reply_interval == 0 and self._is_in_reply(sequence, older)
        if is_stale and (blocks := self.pool.reuse(self._state_key(sequence, older))):
            return blocks
        fresh = self.pool.allocate(self.groups.state_blocks)
        return self.pool.bundle(fresh) if fresh else ()

    def _is_in_reply(self, sequence: Sequence, position: int) -> bool:
        return position > len(sequence.request.prompt)

    def _state_key(self, sequence: Sequence, position: int) -> tuple[bytes, int]:
        return sequence.hashes[position // self.block_size - 1], self._state_group
