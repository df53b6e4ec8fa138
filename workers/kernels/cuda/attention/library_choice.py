"""Measures each library's attention beside ours at start-up, and then chooses one, or none, for each prompt."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from kvrelay.workers.kernels.checked import compare
from kvrelay.workers.kernels.cuda.attention import libraries
from kvrelay.workers.kernels.cuda.attention.libraries import LENGTH_STEP, Library
from kvrelay.workers.kernels.specs import AttentionSpec
from kvrelay.workers.tensors.batch import Batch, Span, lay_out

logger = logging.getLogger(__name__)

_WORTH_IT = 1.05  # A smaller gain is within the noise of a short measurement.
_LONGEST = 16 * LENGTH_STEP  # Each measured length adds to the start-up.
_STEPS_OF_KEYS = 4  # The copy of a prompt's KV has room for this many steps' tokens.

Ours = Callable[[Tensor, Tensor, int, Batch, AttentionSpec], Tensor]


@dataclass(frozen=True, slots=True)
class LibraryChoice:
    """It holds for one group's pool, one count of heads and one scale, with no window, soft cap or sinks."""

    layout: tuple[int, ...]  # The pool's, as `_layout` gives it.
    heads: int
    scale: float
    speedups: dict[Library, dict[int, float]]  # Our time over the library's, by the length of an uncached prompt.
    room: Tensor  # [2, keys, kv_heads, dim]

    def choose(self, batch: Batch, pool: Tensor, heads: int, spec: AttentionSpec) -> dict[int, Library]:
        """By the index of the span. The libraries are causal, so they get no step whose images see themselves."""
        if batch.last_seen is not None:
            return {}
        if not spec.is_plain or (_layout(pool), heads, spec.scale) != (self.layout, self.heads, self.scale):
            return {}
        chosen = {}
        for index, span in enumerate(batch.spans):
            if span.num_rows > LENGTH_STEP // 2:
                best = max(self.speedups, key=partial(self._speedup, span))
                if self._speedup(span, best) > _WORTH_IT:
                    chosen[index] = best
        return chosen

    def _speedup(self, span: Span, library: Library) -> float:
        measured, length = self.speedups[library], library.padded(span.seq_len)
        if length > self.room.shape[1]:
            return 0.0
        if library.fixed_shapes:  # It also computes rows for the cached tokens and the padding.
            useful = span.seq_len**2 - (span.seq_len - span.num_rows) ** 2
            return measured.get(length, 0.0) * useful / length**2
        return measured[min(measured, key=lambda at: abs(at - span.num_rows))]


def measure(
    ours: Ours, like: Tensor, heads: int, spec: AttentionSpec, max_step_tokens: int, max_model_len: int
) -> LibraryChoice | None:
    """None if no library is both right and faster. `like` is a pool of any length, which is left alone."""
    longest = min(max_step_tokens, max_model_len, _LONGEST) // LENGTH_STEP * LENGTH_STEP
    _, kv_heads, _, vectors, block_size, dim = like.shape
    if not longest or not spec.is_plain or like.itemsize != 2 or vectors != 2:  # They take neither FP8 nor a latent.
        return None
    try:
        # With the same gaps between its blocks, so that the kernels compiled here are those that steps use.
        pool = like.new_empty_strided((-(-longest // block_size), *like.shape[1:]), like.stride())
        query, room = like.new_empty(longest, heads, dim), like.new_empty(2, longest, kv_heads, dim)
    except torch.OutOfMemoryError:
        return None
    generator = torch.Generator(like.device).manual_seed(0)
    cache = pool[:, :, 0]
    for tensor in cache, query:
        tensor.normal_(generator=generator)
    blocks = list(reversed(range(len(pool))))

    def speedup(library: Library, context: int, length: int) -> float:
        """On a step full of such prompts, as ours takes them in one launch."""
        batch = lay_out([(context, length, blocks)] * (longest // length), block_size, like.device)
        rows = query[: len(batch.positions)]

        def theirs() -> Tensor:
            out = torch.empty_like(rows)
            for span in batch.spans:
                out[span.rows] = libraries.attend_span(library, rows, cache, batch.block_ids, span, spec.scale, room)
            return out

        compare(library.name, theirs(), ours(rows, pool, 0, batch, spec))
        return _seconds(partial(ours, rows, pool, 0, batch, spec)) / _seconds(theirs)

    speedups = {}
    for library in libraries.installed():
        try:
            speedup(library, LENGTH_STEP // 3, LENGTH_STEP - 7)  # For its check of a cached prefix and a ragged end.
            if speedup(library, 0, longest) > _WORTH_IT:
                speedups[library] = {at: speedup(library, 0, at) for at in range(LENGTH_STEP, longest + 1, LENGTH_STEP)}
                ratio = speedups[library][longest]
                logger.info("%s attends to %d tokens at %.2f times our speed.", library.name, longest, ratio)
        except Exception as error:  # Each library has its own ways to refuse a card or a shape.
            logger.info("%s is not used for attention: %s", library.name, error)
    if not speedups:
        return None
    if not all(library.fixed_shapes for library in speedups):
        room = like.new_empty(2, min(_STEPS_OF_KEYS * longest, max_model_len), kv_heads, dim)
    return LibraryChoice(_layout(like), heads, spec.scale, speedups, room)


def _layout(pool: Tensor) -> tuple[int, ...]:
    return *pool.shape[1:], *pool.stride()


def _seconds(work: Callable[[], object]) -> float:
    """The best of a few runs on the device's clock."""
    events = [torch.cuda.Event(enable_timing=True) for _ in range(5)]
    for event in events:
        work()
        event.record()
    events[-1].synchronize()
    return float(min(map(torch.cuda.Event.elapsed_time, events, events[1:])) / 1000)
