"""The warm-up: made-up steps that a worker runs before it serves: to check its kernels, and to measure its memory."""

import random

import numpy as np
import numpy.typing as npt

from kvrelay.core.protocol.wire import Request, SamplingParams
from kvrelay.workers.engine.sequence import Sequence
from kvrelay.workers.engine.step import MAX_SCORED, Step
from kvrelay.workers.execution.inputs import Capacity
from kvrelay.workers.execution.runner import Runner
from kvrelay.workers.kernels.checked import CheckedKernels

# The settings that make the sampler do the most work.
_HEAVIEST = SamplingParams(1, temperature=1, top_p=0.9, min_p=0.01, repetition_penalty=1.1, logprobs=20)
_CHECKED = Capacity(sequences=96, tokens=200, model_len=200)


class _AnyText:
    """A `GrammarMatcher` that allows every token."""

    accepting, complete, seconds = True, False, 0.0

    def __init__(self, vocab_size: int) -> None:
        self._vocab_size = vocab_size

    def mask(self) -> npt.NDArray[np.uint8]:
        return np.full(-(-self._vocab_size // 8), 0xFF, np.uint8)

    def advance(self, token: int) -> None:
        """Nothing is ruled out afterwards either."""


def made_up_sequences(lengths: list[int], runner: Runner, *, overlap: bool = False) -> list[Sequence]:
    """Random tokens in shuffled blocks at the pool's far end, or with `overlap` all in its last block."""
    rng = random.Random(0)
    num_blocks, block_size = len(runner.pool), runner.pool.shape[4]
    counts = [-(-length // block_size) for length in lengths]
    blocks = [num_blocks - 1 - (0 if overlap else index) for index in range(sum(counts))]
    assert min(blocks) >= 0, "the pool is too small"
    rng.shuffle(blocks)
    sequences = []
    for row, (length, count) in enumerate(zip(lengths, counts, strict=True)):
        request = Request("warm-up", rng.choices(range(runner.model.vocab_size), k=length), _HEAVIEST)
        sequences.append(Sequence(request, b"", 0, row=row, blocks=tuple(blocks.pop() for _ in range(count))))
    return sequences


def check_kernels(runner: Runner) -> None:
    """Runs a prefill, a mixed step, and a narrow and a wide decode, with each kernel beside its reference.

    The real pool's last blocks are used, as that is where a 32-bit offset would go wrong.
    """
    length = min(_CHECKED.model_len, runner.capacity.model_len, len(runner.pool) // 2 * runner.pool.shape[4])
    if length >= 8:
        long, short = made_up_sequences([length, length // 2], runner)
        split, end = length // 3, length // 2
        steps: list[Step] = [
            (long.chunk(0, split, False), short.chunk(0, end - 2, False)),
            (short.chunk(end - 2, end - 1, True), long.chunk(split, length - 1, False)),
            (short.chunk(end - 1, end, True), long.chunk(length - 1, length, True)),
            # A slot for each row: rows that shared one could differ in rounding, and either might be stored.
            tuple(long.chunk(at, at + 1, True) for at in range(length)[-_CHECKED.sequences :]),
        ]
    else:
        steps = [(made_up_sequences([1], runner)[0].chunk(0, 1, True),)]
    model, fast = runner.model, runner.model.kernels
    model.kernels = CheckedKernels(fast)
    try:
        checked = Runner(model, runner.pool, _CHECKED, runner.ranks)
        for step in steps:
            checked.run(step)
    finally:
        model.kernels = fast


def run_largest_steps(runner: Runner) -> None:
    """The steps that need the most working memory. Their sequences share one block, so the results are noise."""
    count, most_tokens, model_len = runner.capacity
    for tokens in (most_tokens, count):  # A prefill, then a decode.
        lengths = [min((tokens + index) // count, model_len) for index in range(count)]
        sequences = made_up_sequences(lengths, runner, overlap=True)
        chunks, spare = [], MAX_SCORED
        for sequence, length in zip(sequences, lengths, strict=True):
            sequence.matcher = _AnyText(runner.model.vocab_size)
            chunks.append(sequence.chunk(0, length, True, range(min(length - 1, max(1, spare)))))
            spare -= len(chunks[-1].scored)
        runner.run(tuple(chunks), {sequence.row: sequence.history() for sequence in sequences})
