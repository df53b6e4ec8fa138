"""The warm-up: made-up steps that a worker runs before it serves: to check its kernels, and to measure its memory."""

import random
from itertools import chain, islice, repeat

import msgspec
import numpy as np
import numpy.typing as npt
import torch

from kvrelay.core.protocol.wire import Image, Request, SamplingParams
from kvrelay.workers.engine.held_blocks import HeldBlocks
from kvrelay.workers.engine.sequence import Sequence
from kvrelay.workers.engine.step import (
    MAX_SCORED,
    MOST_DRAFTS,
    NO_ADAPTER,
    Chunk,
    Draft,
    EncodedImage,
    Step,
    state_table,
)
from kvrelay.workers.execution.inputs import Capacity
from kvrelay.workers.execution.runner import Runner
from kvrelay.workers.kernels.checked import CheckedKernels

# The settings that make the sampler do the most work.
_HEAVIEST = SamplingParams(1, temperature=1, top_p=0.9, min_p=0.01, repetition_penalty=1.1, logprobs=20)
_CHECKED = Capacity(sequences=96, tokens=200, model_len=200, verified_rows=64)
SHARED_BLOCKS = 2  # The pool that `run_largest_steps` needs: a block for all KV, and one for all recurrent state.


class _AnyText:
    """A `GrammarMatcher` that allows every token."""

    accepting, complete, seconds = True, False, 0.0
    forced = ()

    def __init__(self, vocab_size: int) -> None:
        self._vocab_size = vocab_size

    def mask(self) -> npt.NDArray[np.uint8]:
        return np.full(-(-self._vocab_size // 8), 0xFF, np.uint8)

    def advance(self, token: int) -> None:
        """Nothing is ruled out afterwards either."""

    def along(self, drafts: tuple[int, ...]) -> list["_AnyText"]:
        return [self] * len(drafts)


def made_up_sequences(lengths: list[int], runner: Runner, *, overlap: bool = False) -> list[Sequence]:
    """Random tokens in shuffled blocks at the pool's far end, or with `overlap` all in its `SHARED_BLOCKS`."""
    rng, layout, num_blocks = random.Random(0), runner.pool.layout, len(runner.pool)
    windows, state_blocks = layout.groups.windows, layout.groups.state_blocks
    counts = [-(-length // layout.block_size) for length in lengths]
    total = 0 if overlap else sum(counts) * len(windows) + len(lengths) * state_blocks
    assert total <= num_blocks, "the pool is too small"
    blocks = iter(rng.sample(range(num_blocks - total, num_blocks), total))
    kv_blocks, states = (repeat(num_blocks - 1), repeat(0)) if overlap else (blocks, blocks)
    sequences = []
    for row, (length, count) in enumerate(zip(lengths, counts, strict=True)):
        request = Request("warm-up", rng.choices(range(runner.model.vocab_size), k=length), _HEAVIEST)
        tables, state = [tuple(islice(kv_blocks, count)) for _ in windows], tuple(islice(states, state_blocks))
        tables += [state_table(state, state)] if state else []
        held = HeldBlocks(tuple(tables), [0] * len(windows), state=state)
        sequences.append(Sequence(request, b"", 0, row=row, blocks=held))
    return sequences


def with_image(sequence: Sequence, runner: Runner) -> Chunk:
    """Its whole prompt, as one image with random embeddings and a token of text."""
    assert runner.images
    form, count = runner.images.format, len(sequence.tokens) - 1
    sequence.tokens[:count] = sequence.request.prompt[:count] = [form.token_id] * count
    sequence.request.images = (image := Image(b"", 0, count, (1, count)),)
    embeddings = torch.randn(count, form.width, dtype=runner.images.dtype, device=runner.pool.device)
    return sequence.chunk(0, count + 1, True, images=(EncodedImage(image, embeddings),))


def _wide_decode(sequence: Sequence, spare_blocks: int) -> Step:
    """Computes its last tokens again, each as a row. Rows that wrote to one place could differ in rounding."""
    chunks = [sequence.chunk(at, at + 1, True) for at in range(len(sequence.tokens))[-_CHECKED.sequences :]]
    if not (state := sequence.blocks.state):
        return tuple(chunks)
    targets = (tuple(range(first, first + len(state))) for first in range(0, spare_blocks - len(state) + 1, len(state)))
    return tuple(
        msgspec.structs.replace(chunk, row=row, tables=(*chunk.tables[:-1], state_table(state, target)))
        for row, (chunk, target) in enumerate(zip(chunks, targets, strict=False))
    )


def with_drafts(sequence: Sequence, count: int) -> Chunk:
    """A decode that takes the sequence's last tokens as its drafts."""
    start = len(sequence.tokens) - count - 1
    return sequence.decode_chunk(start, Draft(count, tuple(sequence.tokens[start + 1 :])))


def check_kernels(runner: Runner) -> None:
    """Runs a prefill, a mixed step, a narrow and a wide decode, and drafts, with each kernel beside its reference.

    The real pool's last blocks are used, as that is where a 32-bit offset would go wrong.
    """
    layout = runner.pool.layout
    each = (len(runner.pool) // 2 - layout.groups.state_blocks) // len(layout.groups.windows)
    if (length := min(_CHECKED.model_len, runner.capacity.model_len, each * layout.block_size)) >= 8:
        long, short = made_up_sequences([length, length // 2], runner)
        split, end = length // 3, length // 2
        long.adapter_slot = 0 if runner.model.adapters else NO_ADAPTER
        steps: list[Step] = [
            (long.chunk(0, split, False), short.chunk(0, end - 2, False)),
            (short.chunk(end - 2, end - 1, True), long.chunk(split, length - 1, False)),
            (short.chunk(end - 1, end, True), long.chunk(length - 1, length, True)),
            _wide_decode(long, min(chain(long.blocks, short.blocks))),
        ]
        if runner.capacity.verified_rows:
            steps.append((with_drafts(short, 1), with_drafts(long, min(MOST_DRAFTS, length - 1))))
        if runner.images:
            steps.append((long.chunk(length - 1, length, True), with_image(short, runner)))
    else:
        steps = [(made_up_sequences([1], runner)[0].chunk(0, 1, True),)]
    model, fast = runner.model, runner.model.kernels
    model.kernels = CheckedKernels(fast)
    try:
        checked = Runner(model, runner.pool, _CHECKED, runner.ranks, images=runner.images)
        for step in filter(None, steps):
            checked.run(step)
    finally:
        model.kernels = fast


def run_largest_steps(runner: Runner) -> None:
    """The steps that need the most working memory. Their sequences share one block, so the results are noise."""
    count, most_tokens, model_len, verified_rows = runner.capacity
    for tokens in (most_tokens, count):  # A prefill, then a decode.
        lengths = [min((tokens + index) // count, model_len) for index in range(count)]
        sequences = made_up_sequences(lengths, runner, overlap=True)
        chunks, spare = [], MAX_SCORED
        for sequence, length in zip(sequences, lengths, strict=True):
            sequence.matcher = _AnyText(runner.model.vocab_size)
            sequence.adapter_slot = 0 if runner.model.adapters else NO_ADAPTER
            chunks.append(sequence.chunk(0, length, True, range(min(length - 1, max(1, spare)))))
            spare -= len(chunks[-1].scored)
        runner.run(tuple(chunks), {sequence.row: sequence.history() for sequence in sequences})
    if runner.images and (length := min(most_tokens, model_len)) > 1:
        sequences = made_up_sequences([length] * min(count, most_tokens // length), runner, overlap=True)
        runner.run(tuple(with_image(it, runner) for it in sequences), {it.row: it.history() for it in sequences})
    if verified_rows > count:  # A step with drafts then samples more rows than any other.
        length = min(MOST_DRAFTS + 1, model_len, verified_rows)
        sequences = made_up_sequences([length] * min(count, verified_rows // length), runner, overlap=True)
        for sequence in sequences:
            sequence.matcher = _AnyText(runner.model.vocab_size)
        runner.run(tuple(with_drafts(it, length - 1) for it in sequences), {it.row: it.history() for it in sequences})
