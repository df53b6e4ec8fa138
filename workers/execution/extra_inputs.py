"""What adapters and images add to a step's inputs. A step that has neither costs no copy."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from kvrelay.core.protocol.wire import Image
from kvrelay.workers.engine.step import NO_ADAPTER, Chunk, Step
from kvrelay.workers.tensors.batch import Batch, ImageRows, copy_to, to_device

Extras = dict[str, npt.NDArray[np.int32]]  # By name, each flat. One that says nothing is left out.

_BLANKS = {"adapter_slots": NO_ADAPTER, "rope_shifts": 0}  # A graph may read these, so they have buffers.


class ImageFormat(NamedTuple):
    """How a model takes images."""

    token_id: int
    width: int  # Of `ImageRows.embeddings`.
    has_planar_positions: bool = False
    is_bidirectional: bool = False


@dataclass(frozen=True, slots=True)
class ImageInput:
    format: ImageFormat
    dtype: torch.dtype


class ExtraInputs:
    def __init__(self, most_tokens: int, device: torch.device, has_adapters: bool, images: ImageInput | None) -> None:
        self._device = device
        self._images = images
        names = ["adapter_slots"] * has_adapters + ["rope_shifts"] * bool(images and images.format.has_planar_positions)
        self._buffers = {it: torch.full((most_tokens,), _BLANKS[it], dtype=torch.int32, device=device) for it in names}
        self._loaded: dict[str, Tensor] = {}
        self._image_rows: ImageRows | None = None

    def pack(self, step: Step, tokens: int) -> Extras:
        """`tokens` counts the batch's padding too."""
        extras: Extras = {}
        if "adapter_slots" in self._buffers and any(chunk.adapter_slot != NO_ADAPTER for chunk in step):
            extras["adapter_slots"] = _by_token([it.adapter_slot for it in step], step, tokens, NO_ADAPTER)
        if self._images and any(chunk.request.images for chunk in step):
            extras |= _pack_images(step, tokens, self._images.format)
        return extras

    def load(self, extras: Extras, step: Step) -> Tensor | None:
        """Returns the step's image embeddings, if it has any. With no `step`, as on a follower rank, they are zeros."""
        if not (extras or self._loaded):
            return None
        for name in self._loaded.keys() & self._buffers.keys() - extras.keys():
            self._buffers[name].fill_(_BLANKS[name])
        self._loaded, self._image_rows = {}, None
        for name, values in extras.items():
            if name in self._buffers:
                self._loaded[name] = self._buffers[name][: len(values)]
                copy_to(self._loaded[name], values)
            else:
                self._loaded[name] = to_device(values, self._device)
        if (rows := self._loaded.get("image_rows")) is None:
            return None
        assert self._images
        form, dtype = self._images.format, self._images.dtype
        parts = [part for chunk in step for _, part in _embedded(chunk, form.token_id)]
        embeddings = torch.cat(parts) if step else torch.zeros(len(rows), form.width, dtype=dtype, device=self._device)
        self._image_rows = ImageRows(rows.long(), embeddings)
        return embeddings

    def add_to(self, batch: Batch) -> None:
        """For the last loaded step. A graph's batch takes every buffer, as any step may be replayed in it."""
        if not (self._loaded or self._buffers):
            return
        tokens = len(batch.token_ids)
        inputs = self._loaded if batch.spans else {name: it[:tokens] for name, it in self._buffers.items()}
        shifts = inputs["planar_shifts"].view(3, tokens) if "planar_shifts" in inputs else inputs.get("rope_shifts")
        # Only the device knows the positions of a chunk with slack.
        last_seen = torch.maximum(batch.positions, inputs["image_ends"]) if "image_ends" in inputs else None
        for own in (batch, *batch.later_groups):
            own.adapter_slots, own.last_seen = inputs.get("adapter_slots"), last_seen
            own.images, own.rope_shifts = self._image_rows, shifts


def _pack_images(step: Step, tokens: int, form: ImageFormat) -> Extras:
    if not any(chunk.images for chunk in step):
        if not form.has_planar_positions:
            return {}
        return {"rope_shifts": _by_token([_shift(it.request.images, it.start) for it in step], step, tokens, 0)}
    placed = list(zip(accumulate([chunk.num_rows for chunk in step], initial=0), step, strict=False))
    extras: Extras = {}
    rows = [first + offsets for first, chunk in placed for offsets, _ in _embedded(chunk, form.token_id)]
    if sum(map(len, rows)):
        extras["image_rows"] = np.concatenate(rows).astype(np.int32)
    if form.has_planar_positions:
        extras["planar_shifts"] = np.concatenate([_planar_shifts(chunk) for chunk in step], axis=1).ravel()
    if form.is_bidirectional:
        extras["image_ends"] = np.concatenate([_image_ends(chunk) for chunk in step])
    return extras


def _by_token(values: list[int], step: Step, tokens: int, padding: int) -> npt.NDArray[np.int32]:
    counts = [chunk.num_rows for chunk in step]
    return np.array([*values, padding], np.int32).repeat([*counts, tokens - sum(counts)])


def _embedded(chunk: Chunk, token_id: int) -> Iterator[tuple[npt.NDArray[np.intp], Tensor]]:
    """For each of its images: the chunk's rows that take embeddings, and those embeddings."""
    for image, embeddings in chunk.images:
        assert isinstance(embeddings, Tensor)
        offsets = np.flatnonzero(np.array(chunk.request.prompt[image.start : image.end]) == token_id)
        offsets += image.start - chunk.start
        first, end = offsets.searchsorted([0, chunk.num_rows]).tolist()
        yield offsets[first:end], embeddings[first:end]


def _shift(images: tuple[Image, ...], position: int) -> int:
    """An image takes up only as many positions as its longer side has tokens, so the text after it moves back."""
    return sum([max(it.grid) - it.end + it.start for it in images if it.end <= position])


def _planar_shifts(chunk: Chunk) -> npt.NDArray[np.int32]:
    """[3, rows]. An image's tokens have its first one's position, plus their row and their column."""
    shifts = np.full((3, chunk.num_rows), _shift(chunk.request.images, chunk.start), np.int32)
    for image, _ in chunk.images:
        first, end = max(image.start, chunk.start), min(image.end, chunk.end)
        index = np.arange(first, end) - image.start
        within = np.stack([np.zeros_like(index), *np.divmod(index, image.grid[1])]) - index
        shifts[:, first - chunk.start : end - chunk.start] += within.astype(np.int32)
        shifts[:, end - chunk.start :] += max(image.grid) - image.num_tokens
    return shifts


def _image_ends(chunk: Chunk) -> npt.NDArray[np.int32]:
    """For each row, the last position of its image. 0 for text."""
    last = np.zeros(chunk.num_rows, np.int32)
    for image, _ in chunk.images:
        assert image.end <= chunk.end
        last[max(0, image.start - chunk.start) : image.end - chunk.start] = image.end - 1
    return last
