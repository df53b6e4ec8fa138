"""Keeps the blocks of a hand-off until the adapter decides on them, whatever vLLM's connector would do by itself.

The connector frees a prefill worker's blocks when its own lease ends, and the decode worker is not told. So here only
`Release` frees them, and loaded blocks wait for `Use`, which comes once the peer has confirmed that it still held them.
"""

from collections.abc import Callable, Iterable

from kvrelay.workers.vllm.messages import Release, ToPlugin, Use


class Holds:
    def __init__(self) -> None:
        self.leased: set[int] = set()
        self.loaded: set[int] = set()

    def __bool__(self) -> bool:
        return bool(self.leased or self.loaded)

    def settle(self, orders: Iterable[ToPlugin], has_ended: Callable[[int], bool]) -> tuple[set[int], set[int]]:
        """Returns the jobs that vLLM may now take as sent, and as received. Orders may be repeated."""
        sent, received = set(), set(filter(has_ended, self.loaded))  # Aborted or failed, so vLLM will free them.
        for order in orders:
            if isinstance(order, Release) and order.job in self.leased:
                sent.add(order.job)
            elif isinstance(order, Use) and order.job in self.loaded:
                received.add(order.job)
        self.leased -= sent
        self.loaded -= received
        return sent, received
