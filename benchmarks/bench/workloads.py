"""The requests of each workload, as arrival times, lengths and seeds. `prompts.py` makes the text."""

import random
from dataclasses import dataclass
from itertools import accumulate

from kvrelay.benchmarks.bench.settings import BenchSettings
from kvrelay.benchmarks.records.traces import TRACE_BLOCK_TOKENS, TraceRequest, read_trace


@dataclass(frozen=True, slots=True)
class Passage:
    """`name` seeds its text, so passages with one name share a prefix."""

    name: str
    tokens: int


@dataclass(frozen=True, slots=True)
class Turn:
    shared: tuple[Passage, ...]  # What the message starts with, and other conversations may too.
    own: Passage
    output_tokens: int

    @property
    def input_tokens(self) -> int:
        return sum(passage.tokens for passage in self.shared) + self.own.tokens


@dataclass(frozen=True, slots=True)
class Conversation:
    start_s: float | None  # None in a closed loop, where it starts when a user is free.
    turns: list[Turn]


def make_conversations(settings: BenchSettings) -> list[Conversation]:
    """Outside the multi-turn workload, each has one turn."""
    trace = read_trace(settings.trace)[: settings.requests] if settings.trace else []
    scripts = [[_traced(index, request)] for index, request in enumerate(trace)] or _synthetic(settings)
    starts: list[float | None] = [None] * len(scripts)
    if settings.rate:
        rng, per_s = random.Random(f"arrivals {settings.seed}"), settings.rate / len(scripts[0])
        starts = list(accumulate((rng.expovariate(per_s) for _ in scripts[1:]), initial=0.0))
    elif settings.speed:
        starts = [(request.timestamp_ms - trace[0].timestamp_ms) / 1000 / settings.speed for request in trace]
    return [Conversation(start, turns) for start, turns in zip(starts, scripts, strict=True)]


def _synthetic(settings: BenchSettings) -> list[list[Turn]]:
    assert settings.requests is not None
    rng, length = random.Random(f"prefixes {settings.seed}"), settings.turns if settings.workload == "multi-turn" else 1
    turns = []
    for index in range(settings.requests):
        shared: tuple[Passage, ...] = ()
        if settings.prefix_tokens and index % length == 0:
            shared = (Passage(f"prefix {rng.randrange(settings.prefixes)}", settings.prefix_tokens),)
        turns.append(Turn(shared, Passage(f"request {index}", settings.input_tokens), settings.output_tokens))
    return [turns[start : start + length] for start in range(0, len(turns), length)]


def _traced(index: int, request: TraceRequest) -> Turn:
    blocks = tuple(
        Passage(f"block {hash_id}", min(TRACE_BLOCK_TOKENS, request.input_length - position * TRACE_BLOCK_TOKENS))
        for position, hash_id in enumerate(request.hash_ids)
    )
    rest = request.input_length - sum(block.tokens for block in blocks)
    return Turn(blocks, Passage(f"request {index}", rest), request.output_length)
