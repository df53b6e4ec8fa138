"""Runs one step on the device."""

from collections.abc import Callable

import torch
from torch import Tensor

from kvrelay.workers.batch import PackedStep, pack
from kvrelay.workers.graphs import DecodeGraphs
from kvrelay.workers.models.model import Model
from kvrelay.workers.prompt_scores import score_prompts
from kvrelay.workers.sampler import Sampled, sample
from kvrelay.workers.sequence import Choice, Step


class Runner:
    def __init__(self, model: Model, pool: Tensor, graphs: DecodeGraphs | None = None) -> None:
        self.model = model
        self.pool = pool
        self.graphs = graphs
        self.announce: Callable[[PackedStep, bool], None] | None = None  # Has the other ranks `follow` a step.

    def run(self, step: Step) -> list[Choice]:
        sampled = self.launch(step)
        self._wait_for_device()
        return sampled.tokens() if sampled else []

    def follow(self, packed: PackedStep, graphed: bool) -> None:
        """This rank's part in a step that the first rank runs."""
        self._forward(packed, graphed)
        self._wait_for_device()

    @torch.inference_mode()
    def launch(self, step: Step) -> Sampled | None:
        logits = self.logits(step)
        if any(chunk.scored for chunk in step):
            logits = score_prompts(logits, step)
        sequences = [chunk.sequence for chunk in step if chunk.samples]
        return sample(logits, sequences, self.model.kernels) if sequences else None

    @torch.inference_mode()
    def logits(self, step: Step) -> Tensor:
        graph_size = self.graphs.size_for(step) if self.graphs else 0
        packed, graphed = pack(step, self.pool.shape[4], graph_size), graph_size > 0
        if self.announce:
            self.announce(packed, graphed)
        logits = self._forward(packed, graphed)
        return logits[: len(step)] if graphed else logits

    def _forward(self, packed: PackedStep, graphed: bool) -> Tensor:
        if graphed:
            assert self.graphs is not None
            return self.graphs.replay(packed)
        return self.model.forward(packed.to(self.pool.device), self.pool)

    def _wait_for_device(self) -> None:
        """The step's only wait. A step that samples nothing needs it too: its blocks are offered next."""
        if self.pool.is_cuda:
            torch.cuda.current_stream(self.pool.device).synchronize()
