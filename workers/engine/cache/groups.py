"""How a model's layers use the pool, which is all that the scheduler knows of a model.

Layers that keep the same kind of state form a group, and each group has a block table of its own. All blocks have one
size and come from one pool, so memory moves between the groups as the traffic asks.
"""

from bisect import bisect_right
from dataclasses import dataclass
from typing import NamedTuple


class Window(NamedTuple):
    """The keys that a query sees."""

    size: int = 0  # The query's own key counts. 0: all up to its own.
    is_chunked: bool = False  # It sees only the keys with its own `position // size`.

    def first_seen(self, position: int) -> int:
        if not self.size:
            return 0
        return position - position % self.size if self.is_chunked else max(0, position - self.size + 1)


FULL = Window()


@dataclass(frozen=True, slots=True)
class LayerGroups:
    """The attention groups are numbered from 0, full ones first. The recurrent layers are the group after them."""

    windows: tuple[Window, ...] = (FULL,)  # One for each attention group, of which a block holds `block_size` tokens.
    state_blocks: int = 0  # The blocks that hold one sequence's recurrent state.

    @property
    def resumes_anywhere(self) -> bool:
        """Whether a sequence keeps all that any prefix of it needs."""
        return self == ALL_FULL

    def most_blocks(self, tokens: int, block_size: int, step_tokens: int) -> int:
        """What a sequence of this length needs at the most, with the state that it resumes from."""
        whole = -(-tokens // block_size)
        limits = (blocks_in_use(window, block_size, step_tokens) if window.size else whole for window in self.windows)
        return sum(min(whole, limit) for limit in limits) + 2 * self.state_blocks

    def blocks_for(self, full_blocks: int, attention_share: float, block_size: int, step_tokens: int) -> int:
        """For `--kv-blocks`, which counts blocks of every attention layer's KV. So many tokens always fit.

        One of those takes `attention_share` of the pool's blocks.
        """
        needed = self.most_blocks(full_blocks * block_size, block_size, step_tokens)
        return max(needed, int(full_blocks * attention_share) + 2 * self.state_blocks)

    def longest(self, num_blocks: int, block_size: int, step_tokens: int, limit: int) -> int:
        """The most tokens, up to `limit`, of a sequence that has the pool to itself."""
        lengths = range(1, limit + 1)
        return bisect_right(lengths, num_blocks, key=lambda tokens: self.most_blocks(tokens, block_size, step_tokens))


ALL_FULL = LayerGroups()


def blocks_in_use(window: Window, block_size: int, step_tokens: int) -> int:
    """By one step of a window's group. Both of its ends may lie inside a block, and it lets go at block edges."""
    return -(-(window.size + step_tokens) // block_size) + 2
