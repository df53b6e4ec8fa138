"""Qwen3-VL's DeepStack: each of the first layers ends by adding further features of an image to its tokens."""

from dataclasses import dataclass

from torch import Tensor

from kvrelay.workers.models.layers.block import Block, Residual
from kvrelay.workers.models.layers.forward_pass import ForwardPass


@dataclass(frozen=True, slots=True)
class _WithImageFeatures(Residual):
    layer: int = 0

    def __call__(self, x: Tensor, residual: Tensor | None, run: ForwardPass) -> tuple[Tensor, Tensor]:
        x, residual = Residual.__call__(self, x, residual, run)
        images, hidden = run.batch.images, x.shape[1]
        if images is None or images.embeddings.shape[1] <= (first := (self.layer + 1) * hidden):
            return x, residual
        features = x.new_zeros(len(run.batch.token_ids), hidden)
        features.index_copy_(0, images.rows, images.embeddings[:, first : first + hidden])
        return x.add_(run.keep(features)), residual  # The ranks have added up their parts, so each adds all of it.


def with_image_features(last: Block, layer: int) -> Block:
    """For a layer's last block. The width of a batch's image embeddings shows how many layers have features."""
    assert isinstance(last, Residual)
    return _WithImageFeatures(last.norm, last.mixer, last.post_norm, layer)
