"""Which workers hold which blocks."""

from collections import Counter
from collections.abc import Iterable, Sequence

from kvrelay.core.protocol.block_hashes import BlockHash


class PrefixIndex:
    """Workers are numbered by slot. It holds their pools' names and those of prompts on their way, and no others."""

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
        self._clear(slot, [name for name in gone if name not in booked])
        self._set(slot, stored)

    def replace(self, slot: int, names: Sequence[BlockHash]) -> None:
        self.update(slot, names, self._stored[slot].difference(names))

    def book(self, slot: int, names: Sequence[BlockHash]) -> None:
        self._booked[slot].update(names)
        self._set(slot, names)

    def unbook(self, slot: int, names: Sequence[BlockHash]) -> None:
        booked, stored, gone = self._booked[slot], self._stored[slot], []
        for name in names:
            if (count := booked.pop(name)) > 1:
                booked[name] = count - 1
            elif name not in stored:
                gone.append(name)
        self._clear(slot, gone)

    def match(self, names: Sequence[BlockHash]) -> list[int]:
        """By slot, how many of the leading names it has."""
        depths = [0] * len(self._stored)
        holders = self._holders
        remaining = holders.get(names[0], 0) if names else 0
        depth = 1
        while remaining:
            staying = remaining & holders.get(names[depth], 0) if depth < len(names) else 0
            if staying != remaining:
                for slot, bit in enumerate(reversed(f"{remaining ^ staying:b}")):
                    if bit == "1":
                        depths[slot] = depth
                remaining = staying
            depth += 1
        return depths

    def _set(self, slot: int, names: Iterable[BlockHash]) -> None:
        holders, bit = self._holders, 1 << slot
        for name in names:
            holders[name] = holders.get(name, 0) | bit

    def _clear(self, slot: int, names: Iterable[BlockHash]) -> None:
        holders, others = self._holders, ~(1 << slot)
        for name in names:
            if left := holders[name] & others:
                holders[name] = left
            else:
                del holders[name]
