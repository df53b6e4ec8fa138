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
from kvrelay.workers.engine.step import Histories, SamplerOutput, Step, StepResult
from kvrelay.workers.execution.cuda_graphs import StepGraphs
from kvrelay.workers.execution.inputs import Capacity, PackedStep, StepInputs
from kvrelay.workers.models.model import Model
from kvrelay.workers.sampling.logprobs import Logprobs
from kvrelay.workers.sampling.sampler import Sampled, Sampler
from kvrelay.workers.tensors.batch import to_device, to_host
from kvrelay.workers.tensors.kv_cache import KVPool

_Moment = torch.cuda.Event | float


@dataclass(slots=True)
class LaunchedStep:
    step: Step
    began: _Moment
    ended: _Moment = 0.0
    absent_ranks: Tensor | None = None
    sampled: Sampled | None = None
    prompt_scores: Logprobs | None = None

    def wait(self) -> StepResult:
        """A step that samples nothing needs the wait too: its blocks may be handed off next."""
        if isinstance(self.ended, float):
            assert isinstance(self.began, float)
            seconds = self.ended - self.began
        else:
            assert not isinstance(self.began, float)
            self.ended.synchronize()
            seconds = self.began.elapsed_time(self.ended) / 1000
        if self.absent_ranks is not None and self.absent_ranks.item():
            raise GroupBrokenError("A step ended without all of the worker's ranks.")
        sampled = iter(self.sampled.outcomes() if self.sampled else ())
        outcomes = [next(sampled) if self.sampled and chunk.samples else SamplerOutput() for chunk in self.step]
        if self.prompt_scores:
            scores = iter(self.prompt_scores.tokens())
            for index, chunk in enumerate(self.step):
                own = tuple(islice(scores, len(chunk.scored)))
                outcomes[index] = msgspec.structs.replace(outcomes[index], scores=own)
        return StepResult(tuple(outcomes), seconds)


class Runner:
    """The torch engine's `StepRunner`. A follower rank calls `follow` in place of `forward` and `sample`."""

    @torch.inference_mode()
    def __init__(self, model: Model, pool: KVPool, capacity: Capacity, ranks: Collectives | None = None) -> None:
        self.model = model
        self.pool = pool
        self.capacity = capacity
        self.ranks = ranks
        self.graphs: StepGraphs | None = None
        self.announce: Callable[[PackedStep], None] | None = None  # Has the other ranks `follow` a step.
        self._inputs = StepInputs(capacity, pool)
        self._sampler = Sampler(model.kernels, self._inputs.sampled_ids)
        self._unsampled: tuple[LaunchedStep, Tensor, bool] | None = None  # With its logits, and if they are a graph's.

    @torch.inference_mode()
    def capture_graphs(self) -> None:
        inputs = self._inputs
        self.graphs = StepGraphs(
            lambda shape: self.model.forward(inputs.batch(shape, []), self.pool), inputs, self._sampler, self.capacity
        )

    def run(self, step: Step, histories: Histories | None = None) -> StepResult:
        self.forward(step)
        return self.sample(step, histories or {}).wait()

    @torch.inference_mode()
    def forward(self, step: Step) -> Tensor:
        """Returns the logits, which are valid until the next call."""
        self._unsampled, launched = None, LaunchedStep(step, self._now())
        packed = self._inputs.pack(step, self.graphs.shape_for(step) if self.graphs else None)
        if self.announce:
            self.announce(packed)
        logits = self._forward(packed)
        if graphed := not packed.spans:
            logits = logits[: sum([chunk.samples for chunk in step])]
        if self.ranks:
            launched.absent_ranks = to_host(self.ranks.count_absent())
        self._unsampled = launched, logits, graphed
        return logits

    @torch.inference_mode()
    def sample(self, step: Step, histories: Histories) -> LaunchedStep:
        assert self._unsampled and self._unsampled[0].step is step
        (launched, logits, graphed), self._unsampled = self._unsampled, None
        if logits.numel():  # Follower ranks come here during the warm-up, and have no logits.
            if any(chunk.scored for chunk in step):
                launched.prompt_scores, logits = _score_prompts(logits, step)
            if chunks := [chunk for chunk in step if chunk.samples]:
                graph = self.graphs.draw if self.graphs and graphed else None
                launched.sampled = self._sampler.sample(logits, chunks, histories, graph)
        launched.ended = self._now()
        return launched

    @torch.inference_mode()
    def follow(self, packed: PackedStep) -> None:
        """This rank's part in a step that the driver rank runs."""
        assert self.ranks
        if packed.takes_sampled_ids:
            self._inputs.sampled_ids.zero_()
        self._forward(packed)
        self.ranks.count_absent()

    def _forward(self, packed: PackedStep) -> Tensor:
        inputs = self._inputs
        inputs.load(packed)
        if self.ranks and packed.takes_sampled_ids:
            self.ranks.sum(inputs.sampled_ids)  # A broadcast from the driver rank, as the others add zeros.
        if packed.spans:
            return self.model.forward(inputs.batch(packed.shape, packed.spans), self.pool)
        assert self.graphs
        return self.graphs.forward(packed.shape)

    def _now(self) -> _Moment:
        """On a GPU, the moment at which it will have done all that is launched so far."""
        if not self.pool.blocks.is_cuda:
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True, blocking=True)
        event.record()
        return event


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
