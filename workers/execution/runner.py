"""The model runner. Only `LaunchedStep.wait` waits for a GPU, so the next step can be queued behind a running one."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice

import msgspec
import numpy as np
import torch
from torch import Tensor

from kvrelay.workers.collectives.collectives import Collectives
from kvrelay.workers.collectives.group_errors import GroupBrokenError
from kvrelay.workers.engine.step import Histories, SamplerOutput, Step, StepResult, needs_runners_drafts
from kvrelay.workers.execution.cuda_graphs import StepGraphs
from kvrelay.workers.execution.draft_model import DeviceDrafter
from kvrelay.workers.execution.extra_inputs import ImageInput
from kvrelay.workers.execution.inputs import Capacity, PackedStep, Shape, StepInputs
from kvrelay.workers.models.model import Model
from kvrelay.workers.sampling.logprobs import Logprobs
from kvrelay.workers.sampling.sampler import Sampled, Sampler
from kvrelay.workers.tensors.batch import Span, to_device, to_host
from kvrelay.workers.tensors.kv_cache import KVPool

_Moment = torch.cuda.Event | float


@dataclass(slots=True)
class LaunchedStep:
    step: Step
    began: _Moment
    ended: _Moment = 0.0
    drafted: _Moment | None = None  # When the runner's drafter had proposed `drafts`.
    drafts: Tensor | None = None
    absent_ranks: Tensor | None = None
    sampled: Sampled | None = None
    prompt_scores: Logprobs | None = None

    def wait(self) -> StepResult:
        """A step that samples nothing needs the wait too: its blocks may be handed off next."""
        seconds = _seconds_until(self.began, self.ended)
        if self.absent_ranks is not None and self.absent_ranks.item():
            raise GroupBrokenError("A step ended without all of the worker's ranks.")
        sampled = iter(self.sampled.outcomes() if self.sampled else ())
        outcomes = [next(sampled) if self.sampled and chunk.samples else SamplerOutput() for chunk in self.step]
        if self.prompt_scores:
            scores = iter(self.prompt_scores.tokens())
            for index, chunk in enumerate(self.step):
                own = tuple(islice(scores, len(chunk.scored)))
                outcomes[index] = msgspec.structs.replace(outcomes[index], scores=own)
        draft_seconds = _seconds_until(self.began, self.drafted) if self.drafted else 0.0
        return StepResult(tuple(outcomes), seconds, draft_seconds=draft_seconds)


class Runner:
    """The torch engine's `StepRunner`. A follower rank calls `follow` in place of `forward` and `sample`."""

    @torch.inference_mode()
    def __init__(
        self,
        model: Model,
        pool: KVPool,
        capacity: Capacity,
        ranks: Collectives | None = None,
        make_drafter: Callable[[StepInputs], DeviceDrafter] | None = None,
        images: ImageInput | None = None,
    ) -> None:
        self.model = model
        self.pool = pool
        self.capacity = capacity
        self.ranks = ranks
        self.images = images
        self.graphs: StepGraphs | None = None
        self.announce: Callable[[PackedStep], None] | None = None  # Has the other ranks `follow` a step.
        self._inputs = StepInputs(capacity, pool, model.adapters is not None, images)
        self._sampler = Sampler(model.kernels, self._inputs.sampled_ids)
        self._drafter = make_drafter(self._inputs) if make_drafter else None
        self._unsampled: tuple[LaunchedStep, Tensor, PackedStep] | None = None  # With its logits.

    @torch.inference_mode()
    def capture_graphs(self) -> None:
        others = self._drafter.capture_graphs if self._drafter else None
        self.graphs = StepGraphs(lambda shape: self._compute(shape, []), self._inputs, self._sampler, others)

    def run(self, step: Step, histories: Histories | None = None) -> StepResult:
        self.forward(step)
        return self.sample(step, histories or {}).wait()

    @torch.inference_mode()
    def forward(self, step: Step) -> Tensor:
        """Returns the logits, which are valid until the next call."""
        self._unsampled = None
        packed = self._inputs.pack(step, self.graphs.shape_for(step) if self.graphs else None)
        if self.announce:
            self.announce(packed)
        launched, spans = LaunchedStep(step, self._now()), self._load(packed, step)
        if packed.takes_drafts:
            assert self._drafter
            self._drafter.propose(step, packed)
            launched.drafts, launched.drafted = to_host(self._inputs.drafts), self._now()
            self._share(self._inputs.drafts)
        logits = self._forward(packed.shape, spans)
        if not spans:
            logits = logits[: sum([chunk.samples + chunk.lookahead for chunk in step])]
        if self.ranks:
            launched.absent_ranks = to_host(self.ranks.count_absent())
        self._unsampled = launched, logits, packed
        return logits

    def with_drafts(self, step: Step) -> Step:
        assert self._unsampled
        if (launched := self._unsampled[0]).drafted is None or launched.drafts is None:
            return step
        _seconds_until(launched.began, launched.drafted)
        drafts = iter(launched.drafts.tolist())
        return tuple(
            msgspec.structs.replace(it, drafts=it.drafts or tuple(islice(drafts, it.lookahead))) for it in step
        )

    @torch.inference_mode()
    def sample(self, step: Step, histories: Histories) -> LaunchedStep:
        assert self._unsampled and len(self._unsampled[0].step) == len(step)
        if needs_runners_drafts(step, histories):
            step = self.with_drafts(step)
        (launched, logits, packed), self._unsampled = self._unsampled, None
        if logits.numel():  # Follower ranks come here during the warm-up, and have no logits.
            if any(chunk.scored for chunk in step):
                launched.prompt_scores, logits = _score_prompts(logits, step)
            graph, inputs = self.graphs.draw if self.graphs and not packed.spans else None, self._inputs
            if packed.shape.verifies:
                ids = inputs.token_ids(packed.shape)
                launched.sampled = self._sampler.verify(logits, step, histories, ids, inputs.rejected, graph)
            elif chunks := [chunk for chunk in step if chunk.samples]:
                launched.sampled = self._sampler.sample(logits, chunks, histories, graph)
        launched.ended = self._now()
        return launched

    @torch.inference_mode()
    def follow(self, packed: PackedStep) -> None:
        """This rank's part in a step that the driver rank runs."""
        assert self.ranks
        if packed.takes_sampled_ids or packed.takes_drafts:
            self._inputs.carried.zero_()
        spans = self._load(packed)
        if packed.takes_drafts:
            self._share(self._inputs.drafts)
        self._forward(packed.shape, spans)
        self.ranks.count_absent()

    def _load(self, packed: PackedStep, step: Step = ()) -> list[Span]:
        self._inputs.load(packed)
        if (embeddings := self._inputs.extras.load(packed.extras, step)) is not None:
            self._share(embeddings)
        if packed.takes_sampled_ids:
            self._share(self._inputs.results)
        return self._inputs.take_up_slack(packed)

    def _share(self, cells: Tensor) -> None:
        """A broadcast from the driver rank, as the others add zeros."""
        if self.ranks:
            self.ranks.sum(cells)

    def _forward(self, shape: Shape, spans: list[Span]) -> Tensor:
        if spans:
            return self._compute(shape, spans)
        assert self.graphs
        return self.graphs.forward(shape)

    def _compute(self, shape: Shape, spans: list[Span]) -> Tensor:
        logits = self.model.forward(batch := self._inputs.batch(shape, spans), self.pool)
        if self._drafter:
            self._drafter.follow(batch)
        return logits

    def _now(self) -> _Moment:
        """On a GPU, the moment at which it will have done all that is launched so far."""
        if not self.pool.blocks.is_cuda:
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True, blocking=True)
        event.record()
        return event


def _seconds_until(began: _Moment, ended: _Moment) -> float:
    """Waits for that moment."""
    if isinstance(ended, float):
        assert isinstance(began, float)
        return ended - began
    assert not isinstance(began, float)
    ended.synchronize()
    return float(began.elapsed_time(ended)) / 1000


def _score_prompts(logits: Tensor, step: Step) -> tuple[Logprobs, Tensor]:
    """The log probabilities of the prompts' own tokens, and the other rows of `logits`: those to sample from."""
    scored: list[int] = []
    sampled: list[int] = []
    ids: list[int] = []
    counts: list[int] = []
    for chunk in step:
        first = len(scored) + len(sampled)
        scored += range(first, first + len(chunk.scored))
        ids += [chunk.request.prompt[at + 1] for at in chunk.scored]
        counts += [chunk.request.params.logprobs or 0] * len(chunk.scored)
        if chunk.samples:
            sampled.append(first + len(chunk.scored))
    scored_rows, own_ids, sampled_rows = (
        to_device(np.array(column, np.int64), logits.device) for column in (scored, ids, sampled)
    )
    return Logprobs(logits.index_select(0, scored_rows), own_ids, counts), logits.index_select(0, sampled_rows)
