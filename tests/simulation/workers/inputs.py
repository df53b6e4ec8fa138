"""Adapters and images in the simulation: what a seed draws, and the checks on each step."""

from dataclasses import dataclass

from kvrelay.core.protocol import wire
from kvrelay.workers.engine.cache.image_cache import ImageCache
from kvrelay.workers.engine.step import Finish
from tests.simulation.world import ViolationError

BROKEN_ADAPTER, BROKEN_IMAGE = "broken", b"broken"
NOT_LOADED = Finish("error", "The adapter '' could not be loaded. The server's log has the cause.")
NOT_ENCODED = Finish("error", "An image could not be encoded.")


@dataclass(frozen=True, slots=True)
class Inputs:
    slots: int
    adapters: int
    cache_tokens: int
    most_tokens: int  # Of an image.
    is_whole: bool
    seconds: float  # The longest that a load or an encoding takes.

    @classmethod
    def drawn(cls, rng, config, groups):
        prompt_tokens = max(1, config.max_num_batched_tokens - config.max_num_seqs + 1)
        is_whole = not groups.state_blocks and prompt_tokens > 1 and rng.random() < 0.6
        most = min(prompt_tokens if is_whole else 9, rng.choice([3, 9]))
        sizes = rng.choice([1, 1, 2, 3]), rng.choice([0, 2, 5]), rng.choice([1, 8, 64])
        return cls(*sizes, most, is_whole, rng.choice([0.001, 0.02, 0.1]))

    def image_cache(self):
        return ImageCache(self.cache_tokens, self.most_tokens * self.is_whole)

    def give(self, rng, requests):
        """Images come at a few fixed places, so that prompts with the same tokens share some and differ in others."""
        first = requests[0]
        may_fail = first.params.grammar is None
        adapter, images = None, []
        if number := rng.randint(0, self.adapters):
            adapter = wire.Adapter("", BROKEN_ADAPTER if may_fail and rng.random() < 0.04 else f"a{number}")
        for start in range(1, len(first.prompt), self.most_tokens + 1) if not first.params.score_prompt else ():
            picture = rng.choice([None, 0, 0, 0, 1, 2])
            if picture is not None and (end := start + self.most_tokens - picture // 2) < len(first.prompt):
                is_broken = may_fail and adapter is None and rng.random() < 0.02
                images.append(wire.Image(BROKEN_IMAGE if is_broken else b"%d" % picture, start, end))
        for request in requests:
            request.adapter, request.images = adapter, tuple(images)


def failure_of(request, is_vllm):
    if request.adapter and request.adapter.digest == BROKEN_ADAPTER:
        return NOT_LOADED
    if any(it.digest == BROKEN_IMAGE for it in request.images):
        return Finish("error", "vLLM refuses the request: no") if is_vllm else NOT_ENCODED
    return None


def check_step(scheduler, step, inputs, counts):
    if scheduler.images.status().used_tokens >= inputs.cache_tokens + inputs.most_tokens:
        raise ViolationError("the cache of embeddings is beyond its bound")
    for chunk in step:
        for image in chunk.request.images:
            if image.start < chunk.end < image.end:
                if inputs.is_whole:
                    raise ViolationError(f"a chunk of {chunk.request.key} ends inside an image")
                counts["images: a chunk ends inside one"] += 1
            counts["images: a chunk begins inside one that is whole"] += inputs.is_whole and (
                image.start < chunk.start < image.end
            )
    counts["adapters: several in a step"] += len({it.adapter_slot for it in step if it.request.adapter}) > 1
    counts["adapters: a slot is closed"] += scheduler.adapters._closed is not None
    counts["images: embeddings from the cache"] += scheduler.images.status().hits > 0
    counts["steps while a request waits for its inputs"] += any(
        it.ready_until <= it.num_scheduled for it in scheduler.running
    )
