"""Turns a picture's file into the embeddings of its tokens."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import PIL.Image
import torch
import transformers
from torch import Tensor, nn
from transformers.initialization import no_init_weights

from kvrelay.core.checkpoints.checkpoint import Checkpoint
from kvrelay.core.config import ServeConfig
from kvrelay.core.errors import UnsupportedModelError
from kvrelay.core.images.files import ImageFileError, read_image
from kvrelay.core.images.layouts import Expansion, ImageLayout, layout_or_obstacle
from kvrelay.core.protocol import wire
from kvrelay.workers.models.architectures import architecture_of, fallback_cause
from kvrelay.workers.models.layers.rope import unhandled_rope
from kvrelay.workers.vision.tower_weights import load_weights
from kvrelay.workers.vision.towers import TOWERS, Features, Tower

_ANY_SIZE = 2**32  # In pixels. The frontend has applied --max-image-pixels, which may change under a running worker.


def _go_on() -> None:
    """Nothing stops the tower."""


class ImageEncoder:
    def __init__(self, layout: ImageLayout, processor: Any, tower: Tower) -> None:
        self.layout = layout
        self.width = tower.width(tower.config)  # Of `ImageRows.embeddings`.
        self._processor = processor
        self._tower = tower
        self._between_layers: Callable[[], None] = _go_on
        for layer in (it for stack in tower.modules() if isinstance(stack, nn.ModuleList) for it in stack):
            layer.register_forward_pre_hook(lambda *_: self._between_layers())
        self._stream: torch.cuda.Stream | None = None  # So that a step never waits behind a picture.
        if (device := next(tower.parameters()).device).type == "cuda":
            self._stream = torch.cuda.Stream(device)
            self._stream.wait_stream(torch.cuda.current_stream(device))

    def encode(self, image: wire.Image, between_layers: Callable[[], None] = _go_on) -> Tensor:
        """[embeddings, width] on the device, which has finished them. Raises ImageFileError if it cannot."""
        self._between_layers = between_layers
        picture = read_image(image.data, _ANY_SIZE)
        expected = self.layout.expand(*picture.size)
        self._check_place(image, expected)
        try:
            (embeddings, grid), is_finite = self._run(picture)
        except (torch.OutOfMemoryError, MemoryError):
            raise ImageFileError("The worker has too little memory to encode the image. Send a smaller one.") from None
        if (len(embeddings), grid) != (expected.num_embeddings, expected.grid):
            raise ImageFileError(
                f"The model's image processor made {_describe(len(embeddings), grid)} of the image, "
                f"and its settings imply {_describe(expected.num_embeddings, expected.grid)}."
            )
        if not is_finite:  # They would put NaN into the KV pool.
            dtype = str(embeddings.dtype).removeprefix("torch.")
            raise ImageFileError(f"The vision tower's output for the image is not finite in {dtype}.")
        return embeddings

    def warm_up(self, most_tokens: int) -> None:
        """torch keeps the largest picture's working memory for this stream. On the CPU it would keep nothing."""
        if self._stream:
            scale = math.sqrt(min(1, most_tokens / self.layout.most_tokens))  # No prompt has room for a larger one.
            width, height = (math.ceil(side * scale) for side in self.layout.largest_size)
            self._run(PIL.Image.new("RGB", (width, height)))

    def _check_place(self, image: wire.Image, expected: Expansion) -> None:
        most = self.layout.most_tokens if self._tower.has_tiles else expected.num_embeddings
        if not expected.num_embeddings <= image.num_tokens <= most or tuple(image.grid) != expected.grid:
            raise ImageFileError(
                f"The image takes {_describe(expected.num_embeddings, expected.grid)}, "
                f"and the prompt has {_describe(image.num_tokens, image.grid)} for it."
            )

    def _run(self, picture: PIL.Image.Image) -> tuple[Features, bool]:
        """With whether every value is finite."""
        inputs = self._processor([picture], return_tensors="pt")
        with torch.inference_mode(), torch.cuda.stream(self._stream) if self._stream else nullcontext():
            features: Features = self._tower(inputs)
            is_finite = bool(features.embeddings.isfinite().all())  # Reading it waits for this stream alone.
        if self._stream:  # Once freed, they must not be overwritten before the steps that read them have run.
            features.embeddings.record_stream(torch.cuda.default_stream(self._stream.device))
        return features, is_finite


def _describe(tokens: int, grid: tuple[int, int]) -> str:
    return f"{tokens} tokens" + (f" in {grid[0]} rows and {grid[1]} columns" if any(grid) else "")


class _NoEncoderError(Exception):
    """Its text says why the checkpoint is served for text alone."""


def load_encoder(
    checkpoint: Checkpoint, config: ServeConfig, device: torch.device, dtype: torch.dtype
) -> ImageEncoder | str:
    """A text says why there is none. It is empty for a model that was not trained to see."""
    try:
        layout, processor, tower = _outline(checkpoint, config, torch.device("cpu"))
        load_weights(tower, checkpoint, device, dtype, dummy=config.load_format == "dummy")
    except _NoEncoderError as error:
        return str(error)
    except UnsupportedModelError as error:
        reason = str(error.args[1])
        return f"{reason.replace('its', 'Its', 1) if reason.startswith('its ') else reason}."
    return ImageEncoder(layout, processor, tower)


def encoder_bytes(checkpoint: Checkpoint, config: ServeConfig, dtype: torch.dtype) -> int:
    """Of its weights. No file of weights is read."""
    try:
        *_, tower = _outline(checkpoint, config, torch.device("meta"))
    except _NoEncoderError:
        return 0
    return sum(weight.numel() for weight in tower.parameters()) * dtype.itemsize


def _outline(checkpoint: Checkpoint, config: ServeConfig, device: torch.device) -> tuple[ImageLayout, Any, Tower]:
    """The layout, the image processor, and a tower whose weights are not yet set."""
    if isinstance(layout := layout_or_obstacle(checkpoint, config.max_images), str):
        raise _NoEncoderError(layout)
    with _reading("config.json"):
        settings = _read_config(checkpoint)
    _check_model(checkpoint, config, settings, layout)
    kind = TOWERS[settings.model_type]
    with _reading("vision_config"), no_init_weights(), device:
        tower = kind(settings)
    with _reading("image processor's settings"):
        processor = getattr(transformers, kind.image_processor).from_pretrained(checkpoint.path)
        shared = tower.shared_settings(processor, layout)
    for name, (processors, towers) in shared.items():
        if processors != towers:
            raise _NoEncoderError(f"Its image processor and its tower differ on {name}: {processors} and {towers}.")
    return layout, processor, tower


def _check_model(checkpoint: Checkpoint, config: ServeConfig, settings: Any, layout: ImageLayout) -> None:
    architecture, text = architecture_of(checkpoint), settings.text_config
    assert architecture
    cause = fallback_cause(checkpoint, config.trust_remote_code)
    if cause := cause or unhandled_rope(text, may_be_partial=architecture.partial_rope):
        raise _NoEncoderError(f"It has {cause}, so it runs through transformers' model code, which takes only text.")
    if settings.vision_config is None:
        raise _NoEncoderError("Its config.json has no vision_config.")
    if layout.token_id >= text.vocab_size:
        raise _NoEncoderError(f"Its image token, {layout.token_id}, is outside its vocabulary of {text.vocab_size}.")
    if (width := getattr(settings.vision_config, "out_hidden_size", text.hidden_size)) != text.hidden_size:
        raise _NoEncoderError(f"Its tower's out_hidden_size is {width}, and its hidden_size is {text.hidden_size}.")


def _read_config(checkpoint: Checkpoint) -> Any:
    # --dtype decides, so the file's own value need not be valid.
    return transformers.AutoConfig.from_pretrained(checkpoint.path, trust_remote_code=False, dtype=torch.float32)


@contextmanager
def _reading(part: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Each family validates its settings in its own way.
        detail = " ".join(str(error).split()).removesuffix(".")
        raise _NoEncoderError(f"transformers {transformers.__version__} cannot use its {part}: {detail}.") from error
