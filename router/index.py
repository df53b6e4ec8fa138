"""Which workers hold which blocks."""

from collections import Counter
from collections.abc import Iterable, Sequence

from kvrelay.core.protocol.block_hashes import BlockHash


class PrefixIndex:
    """Workers are numbered by slot. It holds the block hashes of their caches, and of prompts on their way."""

    def __init__(self) -> None:
        self._holders: dict[BlockHash, int] = {}  # A bit for each slot.
        self._stored: list[set[BlockHash]] = []  # By slot, as the worker has reported them.
        self._booked: list[Counter[BlockHash]] = []  # By slot, those that it will have once its requests are computed.
        self._free_slots: list[int] = []

    def __len__(self) -> int:
        return len(self._holders)

    def add_slot(self) -> int:
        if self._free_slots:
            return self._free_slots.pop()
        self._stored.append(set())
        self._booked.append(Counter())
        return len(self._stored) - 1

    def remove_slot(self, slot: int) -> None:
        assert not self._booked[slot], "its requests must have moved on"
        self.replace(slot, ())
        self._free_slots.append(slot)

    def update(self, slot: int, stored: Sequence[BlockHash], removed: Iterable[BlockHash]) -> None:
        ours, booked = self._stored[slot], self._booked[slot]
        gone = ours.intersection(removed)
        ours -= gone
        ours.update(stored)
        self._clear(slot, [block_hash for block_hash in gone if block_hash not in booked])
        self._set(slot, stored)

    def replace(self, slot: int, block_hashes: Sequence[BlockHash]) -> None:
        self.update(slot, block_hashes, self._stored[slot].difference(block_hashes))

    def book(self, slot: int, block_hashes: Sequence[BlockHash]) -> None:
        self._booked[slot].update(block_hashes)
        self._set(slot, block_hashes)

    def unbook(self, slot: int, block_hashes: Sequence[BlockHash]) -> None:
        booked, stored, gone = self._booked[slot], self._stored[slot], []
        for block_hash in block_hashes:
            if (count := booked.pop(block_hash)) > 1:
                booked[block_hash] = count - 1
            elif block_hash not in stored:
                gone.append(block_hash)
        self._clear(slot, gone)

    def match(self, block_hashes: Sequence[BlockHash]) -> list[int]:
        """By slot, how many of the leading blocks that worker has."""
        depths = [0] * len(self._stored)
        holders = self._holders
        remaining = holders.get(block_hashes[0], 0) if block_hashes else 0
        depth = 1
        while remaining:
            staying = remaining & holders.get(block_hashes[depth], 0) if depth < len(block_hashes) else 0
            if staying != remaining:
                for slot, bit in enumerate(reversed(f"{remaining ^ staying:b}")):
                    if bit == "1":
                        depths[slot] = depth
                remaining = staying
            depth += 1
        return depths

    def _set(self, slot: int, block_hashes: Iterable[BlockHash]) -> None:
        holders, bit = self._holders, 1 << slot
        for block_hash in block_hashes:
            holders[block_hash] = holders.get(block_hash, 0) | bit

    def _clear(self, slot: int, block_hashes: Iterable[BlockHash]) -> None:
        holders, others = self._holders, ~(1 << slot)
        for block_hash in block_hashes:
            if left := holders[block_hash] & others:
                holders[block_hash] = left
            else:
                del holders[block_hash]
