"""Measures a `Profile` on a real worker, in this process."""

import queue
import secrets
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from statistics import median

import torch

from kvrelay.benchmarks.replay.profile import Profile
from kvrelay.core.checkpoints.checkpoint import Checkpoint
from kvrelay.core.config import TIER_FIELDS, ServeConfig
from kvrelay.core.errors import StartupError
from kvrelay.core.protocol.wire import SamplingParams
from kvrelay.kvtransfer.handoff import Read
from kvrelay.kvtransfer.open_transport import open_transport
from kvrelay.workers.engine.step import Step
from kvrelay.workers.execution.runner import Runner
from kvrelay.workers.startup.warmup import made_up_sequences
from kvrelay.workers.startup.worker import Worker

_ROUNDS = 5
_CONTEXT_TOKENS = 2048
_CONTEXT_STREAMS = 8
_TRANSFER_BYTES = 64 * 2**20
_LEAST_TOKENS = 64


@torch.inference_mode()
def measure_profile(config: ServeConfig, checkpoint: Checkpoint, say: Callable[[str], None]) -> Profile:
    say("Loading the weights")
    # No timed step uses a tier, and a GPU's default one would pin much of the host's memory.
    config = config.model_copy(update={"disagg": "always", **dict.fromkeys(TIER_FIELDS), "kv_host_blocks": 0})
    # A replay's steps have no drafts, and a draft model would add to a step's time and a token's KV.
    config = config.model_copy(update={"speculative_method": "off", "speculative_model": None})
    worker, secret = Worker(config, checkpoint), secrets.token_bytes(32)
    with ExitStack() as stack:
        stack.callback(worker.close)
        worker.check_room(1)
        worker.load()
        num_blocks, limits = worker.size_pool(1)
        if limits.max_model_len < _LEAST_TOKENS or num_blocks < 2:
            raise StartupError(f"A profile needs two blocks, and room for a request of {_LEAST_TOKENS} tokens.")
        worker.start(num_blocks, "127.0.0.1", secret)

        rank, runner, pool_tokens = worker.rank, worker.runner, num_blocks * config.block_size
        groups = rank.layout.groups

        def most_streams(length: int) -> int:
            """A made-up sequence keeps all of its windows' blocks."""
            return num_blocks // (-(-length // config.block_size) * len(groups.windows) + groups.state_blocks)

        longest = min(
            limits.max_model_len, (num_blocks - groups.state_blocks) // len(groups.windows) * config.block_size
        )
        context = min(_CONTEXT_TOKENS, longest // 2)
        chunk = min(rank.max_step_tokens, context)
        streams = min(_CONTEXT_STREAMS, rank.max_num_seqs, most_streams(context + 1))
        prefills = sorted({chunk, *_sizes(min(rank.max_step_tokens, longest))})
        decodes = sorted({streams, *_sizes(min(rank.max_num_seqs, most_streams(1)))})
        # By streams, start and end.
        shapes = [(1, 0, size) for size in prefills] + [(size, 0, 1) for size in decodes]
        shapes += [(streams, context, context + 1), (1, context, context + chunk)]
        work = {shape: partial(runner.run, _step(runner, *shape)) for shape in shapes}
        transfer, transferred = _transfer(worker, config, secret, stack)

        # Every round times every shape, so that a machine whose speed drifts treats them alike.
        rounds, transfers = [], []
        for index in range(_ROUNDS + 1):
            say(f"Timing round {index} of {_ROUNDS}" if index else "Warming up")
            rounds.append({shape: _time(action) for shape, action in work.items()})
            transfers.append(_time(transfer))
    seconds = {shape: median(times[shape] for times in rounds[1:]) for shape in shapes}
    return Profile(
        config.model_name,
        torch.cuda.get_device_name(rank.device) if worker.device_name == "cuda" else worker.device_name,
        worker.dtype_name,
        pool_tokens,
        rank.max_num_seqs,
        rank.max_step_tokens,
        prefill_s=[(size, seconds[1, 0, size]) for size in prefills],
        decode_s=[(size, seconds[size, 0, 1]) for size in decodes],
        decode_context_s=max(0, seconds[streams, context, context + 1] - seconds[streams, 0, 1]) / streams / context,
        prefill_context_s=max(0, seconds[1, context, context + chunk] - seconds[1, 0, chunk]) / chunk / context,
        transfer_s=median(transfers[1:]) / transferred,
        windows=groups.windows,
        state_tokens=groups.state_blocks * config.block_size,
        attention_share=rank.layout.attention_share,
        token_bytes=round(rank.layout.block_bytes * rank.layout.attention_share / config.block_size),
    )


def _sizes(most: int) -> list[int]:
    return [*(2**power for power in range(most.bit_length())), most]


def _step(runner: Runner, streams: int, start: int, end: int) -> Step:
    sequences = made_up_sequences([end] * streams, runner)
    for sequence in sequences:
        sequence.request.params = SamplingParams(1)
        runner.pool.blocks[list(sequence.blocks)] = 0  # Untouched memory maps to one zero page, which reads too fast.
    return tuple(sequence.chunk(start, end, True) for sequence in sequences)


def _transfer(worker: Worker, config: ServeConfig, secret: bytes, stack: ExitStack) -> tuple[Callable[[], None], int]:
    """A read of the worker's pool by a second transport, and its size in tokens."""
    source, pool = worker.rank.transport, worker.runner.pool.blocks
    assert source is not None
    blocks = list(range(max(1, min(len(pool), _TRANSFER_BYTES // pool[0].nbytes))))
    pool[: len(blocks)] = 0
    reader = open_transport(source.name, torch.zeros_like(pool[: len(blocks)]), "127.0.0.1", secret, 60)
    stack.callback(reader.close)

    def transfer() -> None:
        ended: queue.Queue[str | None] = queue.Queue()
        reader.read(Read(0, source.endpoint, blocks[::-1], blocks), ended.put)
        if error := ended.get():
            raise StartupError(f"The timed transfer failed: {error}.")

    return transfer, len(blocks) * config.block_size


def _time(action: Callable[[], object]) -> float:
    started = time.perf_counter()
    action()
    return time.perf_counter() - started
