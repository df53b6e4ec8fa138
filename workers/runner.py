"""Runs one step on the device."""

import torch
from torch import Tensor

from kvrelay.workers.batch import pack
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

    def run(self, step: Step) -> list[Choice]:
        sampled = self.launch(step)
        if self.pool.is_cuda:
            # The step's only wait. A step that samples nothing needs it too: its blocks are offered next.
            torch.cuda.current_stream(self.pool.device).synchronize()
        return sampled.tokens() if sampled else []

    @torch.inference_mode()
    def launch(self, step: Step) -> Sampled | None:
        logits = self.logits(step)
        if any(chunk.scored for chunk in step):
            logits = score_prompts(logits, step)
        sequences = [chunk.sequence for chunk in step if chunk.samples]
        return sample(logits, sequences, self.model.kernels) if sequences else None

    @torch.inference_mode()
    def logits(self, step: Step) -> Tensor:
        if self.graphs and self.graphs.covers(step):
            return self.graphs.logits(step)
        return self.model.forward(pack(step, self.pool.shape[4]).to(self.pool.device), self.pool)
