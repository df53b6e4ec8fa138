"""Brings up a worker's vision tower. Only the driver rank has it, and the others get each step's embeddings."""

from collections.abc import Callable
from functools import partial

import torch

from kvrelay.core.checkpoints.checkpoint import Checkpoint
from kvrelay.core.config import ServeConfig
from kvrelay.core.protocol.wire import Image
from kvrelay.workers.engine.cache.image_cache import ImageCache
from kvrelay.workers.execution.extra_inputs import ImageFormat
from kvrelay.workers.loop.preparation import EncoderThread
from kvrelay.workers.startup.cores import CoreShare
from kvrelay.workers.vision.encoder import ImageEncoder, load_encoder

TEXT_ONLY_ADVICE = " --limit-mm-per-prompt image=0 serves text alone, with no memory for the vision tower."


class Vision:
    def __init__(self, tower: ImageEncoder, config: ServeConfig, dtype: torch.dtype, cores: CoreShare | None) -> None:
        layout = tower.layout
        self.tower = tower
        encode = partial(_encode_on_cores, tower, cores.for_another_thread()) if cores else tower.encode
        self.encoder = EncoderThread(encode, config.step_timeout_s)
        self.format = ImageFormat(layout.token_id, tower.width, layout.has_planar_positions, layout.is_bidirectional)
        self.cache = ImageCache(config.image_cache_tokens, layout.most_tokens * layout.is_bidirectional)
        self._most_tokens = min(layout.most_tokens, config.max_model_len or layout.most_tokens)
        # The most that the cache can come to take.
        self.cache_bytes = (config.image_cache_tokens + self._most_tokens) * tower.width * dtype.itemsize

    def warm_up(self) -> None:
        """On the encoder's own thread, as torch keeps cuBLAS's memory for each."""
        self.encoder.thread.submit(self.tower.warm_up, self._most_tokens).result()


def load_vision(
    config: ServeConfig,
    checkpoint: Checkpoint,
    device: torch.device,
    dtype: torch.dtype,
    prompt_tokens: int,
    cores: CoreShare | None = None,
) -> Vision | str:
    """`prompt_tokens` is what a step has for prompts at the least. Text says why the model is served without."""
    if isinstance(tower := load_encoder(checkpoint, config, device, dtype), str):
        return tower
    if tower.layout.is_bidirectional and tower.layout.most_tokens > prompt_tokens:
        return (
            f"An image's {tower.layout.most_tokens} tokens must be computed in one step, and "
            f"--max-num-batched-tokens less --max-num-seqs leaves {prompt_tokens}."
        )
    return Vision(tower, config, dtype, cores)


def _encode_on_cores(tower: ImageEncoder, cores: CoreShare, image: Image, check: Callable[[], None]) -> torch.Tensor:
    """On a CPU an image takes seconds, in which the steps beside it come and go."""

    def between_layers() -> None:
        check()
        cores.adjust()

    with cores.step():
        return tower.encode(image, between_layers)
