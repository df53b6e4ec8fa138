"""Gives vLLM a prompt's images at the positions that the frontend has laid out.

vLLM's processor sees each picture alone, and never the prompt, which it would expand a second time.
"""

import asyncio
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, NamedTuple

from vllm.multimodal.cache.base import MultiModalCache
from vllm.multimodal.inputs import PlaceholderRange
from vllm.utils.cache import LRUCache

from kvrelay.core.images.files import read_image
from kvrelay.core.protocol.wire import Image
from kvrelay.workers.vllm.child.translation import embedded_span, image_identifier


class _Processed(NamedTuple):
    item: Any  # The tower's input.
    tokens: list[int]  # From the first that takes an embedding to the last.
    is_embed: Any  # A mask over those, or None for all.


class Pictures:
    """vLLM's own cache of these is off. It mirrors one in the engine, which a refused job would not reach."""

    def __init__(self, renderer: Any, cache_gb: float) -> None:
        self._renderer = renderer
        self._cache = LRUCache(int(cache_gb * 2**30), lambda it: MultiModalCache.get_item_size(it.item))
        self._thread = ThreadPoolExecutor(1, "pictures")
        self._turn = asyncio.Lock()

    async def prompt(self, tokens: list[int], images: tuple[Image, ...]) -> dict[str, Any]:
        """The fields that make vLLM's input a multimodal one."""
        items, ranges = [], []
        for number, image in enumerate(images, 1):
            processed = await self._get(image)
            if processed.tokens != tokens[image.start : image.end]:
                raise ValueError(
                    f"its processor gives image {number} other tokens ({len(processed.tokens)}) than the prompt has "
                    f"for it ({image.num_tokens})."
                )
            items.append(processed.item)
            ranges.append(PlaceholderRange(image.start, image.num_tokens, processed.is_embed))
        fields = {"mm_kwargs": items, "mm_placeholders": ranges, "mm_hashes": list(map(image_identifier, images))}
        return {"type": "multimodal"} | {name: {"image": values} for name, values in fields.items()}

    async def _get(self, image: Image) -> _Processed:
        processed: _Processed | None = self._cache.get(image.digest)
        if processed:
            return processed
        async with self._turn:  # The choices of a request come together, with the same pictures.
            if (processed := self._cache.get(image.digest)) is None:
                processed = await asyncio.wrap_future(self._thread.submit(self._process, image))
                with suppress(ValueError):  # It is larger than the cache.
                    self._cache[image.digest] = processed
        return processed

    def _process(self, image: Image) -> _Processed:
        alone = {
            "prompt": self._renderer.get_mm_processor().dummy_inputs.get_dummy_text({"image": 1}),
            "multi_modal_data": {"image": [read_image(image.data, sys.maxsize)]},  # The frontend has bounded it.
            "multi_modal_uuids": {"image": [image_identifier(image)]},  # Or vLLM would hash the pixels.
        }
        (made,) = self._renderer.render_cmpl([alone])
        (item,), (place,) = made["mm_kwargs"]["image"], made["mm_placeholders"]["image"]
        tokens = made["prompt_token_ids"][place.offset : place.offset + place.length]
        if place.is_embed is None:
            return _Processed(item, tokens, None)
        span = embedded_span(place.is_embed.tolist())
        return _Processed(item, tokens[span], place.is_embed[span].clone())
