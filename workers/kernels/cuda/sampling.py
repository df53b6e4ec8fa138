"""The sampler on a GPU."""

from torch import Tensor

from kvrelay.workers.kernels import sampling


def sample(scores: Tensor, settings: Tensor, keys: Tensor) -> Tensor:
    return sampling.sample(scores, settings, keys)
