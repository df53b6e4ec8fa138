"""How a seed's workers speculate, and which cases of that their steps reach."""

from math import inf
from typing import NamedTuple
from weakref import WeakSet

from msgspec.structs import replace

from kvrelay.workers.engine.sequence import NO_ROW
from kvrelay.workers.engine.speculation.speculator import SpeculationSettings
from kvrelay.workers.engine.step import NOT_FINITE, SamplerOutput
from tests.simulation.world import ViolationError
from tests.support.drafters import KINDS, RUNNERS, BoastingDrafter, Guesser, draft_at_random


class Drafting(NamedTuple):
    policy: str  # "real", or "random" in place of the `Speculator`'s.
    kinds: tuple[str, ...]
    host_gap: float | None  # 0 makes the real policy wait for the step in flight, and inf overlap it. None: measured.
    most_drafts: int | None

    @classmethod
    def drawn(cls, rng):
        kinds = rng.choice([KINDS[:1], KINDS[:2], KINDS[2:], (RUNNERS,), (*KINDS, RUNNERS), (*KINDS, RUNNERS)])
        policy = rng.choice(["real", "real", "random"])
        return cls(policy, kinds, rng.choice([0.0, inf, inf, None]), rng.choice([None, None, 1, 3]))

    def settings(self, config):
        settings = SpeculationSettings.for_batch(config.max_num_seqs, config.max_num_batched_tokens, self.most_drafts)
        return settings._replace(has_model=RUNNERS in self.kinds, free_rows=200)

    def install(self, engine, scenario, vocab_size):
        """Returns the drafters that the engine still keeps."""
        speculator, alive = engine.speculator, WeakSet()
        guesser = Guesser(scenario.draft_rng, lambda it: scenario.truths[it.id].tokens, vocab_size, self.kinds)
        usual = speculator.make_drafters

        def make_drafters(sequence):
            alive.add(drafter := BoastingDrafter(guesser, sequence))
            return [drafter, *usual(sequence)]

        speculator.make_drafters = make_drafters
        if self.host_gap is not None:
            speculator.costs.host_gap = self.host_gap
        if self.policy == "random":
            draft_at_random(engine.scheduler, guesser, self.settings(scenario.config).most_rows)
        return alive

    def timed(self, step, result, scenario):
        """A result with no times leaves the policy's costs as they are."""
        if self.host_gap is not None:
            return result
        seconds = scenario.step_s * scenario.draft_rng.random()
        proposes = any(chunk.lacks_drafts for chunk in step)
        return replace(result, seconds=seconds, draft_seconds=seconds / 8 * proposes)


def with_overflows(step, result):
    """A few last drafts spoil their chunks. It draws nothing, so other runs stay as they are."""
    outcomes = [
        SamplerOutput(finish=NOT_FINITE) if chunk.drafts and (chunk.drafts[-1] + chunk.end) % 61 == 0 else outcome
        for chunk, outcome in zip(step, result.outcomes, strict=True)
    ]
    return replace(result, outcomes=tuple(outcomes))


def check_step(scheduler, config, counts):
    """The newest step must be one that the real runner can take."""
    step, sequences = scheduler.in_flight[-1]
    counts["drafts: a prompt follows them"] += any(it.slack for it in step) and any(
        it.end > it.start + 1 for it in step
    )
    if not any(chunk.lookahead for chunk in step):
        return
    is_shapely = all(it.samples and it.end == it.start + 1 and len(it.drafts) in (0, it.lookahead) for it in step)
    if not is_shapely or sum(chunk.num_rows for chunk in step) > config.max_num_batched_tokens:
        raise ViolationError(f"bad step: {step}")
    for chunk, sequence in zip(step, sequences, strict=True):
        if chunk.end + chunk.lookahead >= sequence.max_length:
            raise ViolationError(f"bad step: the drafts of {chunk.request.key} pass its max_tokens")
        if chunk.lookahead:
            is_cramped = not scheduler.pool.num_free and sequence.num_scheduled == sequence.blocks.room
            counts["drafts: in the last free block"] += is_cramped
            counts["drafts: from the runner"] += not chunk.drafts
            counts["drafts: in a window"] += any(sequence.blocks.firsts)
            counts["drafts: behind other drafts"] += bool(chunk.slack)
            counts["drafts: behind a token in flight"] += not (chunk.tokens or chunk.slack)
            counts["drafts: after a migration"] += bool(chunk.request.output)


def count_result(scheduler, result, counts):
    """Of the oldest step in flight."""
    for chunk, sequence, outcome in zip(*scheduler.in_flight[0], result.outcomes, strict=True):
        if not chunk.lookahead:
            continue
        if sequence.discards or chunk.row in result.late_rows:
            counts["drafts: their request has ended"] += sequence.queue is None
            counts["drafts: their mask is late"] += not sequence.discards
            continue
        if outcome.finish is NOT_FINITE:
            counts["drafts: they overflow"] += 1
            counts["drafts: they overflow before another step"] += sequence.num_scheduled > chunk.end + chunk.lookahead
            continue
        ids, size = tuple(token.id for token in outcome.tokens), scheduler.block_size
        accepted = max(0, len(ids) - 1)
        counts[f"drafts: {'all' if accepted == chunk.lookahead else 'some' if accepted else 'none'} accepted"] += 1
        counts["drafts: their request is suspended"] += sequence.row == NO_ROW
        counts["drafts: accepted past a stop token"] += not chunk.request.params.stop_token_ids.isdisjoint(ids[:-1])
        counts["drafts: accepted under a grammar"] += bool(accepted and sequence.matcher)
        if accepted < chunk.lookahead:
            counts["drafts: a grammar stops short"] += bool(ids) and ids == chunk.drafts[: len(ids)]
            counts["drafts: rejected in a full block"] += (chunk.end + accepted + 1) % size == 0
            counts["drafts: the next step moves back"] += sequence.num_scheduled > chunk.end + chunk.lookahead
