"""How many tokens a picture takes, and which: the arithmetic of transformers' processors, without their pixels.

The frontend builds prompts from this, and may not import torch. Each formula keeps transformers' order of
floating-point operations, since one rounding the other way is another number of tokens.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from kvrelay.core.checkpoints.checkpoint import Checkpoint
from kvrelay.core.errors import StartupError
from kvrelay.core.images.files import ImageFileError
from kvrelay.core.images.processor_settings import ProcessorSettings, Settings

_NO_GRID = (0, 0)


class Expansion(NamedTuple):
    text: str  # Replaces the placeholder.
    grid: tuple[int, int]  # Rows and columns of tokens, or zeros if positions are not planar.
    num_embeddings: int


@dataclass(frozen=True, kw_only=True)
class ImageLayout(ABC):
    placeholder: str  # What a chat template writes for a picture.
    token_id: int  # The id whose embeddings are replaced.
    most_tokens: int  # No picture has more from its first such id to its last.
    largest_size: tuple[int, int]  # The width and height of a picture that costs the tower the most.
    is_bidirectional: bool = False  # A picture's tokens see each other.
    has_planar_positions: bool = False  # M-RoPE.

    @property
    def marker(self) -> str:
        """All that the family's own template writes for a picture, with `placeholder` once in it."""
        return self.placeholder

    @abstractmethod
    def expand(self, width: int, height: int) -> Expansion:
        """Raises ImageFileError for a shape that the model cannot take."""


@dataclass(frozen=True, kw_only=True)
class _Tiles(ImageLayout):
    """Square tiles of the scaled picture, row by row, and then the whole of it in one more."""

    separator: str
    whole_marker: str
    tile_tokens: int
    tile_side: int
    longest_side: int  # 0: the picture is not split.

    def expand(self, width: int, height: int) -> Expansion:
        rows, columns = self._split(width, height)
        tile = self.placeholder * self.tile_tokens
        lines = [
            "".join(f"{self.separator}{_tile_marker(row, column)}{tile}" for column in range(columns)) + "\n"
            for row in range(rows)
        ]
        whole = f"{self.separator}{self.whole_marker}{tile}{self.separator}"
        text = f"{''.join(lines)}\n{whole}" if rows else whole
        return Expansion(text, _NO_GRID, (rows * columns + 1) * self.tile_tokens)

    def _split(self, width: int, height: int) -> tuple[int, int]:
        if not self.longest_side:
            return 0, 0
        width, height = _fit(width, height, self.longest_side, step=2)
        if max(width, height) > _MOST_TILED_SIDE:
            width, height = _fit(width, height, _MOST_TILED_SIDE)
        width, height = _fit(width, height, math.ceil(max(width, height) / self.tile_side) * self.tile_side)
        rows, columns = math.ceil(height / self.tile_side), math.ceil(width / self.tile_side)
        return (rows, columns) if rows * columns > 1 else (0, 0)


_MOST_TILED_SIDE = 4096


def _fit(width: int, height: int, longest: int, step: int = 1) -> tuple[int, int]:
    """Scales the longer side to `longest`. The other is cut to a whole number, then raised to a multiple of `step`."""
    ratio = width / height
    other = int(longest / ratio) if width >= height else int(longest * ratio)
    other = max(other + -other % step, 1)
    return (longest, other) if width >= height else (other, longest)


def _tile_marker(row: int, column: int) -> str:
    return f"<row_{row + 1}_col_{column + 1}>"


def _tiles(settings: ProcessorSettings, names: Settings) -> ImageLayout:
    image = settings.image
    image.require("do_resize", True)
    tile_side, tile_tokens = image.edge("max_image_size", 364), settings.processor.count("image_seq_len", 169)
    longest_side = image.edge("size", 4 * 364) if image.flag("do_image_splitting", True) else 0
    across = math.ceil(min(longest_side, _MOST_TILED_SIDE) / tile_side)
    whole_marker = names.token("global_image_token", "<global-img>")
    # Some tokenizers have no tokens for the markers, so each of their characters is counted as one.
    marker_tokens = max(len(_tile_marker(across, across)), len(whole_marker))
    return _Tiles(
        placeholder=names.token("image_token", "<image>"),
        token_id=settings.model.count("image_token_id", 128257),
        most_tokens=tile_tokens + (across**2 * (tile_tokens + 1 + marker_tokens) + across + 1 if across > 1 else 0),
        largest_size=(max(across, 1) * tile_side,) * 2,
        separator=names.token("fake_image_token", "<fake_token_around_image>"),
        whole_marker=whole_marker,
        tile_tokens=tile_tokens,
        tile_side=tile_side,
        longest_side=longest_side,
    )


def _idefics3(settings: ProcessorSettings) -> ImageLayout:
    return _tiles(settings, Settings({}, ""))  # Its processor does not ask the tokenizer for names.


def _smolvlm(settings: ProcessorSettings) -> ImageLayout:
    return _tiles(settings, settings.tokens)


@dataclass(frozen=True, kw_only=True)
class _Square(ImageLayout):
    """Every picture is scaled to one size."""

    text: str

    def expand(self, width: int, height: int) -> Expansion:
        return Expansion(self.text, _NO_GRID, self.most_tokens)


def _gemma3(settings: ProcessorSettings) -> ImageLayout:
    settings.image.require("do_resize", True)
    settings.image.require("do_pan_and_scan", False)
    tokens, count = settings.tokens, settings.processor.count("image_seq_length", 256)
    begin, end = tokens.token("boi_token", "<start_of_image>"), tokens.token("eoi_token", "<end_of_image>")
    return _Square(
        placeholder=begin,
        token_id=settings.model.count("image_token_id", settings.model.count("image_token_index", 262144)),
        most_tokens=count,
        largest_size=(896, 896),
        is_bidirectional=True,
        text=f"\n\n{begin}{tokens.token('image_token', '<image_soft_token>') * count}{end}\n\n",
    )


@dataclass(frozen=True, kw_only=True)
class _Budget(ImageLayout):
    """A picture keeps its shape, and is scaled up or down to fill a budget of tokens."""

    begin: str
    end: str
    token_side: int  # In pixels.

    def expand(self, width: int, height: int) -> Expansion:
        scale = math.sqrt(self.most_tokens * self.token_side**2 / (height * width))
        rows, columns = (math.floor(scale * side / self.token_side) for side in (height, width))
        count = rows * columns or min(math.floor(max(width, height) / min(width, height)), self.most_tokens)
        return Expansion(f"{self.begin}{self.placeholder * count}{self.end}", _NO_GRID, count)


def _gemma4(settings: ProcessorSettings) -> ImageLayout:
    image, tokens = settings.image, settings.tokens
    image.require("do_resize", True)
    budget = image.count("max_soft_tokens", 280)
    side = image.count("patch_size", 16) * image.count("pooling_kernel_size", 3)
    return _Budget(
        placeholder=tokens.token("image_token", "<|image|>"),
        token_id=settings.model.count("image_token_id", 258880),
        most_tokens=budget,
        largest_size=_rectangle(budget, side),
        is_bidirectional=settings.text_model.values.get("use_bidirectional_attention") == "vision",
        begin=tokens.token("boi_token", "<|image>"),
        end=tokens.token("eoi_token", "<image|>"),
        token_side=side,
    )


@dataclass(frozen=True, kw_only=True)
class _Native(ImageLayout):
    """A picture keeps its size, to the nearest token, unless its area is out of bounds."""

    token_side: int
    min_pixels: int
    max_pixels: int
    begin: str
    end: str

    @property
    def marker(self) -> str:
        return f"{self.begin}{self.placeholder}{self.end}"

    def expand(self, width: int, height: int) -> Expansion:
        if max(width, height) / min(width, height) > _MOST_NATIVE_RATIO:
            raise ImageFileError(
                f"The image is {width}x{height} pixels. This model takes none whose longer side is more than "
                f"{_MOST_NATIVE_RATIO} times its shorter one."
            )
        side, sides = self.token_side, (height, width)
        rows, columns = (round(length / side) for length in sides)
        if rows * columns * side**2 > self.max_pixels:
            shrink = math.sqrt(height * width / self.max_pixels)
            rows, columns = (max(1, math.floor(length / shrink / side)) for length in sides)
        elif rows * columns * side**2 < self.min_pixels:
            grow = math.sqrt(self.min_pixels / (height * width))
            rows, columns = (math.ceil(length * grow / side) for length in sides)
        return Expansion(self.placeholder * (rows * columns), (rows, columns), rows * columns)


_MOST_NATIVE_RATIO = 200


def _qwen(settings: ProcessorSettings, default_token_id: int) -> ImageLayout:
    image = settings.image
    image.require("do_resize", True)
    side = image.count("patch_size", 14) * image.count("merge_size", 2)
    min_pixels = image.count("min_pixels", 0) or image.edge("size", 56 * 56, "shortest_edge")
    max_pixels = image.count("max_pixels", 0) or image.edge("size", 28 * 28 * 1280)
    least, most = min_pixels / side**2, max_pixels / side**2
    # Rounding a thin picture's sides up to whole tokens can take it past `max_pixels`.
    thin = math.sqrt(_MOST_NATIVE_RATIO * most)
    grown = (math.sqrt(least * _MOST_NATIVE_RATIO) + 1) * (math.sqrt(least / _MOST_NATIVE_RATIO) + 1)
    return _Native(
        placeholder=settings.tokens.token("image_token", "<|image_pad|>"),
        token_id=settings.model.count("image_token_id", default_token_id),
        most_tokens=math.floor(max(most, thin, grown)),
        largest_size=_rectangle(max(math.floor(most), 1), side),
        has_planar_positions=True,
        token_side=side,
        min_pixels=min_pixels,
        max_pixels=max_pixels,
        begin=settings.tokens.token("vision_start_token", "<|vision_start|>"),
        end=settings.tokens.token("vision_end_token", "<|vision_end|>"),
    )


def _qwen3_vl(settings: ProcessorSettings) -> ImageLayout:
    return _qwen(settings, 151655)


def _qwen3_5(settings: ProcessorSettings) -> ImageLayout:
    return _qwen(settings, 248056)


def _rectangle(tokens: int, token_side: int) -> tuple[int, int]:
    """The size, at most four times as wide as high, that holds the most of that many tokens."""
    heights = range(math.isqrt(tokens), math.isqrt(tokens) // 2, -1)
    rows = max(heights, key=lambda rows: tokens // rows * rows)
    return tokens // rows * token_side, rows * token_side


class _Family(NamedTuple):
    image_processors: tuple[str, ...]  # The classes of transformers whose arithmetic `read` reproduces.
    read: Callable[[ProcessorSettings], ImageLayout]


_TILING_PROCESSORS = ("Idefics3ImageProcessor", "SmolVLMImageProcessor")
_FAMILIES = {
    "idefics3": _Family(_TILING_PROCESSORS, _idefics3),
    "smolvlm": _Family(_TILING_PROCESSORS, _smolvlm),
    "gemma3": _Family(("Gemma3ImageProcessor",), _gemma3),
    "gemma4": _Family(("Gemma4ImageProcessor",), _gemma4),
    "qwen3_vl": _Family(("Qwen2VLImageProcessor",), _qwen3_vl),
    "qwen3_vl_moe": _Family(("Qwen2VLImageProcessor",), _qwen3_vl),
    "qwen3_5": _Family(("Qwen2VLImageProcessor",), _qwen3_5),
    "qwen3_5_moe": _Family(("Qwen2VLImageProcessor",), _qwen3_5),
}


def layout_or_obstacle(checkpoint: Checkpoint, max_images: int = 1) -> ImageLayout | str:
    """A text says why there is no layout. It is empty for a model that was not trained to see."""
    model_type = str(checkpoint.config.get("model_type"))
    if (family := _FAMILIES.get(model_type)) is None:
        return f"Images are not supported for `{model_type}` models." if checkpoint.config.get("vision_config") else ""
    if not max_images:
        return "The server was started with --limit-mm-per-prompt image=0."
    try:
        return family.read(ProcessorSettings.read(checkpoint, family.image_processors))
    except StartupError as error:
        return str(error)


def layout_of(checkpoint: Checkpoint) -> ImageLayout | None:
    layout = layout_or_obstacle(checkpoint)
    return None if isinstance(layout, str) else layout
