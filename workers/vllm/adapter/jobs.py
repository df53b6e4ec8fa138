"""The sequences that vLLM has been given. One that starts again gets a new job, so late words of the old are known."""

from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import count

from msgspec.structs import replace

from kvrelay.workers.engine.sequence import Sequence
from kvrelay.workers.vllm import messages
from kvrelay.workers.vllm.adapter.places import place_of
from kvrelay.workers.vllm.adapter.sampling import PREFILL_ONLY, vllm_sampling


@dataclass(slots=True, eq=False)
class Job:
    number: int
    sequence: Sequence
    exports: bool
    has_begun: bool = False  # vLLM has computed some of it.
    has_output: bool = False


class Jobs:
    """Also the `BlockHolds` of a lease, whose one "block" is the number of the job that has the real ones."""

    def __init__(self, ready: messages.Ready, num_ranks: int, clock: Callable[[], float]) -> None:
        self.orders: deque[messages.ToFront | messages.ToPlugin] = deque()  # To be sent.
        self.by_number: dict[int, Job] = {}
        self.reports_hits = False
        self.awaits_turn = False  # vLLM has not been seen to turn since the last `Add`, even if that job is aborted.
        self.probe: int | None = None  # The job that `confirm_aborts` has added, until it is answered.
        self._has_aborted = False  # vLLM may still be running an aborted job.
        self._by_sequence: dict[Sequence, Job] = {}
        self._leased: set[int] = set()
        self._numbers = count(ready.rank, num_ranks)  # The ranks share vLLM's front.
        self._ready = ready
        self._clock = clock

    def __contains__(self, sequence: Sequence) -> bool:
        return sequence in self._by_sequence

    @property
    def are_all_over(self) -> bool:
        return not (self.by_number or self._has_aborted)

    def add(self, sequence: Sequence, *, exports: bool = False, ticket: bytes = b"") -> Job:
        job = Job(next(self._numbers), sequence, exports)
        self.by_number[job.number] = self._by_sequence[sequence] = job
        self.awaits_turn = True
        request, params = sequence.request, sequence.request.params
        output = sequence.tokens[len(request.prompt) :]
        is_constrained = params.grammar is not None or params.token_mask or params.first_token_mask
        self.orders.append(
            messages.Add(
                job.number,
                self._ready.rank,
                list(sequence.tokens),
                request.cache_salt,
                self._clock() - place_of(sequence),
                PREFILL_ONLY if exports else vllm_sampling(params, output, self._ready.limits.sampling),
                replace(request, prompt=[], output=output, block_hashes=b"", images=()) if is_constrained else None,
                exports,
                ticket,
                self.reports_hits,
                request.adapter,
                request.images,
            )
        )
        return job

    def abort(self, sequence: Sequence) -> None:
        if job := self._by_sequence.get(sequence):
            self.forget(job)
            self.orders.append(messages.Abort(job.number))
            self._has_aborted, self.probe = True, None

    def confirm_aborts(self) -> None:
        """vLLM does not answer an `Abort`. But it takes orders in turn, so its answer to a later job will do."""
        if self._has_aborted and self.probe is None:
            self.probe = next(self._numbers)
            self.orders.append(messages.Add(self.probe, self._ready.rank, [0], "", 0.0, PREFILL_ONLY))

    def answered(self, number: int) -> Job | None:
        """Takes the number in one of vLLM's outputs or refusals. Returns that job, if it is still wanted."""
        if number == self.probe:
            self._has_aborted, self.probe = False, None
        return self.by_number.get(number)

    def forget(self, job: Job) -> None:
        del self.by_number[job.number], self._by_sequence[job.sequence]

    def retain(self, blocks: Iterable[int]) -> None:
        self._leased.update(blocks)

    def release(self, blocks: Iterable[int]) -> None:
        for number in blocks:
            self._leased.remove(number)
            self.orders.append(messages.Release(number))

    def release_strays(self, leased: Iterable[int]) -> None:
        """Of the jobs whose blocks vLLM keeps. An `Abort` may have come too late, or a `Release` have been lost."""
        self.orders += (messages.Release(number) for number in leased if number not in self._leased)
