"""Loads a published checkpoint with all its layers, which takes a fraction of the time of running them."""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from typing import Any
from unittest import mock

import torch

from kvrelay.benchmarks.gpu_dry_run.fake_card.cards import FakeCard
from kvrelay.benchmarks.gpu_dry_run.fake_card.ledger import Ledger
from kvrelay.benchmarks.gpu_dry_run.fake_card.runtime import fake_cuda
from kvrelay.benchmarks.gpu_dry_run.loading.folder import checkpoint_of
from kvrelay.benchmarks.harness.published.catalogue import Published
from kvrelay.workers.kernels.reference import Kernels
from kvrelay.workers.models.decoder import NativeDecoder
from kvrelay.workers.models.loader import ModelLoader
from kvrelay.workers.tensors.kv_cache import LayerState
from kvrelay.workers.tensors.packed import Weight, stack
from kvrelay.workers.tensors.shard import Shard


@dataclass(frozen=True, slots=True)
class WholeModel:
    """One rank's part."""

    weight_bytes: int
    predicted_bytes: int  # From config.json alone, as the user is told before the download.
    layer_states: list[LayerState]

    @classmethod
    def load(cls, card: FakeCard, published: Published, ranks: int, quantization: str | None) -> "WholeModel":
        with checkpoint_of(published.whole(one_expert=True)) as checkpoint, torch.inference_mode():
            loader = ModelLoader(checkpoint, shard=Shard(0, ranks), quantization=quantization)
            predicted = loader.weight_bytes(torch.bfloat16)
            with fake_cuda(card) as ledger, mock.patch("kvrelay.workers.models.layers.moe.stack", _stack_first):
                model = loader.load(
                    torch.device("cuda", 0), torch.bfloat16, Kernels(), mock.Mock() if ranks > 1 else None
                )
                if not isinstance(model, NativeDecoder):
                    raise TypeError("It is left to transformers' model code")
                return cls(ledger.memory.in_use, predicted, model.layer_states)

    @contextmanager
    def around_fewer_layers(self, ledger: Ledger) -> Iterator[None]:
        """A model that is loaded inside takes this one's memory, and gets this one's pool, with all of its groups."""
        real, ballast = ModelLoader.load, []

        def load(*args: Any) -> Any:
            model = real(*args)
            others = Counter(self.layer_states) - Counter(model.layer_states)
            model.layer_states = [*model.layer_states, *others.elements()]
            missing = max(0, self.weight_bytes - ledger.memory.in_use)
            ballast.append(torch.empty(missing, dtype=torch.uint8, device="cuda"))
            return model

        with mock.patch.object(ModelLoader, "load", load):
            yield


def _stack_first(experts: Iterable[Weight], count: int) -> Weight:
    """A model may have 200,000 tensors of experts. The layers that run read all of theirs."""
    return stack(islice(experts, 1), count)
