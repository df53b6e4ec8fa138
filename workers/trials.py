"""Made-up steps that a worker runs before it serves: to check its kernels, and to measure its memory."""

import random

from kvrelay.core.wire import Request, SamplingParams
from kvrelay.workers.kernels.checked import CheckedKernels
from kvrelay.workers.runner import Runner
from kvrelay.workers.sequence import Chunk, Sequence, Step

# The settings that make the sampler do the most work.
_HEAVIEST = SamplingParams(1, temperature=1, top_p=0.9, min_p=0.01, repetition_penalty=1.1, logprobs=20)


def made_up_sequences(lengths: list[int], runner: Runner, *, overlap: bool = False) -> list[Sequence]:
    """Random tokens in shuffled blocks at the pool's far end, or with `overlap` all in its last block."""
    rng = random.Random(0)
    num_blocks, block_size = len(runner.pool), runner.pool.shape[4]
    counts = [-(-length // block_size) for length in lengths]
    blocks = [num_blocks - 1 - (0 if overlap else index) for index in range(sum(counts))]
    assert min(blocks) >= 0, "the pool is too small"
    rng.shuffle(blocks)
    sequences = []
    for length, count in zip(lengths, counts, strict=True):
        prompt = rng.choices(range(runner.model.vocab_size), k=length)
        sequences.append(Sequence(Request("trial", prompt, _HEAVIEST), b"", 0))
        sequences[-1].blocks = [blocks.pop() for _ in range(count)]
    return sequences


def check_kernels(runner: Runner, max_num_seqs: int, max_model_len: int) -> None:
    """Runs a prefill, a mixed step, and a narrow and a wide decode, with each kernel beside its reference.

    The real pool's last blocks are used, as that is where a 32-bit offset would go wrong.
    """
    length = min(200, max_model_len, len(runner.pool) // 2 * runner.pool.shape[4])
    if length >= 8:
        long, short = made_up_sequences([length, length // 2], runner)
        cut, end = length // 3, length // 2
        steps = [
            [Chunk(long, 0, cut, False), Chunk(short, 0, end - 2, False)],
            [Chunk(short, end - 2, end - 1, True), Chunk(long, cut, length - 1, False)],
            [Chunk(short, end - 1, end, True), Chunk(long, length - 1, length, True)],
            # A slot for each row: rows that shared one could differ in rounding, and either might be stored.
            [Chunk(long, at, at + 1, True) for at in range(length)[-min(max_num_seqs, 96) :]],
        ]
    else:
        steps = [[Chunk(made_up_sequences([1], runner)[0], 0, 1, True)]]
    model, fast = runner.model, runner.model.kernels
    model.kernels = CheckedKernels(fast)
    try:
        for step in steps:
            Runner(model, runner.pool).run(step)
    finally:
        model.kernels = fast


def largest_step(runner: Runner, max_num_seqs: int, max_step_tokens: int, max_model_len: int) -> Step:
    """The step that needs the most working memory. Its sequences share one block, so its results are noise."""
    count = min(max_num_seqs, max_step_tokens)
    lengths = [min(-(-max_step_tokens // count), max_model_len)] * count
    return [Chunk(s, 0, len(s.tokens), True) for s in made_up_sequences(lengths, runner, overlap=True)]
