"""Brings up a worker's vision tower. Only the driver rank has it, and the others get each step's embeddings."""

from dataclasses import dataclass

import torch

from kvrelay.core.checkpoints.checkpoint import Checkpoint
from kvrelay.core.config import ServeConfig
from kvrelay.workers.engine.cache.image_cache import ImageCache
from kvrelay.workers.execution.extra_inputs import ImageFormat
from kvrelay.workers.loop.preparation import EncoderThread
from kvrelay.workers.vision.encoder import ImageEncoder, image_width, load_encoder


@dataclass(frozen=True, slots=True)
class Vision:
    tower: ImageEncoder
    encoder: EncoderThread
    format: ImageFormat
    cache: ImageCache
    cache_bytes: int  # The most that the cache can come to take.

    def warm_up(self) -> None:
        """On the encoder's own thread, as torch keeps cuBLAS's memory for each."""
        self.encoder.thread.submit(self.tower.warm_up).result()


def load_vision(
    config: ServeConfig, checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype, prompt_tokens: int
) -> Vision | str:
    """`prompt_tokens` is what a step has for prompts at the least. Text says why the model is served without."""
    if isinstance(encoder := load_encoder(checkpoint, config, device, dtype), str):
        return encoder
    layout, width = encoder.layout, image_width(checkpoint)
    whole_tokens = layout.most_tokens if layout.is_bidirectional else 0
    if whole_tokens > prompt_tokens:
        return (
            f"An image's {whole_tokens} tokens must be computed in one step, and --max-num-batched-tokens "
            f"less --max-num-seqs leaves {prompt_tokens}."
        )
    form = ImageFormat(layout.token_id, width, layout.has_planar_positions, layout.is_bidirectional, layout.most_tokens)
    cache_bytes = (config.image_cache_tokens + layout.most_tokens) * width * dtype.itemsize
    cache = ImageCache(config.image_cache_tokens, whole_tokens)
    return Vision(encoder, EncoderThread(encoder.encode), form, cache, cache_bytes)
