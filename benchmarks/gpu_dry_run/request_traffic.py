"""Plays a scenario whose requests have adapters or pictures. The worker's own threads load and encode those."""

from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from itertools import cycle
from pathlib import Path

from kvrelay.benchmarks.gpu_dry_run.draft_traffic import DraftTraffic
from kvrelay.benchmarks.gpu_dry_run.fake_card.ledger import Ledger
from kvrelay.benchmarks.gpu_dry_run.fake_card.side_threads import ADAPTERS, IMAGES
from kvrelay.benchmarks.gpu_dry_run.fake_card.tensors import is_recorded
from kvrelay.benchmarks.gpu_dry_run.scenarios import Scenario
from kvrelay.benchmarks.gpu_dry_run.traffic import StepCost
from kvrelay.benchmarks.harness.random_adapter import write_modules
from kvrelay.benchmarks.harness.random_vision import random_picture
from kvrelay.core.checkpoints.adapter import read_adapter
from kvrelay.core.protocol import wire
from kvrelay.workers.engine.engine import Engine
from kvrelay.workers.engine.step import Finish, Step
from kvrelay.workers.execution.cuda_graphs import MIXED_SIZES
from kvrelay.workers.models.adapters.bank import AdapterBank
from kvrelay.workers.startup.worker import Worker

_STEPS_BESIDE = 3  # That run while the engine takes a load or an encoding to be under way.


def write_adapters(folder: Path, bank: AdapterBank, count: int) -> list[wire.Adapter]:
    """For every layer that takes one. The first has the slots' rank, and the others lower ones."""
    shapes = {f"model.{it.module}": (it.outputs.total, it.inputs.total) for _, parts in bank.layers for it in parts}
    adapters = []
    for index in range(count):
        name = f"adapter-{index}"
        write_modules(folder / name, shapes, max(1, bank.rank >> index), index)
        adapters.append(wire.Adapter(name, read_adapter(folder / name, name).digest(), str(folder / name)))
    return adapters


class RequestTraffic(DraftTraffic):
    """The requests take the adapters and the base model in turn, and each has all the pictures in its middle."""

    def __init__(
        self, engine: Engine, worker: Worker, ledger: Ledger, idle_bytes: int, adapters: Sequence[wire.Adapter]
    ) -> None:
        super().__init__(engine, worker, ledger, idle_bytes)
        self._all_adapters = adapters
        self._with_images: list[StepCost] = []
        self._answers: deque[tuple[int, Callable[[], None]]] = deque()  # Each with the step at which it is due.

    def play(self, scenario: Scenario) -> tuple[StepCost, list[StepCost]]:
        self._adapters = cycle([*self._all_adapters[: scenario.adapters], None])
        self._pictures = [(size, random_picture(*size, seed=0)) for size in scenario.pictures]
        (shown, steps), status = super().play(scenario), self._engine.status()
        loads, encodes = status.adapters and status.adapters.loads.done, status.images and status.images.encodes.done
        assert (loads or 0) >= scenario.adapters and (encodes or 0) >= len(scenario.pictures), "some were left out"
        if self._ledger.memory.held_by(ADAPTERS):
            self._ledger.fault("memory", "An adapter's load allocates memory on the card")
        if scenario.prompts and self._with_images:
            shown = max(self._with_images, key=lambda step: step.operand_bytes)
        return shown, steps

    def forward(self, step: Step) -> None:
        launches = self._ledger.triton_launches
        super().forward(step)
        cost, is_eager = self._steps[-1], self._ledger.triton_launches > launches
        if any(chunk.images for chunk in step):
            self._with_images.append(cost)
            if not is_eager:
                self._ledger.fault("graph", "A step with an image's embeddings runs in a graph")
        elif is_eager and cost.tokens <= MIXED_SIZES[-1] and not any(chunk.scored for chunk in step):
            self._ledger.fault("graph", "A small step with adapters, or after an image, launches kernels one by one")

    def _request(self, prompt: list[int], params: wire.SamplingParams) -> wire.Request:
        middle, tokens, images = len(prompt) // 2, list[int](), []
        vision = self._worker.rank.vision
        for size, data in self._pictures:
            assert vision
            _, grid, count = vision.tower.layout.expand(*size)
            start = middle + len(tokens)
            images.append(wire.Image(repr(size).encode(), start, start + count, grid, data))
            tokens += [*[vision.format.token_id] * count, 0]
        request = super()._request(prompt[:middle] + tokens + prompt[middle:], params)
        request.adapter, request.images = next(self._adapters), tuple(images)
        return request

    def _schedule(self) -> None:
        while True:
            while self._answers and self._answers[0][0] <= len(self._steps):
                self._answers.popleft()[1]()
            super()._schedule()
            with self._ledger.measuring():
                self._start_side_work()
            if self._pending or not self._answers:
                return
            if any(sequence.num_output for sequence in self._engine.scheduler.running):
                self._ledger.fault("stream", "The steps stop while an adapter is loaded or an image is encoded")
            self._answers.popleft()[1]()

    def _start_side_work(self) -> None:
        rank, scheduler = self._worker.rank, self._engine.scheduler
        while scheduler.adapters.loads:
            load = scheduler.adapters.loads.popleft()
            rank.adapters.load(load, partial(self._answer_later, partial(self._engine.adapter_loaded, load.slot)))
        while rank.vision and scheduler.images and scheduler.images.wanted:
            rank.vision.encoder.encode(scheduler.images.wanted.popleft(), partial(self._answer_later, self._encoded))

    def _answer_later(self, answer: Callable[..., None], result: object) -> None:
        self._answers.append((len(self._steps) + _STEPS_BESIDE, partial(answer, result)))

    def _encoded(self, embeddings: object) -> None:
        assert not isinstance(embeddings, Finish), embeddings.error
        if not is_recorded(embeddings):
            self._ledger.fault("stream", f"The thread for {IMAGES} may reuse embeddings that a queued step reads")
        self._engine.image_encoded(embeddings)
