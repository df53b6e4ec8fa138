"""One card of each architecture that kvrelay supports."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class FakeCard:
    """Its fields have the names of torch's device properties."""

    name: str
    major: int
    minor: int
    multi_processor_count: int
    total_memory: int
    shared_memory_per_block_optin: int

    @property
    def arch(self) -> int:
        return 10 * self.major + self.minor


# The shared memory is from the table of compute capabilities in NVIDIA's CUDA programming guide.
CARDS = {
    card.arch: card
    for card in (
        FakeCard("A100", 8, 0, 108, 79 * 2**30, 163 * 1024),
        FakeCard("L40S", 8, 9, 142, 44 * 2**30, 99 * 1024),
        FakeCard("H100", 9, 0, 132, 79 * 2**30, 227 * 1024),
        FakeCard("B200", 10, 0, 148, 178 * 2**30, 227 * 1024),
        FakeCard("RTX PRO 6000", 12, 0, 188, 94 * 2**30, 99 * 1024),
    )
}
