"""Which workers hold which blocks, and in which tier.

There are millions of blocks, and a dict takes over 100 bytes for each. So a block is 12 bytes in one of many byte
strings: a part of its hash, and the number of its holders. Most blocks share their holders with many others.
"""

import struct
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import groupby, repeat
from typing import NamedTuple

from kvrelay.core.protocol.block_hashes import BlockHash
from kvrelay.core.protocol.wire import DEVICE

# A hash's first 2 bytes choose its bucket, and the next 8 are its tag there. A false match would only misroute.
_BUCKETS = 2**16
_split = struct.Struct(">H8s6x").iter_unpack
_TAG_BYTES, _NUMBER_BYTES = 8, 4
_RECORD_BYTES = _TAG_BYTES + _NUMBER_BYTES
_SWEPT_BUCKETS = 512  # In one `sweep`.

_Holders = tuple[int, ...]  # By tier, a bit for each slot.
_NOBODY: _Holders = (0, 0, 0)
_ABSENT = b""


class Match(NamedTuple):
    """By slot, a prompt's leading blocks."""

    depths: list[int]  # Those that the worker has in any tier, or will have once its requests are computed.
    stored: list[int]  # Those that it has now, and so can give a peer.
    lower: dict[int, list[int]]  # How many of `depths` it must load from its host, and from its disk, if any.


class PrefixIndex:
    """Workers are numbered by slot. It holds the block hashes of their caches, and of prompts on their way."""

    def __init__(self) -> None:
        self._buckets = [b""] * _BUCKETS
        self._holders: dict[bytes, _Holders] = {_ABSENT: _NOBODY}  # By their number.
        self._numbers: dict[_Holders, bytes] = {_NOBODY: _ABSENT}
        self._uses: dict[bytes, int] = {}  # The records with each number.
        self._free_numbers: list[bytes] = []
        self._stale: set[bytes] = set()  # Numbers whose holders are all gone. `sweep` removes their records.
        self._next_bucket = 0
        self._reporters = 0  # A bit for each slot that may have records.
        self._booked: list[Counter[BlockHash]] = []  # By slot.
        self._bookers: dict[BlockHash, int] = {}  # A bit for each slot.
        self._free_slots: list[int] = []

    def __len__(self) -> int:
        """The blocks that some worker has reported."""
        return sum(count for number, count in self._uses.items() if number not in self._stale)

    def add_slot(self) -> int:
        if self._free_slots:
            return self._free_slots.pop()
        self._booked.append(Counter())
        return len(self._booked) - 1

    def remove_slot(self, slot: int) -> None:
        assert not self._booked[slot], "its requests must have moved on"
        self.clear(slot)
        self._free_slots.append(slot)

    def update(self, slot: int, stored: Sequence[BlockHash], removed: Sequence[BlockHash], tier: int = DEVICE) -> None:
        self._reporters |= 1 << slot
        if removed:
            self._change(removed, tier, 1 << slot, 0)
        if stored:
            self._change(stored, tier, 1 << slot, 1 << slot)

    def clear(self, slot: int) -> None:
        """Forgets all that the worker has reported. It touches no record, so it is quick however many there are."""
        if not self._reporters >> slot & 1:
            return
        self._reporters &= (others := ~(1 << slot))
        self._holders = {number: tuple(bits & others for bits in it) for number, it in self._holders.items()}
        self._numbers = {holders: number for number, holders in self._holders.items()} | {_NOBODY: _ABSENT}
        self._stale = {number for number, holders in self._holders.items() if holders == _NOBODY} - {_ABSENT}

    def sweep(self) -> None:
        """Frees some of the memory of blocks that `clear` has left with no holder. Call it now and then."""
        if not self._stale:
            return
        first, self._next_bucket = self._next_bucket, (self._next_bucket + _SWEPT_BUCKETS) % _BUCKETS
        gone: Counter[bytes] = Counter()
        for at, bucket in enumerate(self._buckets[first : first + _SWEPT_BUCKETS], first):
            if bucket:
                records = [bucket[start : start + _RECORD_BYTES] for start in range(0, len(bucket), _RECORD_BYTES)]
                gone.update(it[_TAG_BYTES:] for it in records if it[_TAG_BYTES:] in self._stale)
                self._buckets[at] = b"".join(it for it in records if it[_TAG_BYTES:] not in self._stale)
        self._let_go(gone)

    def book(self, slot: int, block_hashes: Sequence[BlockHash]) -> None:
        self._booked[slot].update(block_hashes)
        bookers, bit = self._bookers, 1 << slot
        for block_hash in block_hashes:
            bookers[block_hash] = bookers.get(block_hash, 0) | bit

    def unbook(self, slot: int, block_hashes: Sequence[BlockHash]) -> None:
        booked, bookers, others = self._booked[slot], self._bookers, ~(1 << slot)
        for block_hash in block_hashes:
            if (count := booked.pop(block_hash)) > 1:
                booked[block_hash] = count - 1
            elif left := bookers.pop(block_hash) & others:
                bookers[block_hash] = left

    def holders(self, block_hash: BlockHash) -> _Holders:
        return self._holders[next(self._numbers_of([block_hash]))]

    def match(self, block_hashes: Sequence[BlockHash]) -> Match:
        depths, stored = [0] * len(self._booked), [0] * len(self._booked)
        lower: defaultdict[int, list[int]] = defaultdict(lambda: [0, 0])
        depth, reaching, having = 0, 0, 0  # The slots whose `depths`, and whose `stored`, go on so far.
        bookings = map(self._bookers.get, block_hashes, repeat(0))
        for (number, booked), run in groupby(zip(self._numbers_of(block_hashes), bookings, strict=True)):
            device, host, disk = self._holders[number]
            held = device | host | disk
            staying, keeping = (reaching & (held | booked), having & held) if depth else (held | booked, held)
            for slot in _slots(reaching ^ staying if depth else 0):
                depths[slot] = depth
            for slot in _slots(having ^ keeping if depth else 0):
                stored[slot] = depth
            if not (reaching := staying):
                return Match(depths, stored, lower)
            count, having, loading = len(list(run)), keeping, staying & ~(device | booked)
            for slot in _slots(loading):
                is_on_host = host >> slot & 1
                lower[slot][0 if is_on_host else 1] += count
            depth += count
        for slot in _slots(reaching):
            depths[slot] = depth
        for slot in _slots(having):
            stored[slot] = depth
        return Match(depths, stored, lower)

    def _numbers_of(self, block_hashes: Sequence[BlockHash]) -> Iterator[bytes]:
        buckets = self._buckets
        return (buckets[index].partition(tag)[2][:_NUMBER_BYTES] for index, tag in _split(b"".join(block_hashes)))

    def _change(self, block_hashes: Sequence[BlockHash], tier: int, bit: int, value: int) -> None:
        """Every block that any worker caches or evicts passes here."""
        buckets, moves, olds = self._buckets, dict[bytes, bytes](), list[bytes]()  # From a record's number to its next.
        for index, tag in _split(b"".join(block_hashes)):
            before, _, rest = buckets[index].partition(tag)
            olds.append(old := rest[:_NUMBER_BYTES])
            if (new := moves.get(old)) is None:
                holders = list(self._holders[old])
                holders[tier] = holders[tier] & ~bit | value
                new = moves[old] = self._number_of(tuple(holders))
            buckets[index] = before + tag + new + rest[_NUMBER_BYTES:] if new else before + rest[_NUMBER_BYTES:]
        counts = Counter(olds) if len(moves) > 1 else {olds[0]: len(olds)}
        for old, count in counts.items():
            if new := moves[old]:
                self._uses[new] = self._uses.get(new, 0) + count
        counts.pop(_ABSENT, None)
        self._let_go(counts)

    def _number_of(self, holders: _Holders) -> bytes:
        if (number := self._numbers.get(holders)) is None:
            number = self._free_numbers.pop() if self._free_numbers else len(self._holders).to_bytes(_NUMBER_BYTES)
            self._numbers[holders], self._holders[number] = number, holders
        return number

    def _let_go(self, counts: dict[bytes, int]) -> None:
        for number, count in counts.items():
            if left := self._uses.pop(number) - count:
                self._uses[number] = left
                continue
            if self._numbers.get(holders := self._holders.pop(number)) == number:
                del self._numbers[holders]
            self._stale.discard(number)
            self._free_numbers.append(number)


def _slots(bits: int) -> Iterator[int]:
    while bits:
        yield (slot := bits.bit_length() - 1)
        bits ^= 1 << slot
