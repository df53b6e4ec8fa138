"""Gives each step its drafts, from each request's best drafter and as far as they are predicted to pay.

While a step is in flight, the next one's drafts must guess its tokens too. The next step waits for them instead if
wrong guesses would cost more than the device's short idle time.
"""

from collections import defaultdict
from collections.abc import Callable
from copy import copy
from dataclasses import dataclass
from itertools import accumulate, takewhile
from math import prod
from operator import eq, mul
from typing import NamedTuple

from kvrelay.core.protocol.wire import Drafts
from kvrelay.workers.engine.scheduling.scheduler import ScheduledStep, Scheduler
from kvrelay.workers.engine.sequence import Sequence
from kvrelay.workers.engine.speculation.context_drafter import ContextDrafter
from kvrelay.workers.engine.speculation.draft_lengths import choose_lengths
from kvrelay.workers.engine.speculation.drafters import Drafter, GrammarDrafter, ModelDrafter, Proposal
from kvrelay.workers.engine.speculation.step_costs import StepCosts
from kvrelay.workers.engine.step import DRAFT_MASKS_S, MOST_DRAFTS, NOT_FINITE, Chunk, Draft, StepResult

_FEWEST_ROWS = 64  # A step with drafts may have this many, even in a smaller batch.
_INDEXED_TOKENS = 4096  # After each step, for all sequences together.
_PROMISING = 0.3  # The chance from which a repeatable request drafts.
_MOST_REPEATABLE = 8  # Choices. With more, their steps would hardly ever be overlapped.
_POOR = 0.2  # A draft of this chance gains nothing by beginning a step sooner.
_ONSET_SMOOTHING = 1 / 8
_COMPARED_TOKENS = 4  # Drafters are compared by how many of their first few would be accepted.


class SpeculationSettings(NamedTuple):
    most_rows: int  # Of a step with drafts.
    most_drafts: int = MOST_DRAFTS  # For one sequence.
    free_rows: float = 16  # See `StepCosts`. This is a CPU's.
    has_model: bool = False  # The runner has a drafter of its own.
    shape_changes_bits: bool = False  # As in 16-bit types. Then no timing may decide a seeded request's drafts.

    @classmethod
    def for_batch(cls, max_num_seqs: int, max_step_tokens: int, most_drafts: int | None) -> "SpeculationSettings":
        return cls(min(max(max_num_seqs, _FEWEST_ROWS), max_step_tokens), min(most_drafts or MOST_DRAFTS, MOST_DRAFTS))


@dataclass(slots=True)
class _Drafting:
    """One sequence's."""

    drafters: list[Drafter]
    chance: float = 0.0  # Its best drafter's, after its last step.
    earlier_chance: float = 0.0  # After the step before that.
    onsets: float = 0.0  # How far its chance rises in a step, on average. An overlapped step misses that.


class Speculator:
    def __init__(self, scheduler: Scheduler, settings: SpeculationSettings) -> None:
        self._counts: defaultdict[str, Drafts] = defaultdict(Drafts)
        self.make_drafters: Callable[[Sequence], list[Drafter]] = self._usual_drafters
        self.costs = StepCosts(settings.free_rows)
        self._unmeasured_costs = StepCosts(settings.free_rows)
        self._settings = settings
        self._scheduler = scheduler
        self._in_flight = scheduler.in_flight
        self._sequences: dict[Sequence, _Drafting] = {}
        self._accepted: dict[Sequence, int] = {}  # In the step whose result is being taken.
        self._is_overlapped = False  # The next step to end was in flight when the last one did.
        scheduler.lookahead = self.plan

    def plan(self, sequences: list[Sequence]) -> dict[Sequence, Draft] | None:
        """A `Lookahead`."""
        streams, costs = len(sequences), self.costs
        if streams >= self._settings.most_rows:
            return {}
        if not (drafting := [(it, state) for it in sequences if (state := self._sequences.get(it))]):
            return {}
        if self._settings.shape_changes_bits and any(it.request.params.is_seeded for it in sequences):
            if len({it.request.client_request for it in sequences}) == 1:
                return self._plan_repeatably(drafting, streams)
            drafting = [(it, state) for it, state in drafting if not it.request.params.is_seeded]
        drafts, stale_rows = self._choose(drafting, streams, costs)
        if not self._in_flight:
            return drafts
        lost = sum([state.onsets for _, state in drafting]) / streams * (1 - _least_chance(streams, costs))
        if stale_rows:
            rows = sum(draft.length for draft in drafts.values())
            lost += (costs.growth(streams, streams + rows) - 1) * stale_rows / rows
        return None if lost > costs.idle_share(streams) else drafts

    def retry_overflows(self, result: StepResult) -> None:
        """Call it before the scheduler takes the result.

        A draft whose KV is not finite also spoils the rows before it, since attention weighs its values by zero.
        Only a step with no drafts can show whether the request itself fails.
        """
        for chunk, sequence, output in zip(*self._in_flight[0], result.outcomes, strict=True):
            if chunk.lookahead and output.finish is NOT_FINITE and not sequence.discards:
                self._scheduler.retry_without_drafts(sequence)
                self.forget(sequence)

    def note_verified(self, sequence: Sequence, chunk: Chunk, accepted: int) -> None:
        counts = self._counts[chunk.draft_source]
        counts.proposed += chunk.lookahead
        counts.accepted += accepted
        self._accepted[sequence] = accepted

    def note_step(self, scheduled: ScheduledStep, result: StepResult, now: float) -> None:
        """Call it once the sequences have the step's tokens."""
        self.costs.add_step(scheduled.step, result, now, was_overlapped=self._is_overlapped)
        self._is_overlapped, budget = bool(self._in_flight), _INDEXED_TOKENS
        accepted, self._accepted = self._accepted, {}
        if len(scheduled.step) >= self._settings.most_rows:
            return
        for chunk, sequence in zip(*scheduled, strict=True):
            # Not after a prompt's chunks, so that a request drafts alike wherever and however its prompt was computed.
            if not chunk.decodes or sequence.num_computed < chunk.end or sequence.queue is None:
                continue
            if (state := self._sequences.get(sequence)) is None:
                if not sequence.takes_drafts:
                    continue
                state = self._sequences[sequence] = _Drafting(self.make_drafters(sequence))
            chance = 0.0
            for drafter in state.drafters:
                budget -= drafter.follow(chunk, accepted.get(sequence, 0), budget)
                chance = max(chance, drafter.chance)
            onset = max(0.0, chance - max(state.chance, _POOR))
            state.onsets += (onset - state.onsets) * _ONSET_SMOOTHING
            state.earlier_chance, state.chance = state.chance, chance

    def forget(self, sequence: Sequence) -> None:
        self._sequences.pop(sequence, None)

    def status(self) -> dict[str, Drafts]:
        return {source: copy(counts) for source, counts in self._counts.items()}

    def _usual_drafters(self, sequence: Sequence) -> list[Drafter]:
        drafters: list[Drafter] = [ContextDrafter(sequence)]
        drafters += [GrammarDrafter(sequence)] if sequence.matcher else []
        return [*drafters, ModelDrafter()] if self._settings.has_model else drafters

    def _plan_repeatably(
        self, drafting: list[tuple[Sequence, _Drafting]], streams: int
    ) -> dict[Sequence, Draft] | None:
        """For a seeded request that has the step to itself: the same drafts, whenever the last result came.

        Whether it drafts is decided by what was known a step earlier. A grammar's masks are cut short by the clock.
        """
        drafting = [(it, state) for it, state in drafting if not it.matcher and streams <= _MOST_REPEATABLE]
        if self._in_flight:
            # A choice whose drafts in flight reach its `max_tokens` is in the next step only if some are rejected.
            is_verifying = any(chunk.lookahead for chunk in self._in_flight[0].step)
            return None if is_verifying or any(state.chance >= _PROMISING for _, state in drafting) else {}
        promising = [(it, state) for it, state in drafting if state.earlier_chance >= _PROMISING]
        return self._choose(promising, streams, self._unmeasured_costs)[0]

    def _choose(
        self, drafting: list[tuple[Sequence, _Drafting]], streams: int, costs: StepCosts
    ) -> tuple[dict[Sequence, Draft], float]:
        """The drafts, and how many of their rows are expected to follow a wrong guess of the step in flight."""
        least = _least_chance(streams, costs)
        hopeful = [(it, state) for it, state in drafting if state.chance > least]
        if not hopeful:
            return {}, 0.0
        rows = self._settings.most_rows
        most = min(self._settings.most_drafts, max(_COMPARED_TOKENS, 2 * (rows - streams) // len(hopeful)))
        running = (
            dict(zip(self._in_flight[0].sequences, self._in_flight[0].step, strict=True)) if self._in_flight else {}
        )
        offers = [_best_offer(it, state.drafters, running.get(it), most) for it, state in hopeful]
        lengths = choose_lengths([proposal for proposal, _ in offers], streams, rows, costs)
        drafts, stale_rows = {}, 0.0
        for (sequence, _), (proposal, freshness), length in zip(hopeful, offers, lengths, strict=True):
            if length:
                drafts[sequence] = Draft(length, proposal.tokens[:length], proposal.source)
                stale_rows += (1 - freshness) * length
        return drafts, stale_rows


def _least_chance(streams: int, costs: StepCosts) -> float:
    """Below this, not even a draft for every stream would pay for its rows."""
    return costs.growth(streams, 2 * streams) - 1


def _best_offer(
    sequence: Sequence, drafters: list[Drafter], running: Chunk | None, most: int
) -> tuple[Proposal, float]:
    """A proposal for after the chunk that is `running`, and the chance that its tokens are guessed right."""
    most = min(most, sequence.limit - sequence.num_scheduled - 1)
    if sequence.matcher and sequence.matcher.seconds * (most + 1) > DRAFT_MASKS_S:  # Its own token needs a mask too.
        most = max(0, int(DRAFT_MASKS_S / sequence.matcher.seconds) - 1)
    unknown = running.lookahead + 1 if running and running.samples else 0
    offers = [_after(it.propose(unknown + most), running if unknown else None, most) for it in drafters if it.chance]
    return max(
        offers,
        key=lambda offer: sum(accumulate(offer[0].chances[:_COMPARED_TOKENS], mul)),
        default=(Proposal("", []), 1.0),
    )


def _after(proposal: Proposal, running: Chunk | None, most: int) -> tuple[Proposal, float]:
    source, chances, tokens = proposal
    skipped = 0
    if running and tokens:  # That step gives the drafts that are right, and one token more.
        right = sum(takewhile(bool, map(eq, running.drafts, tokens))) if running.drafts else running.lookahead
        skipped = right + 1
    kept = slice(skipped, skipped + most)
    return Proposal(source, chances[kept], tokens[kept]), prod(chances[:skipped])
