"""Chooses a step's tokens from its logits, and leaves their ids on the device for the next step.

The noise of a draw depends only on (seed, position, token id), so a request gets the same tokens on any worker and
in any batch.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from hashlib import blake2b

import numpy as np
import torch
from torch import Tensor

from kvrelay.core.protocol.wire import SamplingParams, Token
from kvrelay.workers.engine.step import NOT_FINITE, Chunk, Finish, Histories, SamplerOutput
from kvrelay.workers.kernels.reference import Kernels
from kvrelay.workers.sampling import logits_processors
from kvrelay.workers.sampling.logits_processors import RowHistory
from kvrelay.workers.sampling.logprobs import Logprobs
from kvrelay.workers.sampling.verification import Verification
from kvrelay.workers.tensors.batch import copy_to, to_device, to_host

_NO_KEYS = bytes(8)  # A greedy row needs none.


def settings_of(params: SamplingParams) -> tuple[float, float, float, float]:
    """As `Kernels.sample` takes them."""
    return params.temperature, params.top_k, params.top_p, math.log(params.min_p) if params.min_p else -math.inf


def noise_key(params: SamplingParams, position: int) -> bytes:
    return blake2b(f"{params.seed},{position}".encode(), digest_size=8).digest() if params.temperature else _NO_KEYS


@dataclass(frozen=True, slots=True)
class Sampled:
    """Results that may still be on their way from the device. `finishes` and `reported` hold indices of `ids`."""

    ids: Tensor  # -1 where the scores were not finite.
    finishes: dict[int, Finish]  # Where a grammar allows no token.
    reported: list[int]  # Those that asked for log probabilities.
    logprobs: Logprobs | None
    verified: tuple[Verification, Tensor] | None = None  # With each chunk's last row that counts.

    def outcomes(self) -> list[SamplerOutput]:
        tokens = list(map(Token, self.ids.tolist()))
        for index, token in zip(self.reported, self.logprobs.tokens() if self.logprobs else (), strict=True):
            tokens[index] = token
        outcomes = [SamplerOutput((token,)) if token.id >= 0 else SamplerOutput(finish=NOT_FINITE) for token in tokens]
        for index, finish in self.finishes.items():
            outcomes[index] = SamplerOutput(finish=finish)
        return self.verified[0].join(outcomes, self.verified[1].tolist()) if self.verified else outcomes


class Sampler:
    def __init__(self, kernels: Kernels, next_ids: Tensor) -> None:
        """`next_ids` is where the next step looks for the chosen ids. It has an entry for each row of logits."""
        rows = len(next_ids)
        self._kernels = kernels
        self._next_ids = next_ids
        self._ids = torch.zeros_like(next_ids)
        # By row, as `Kernels.sample` takes them. A row's are written when a new request takes it.
        self._params: list[SamplingParams | None] = [None] * rows
        self._row_settings = np.zeros((rows, 4), np.float32)
        # A step's settings and then its keys, in the order of its chunks.
        self._buffer = next_ids.new_zeros(6 * rows)
        self._settings = self._buffer[: 4 * rows].view(torch.float32).view(rows, 4)
        self._keys = self._buffer[4 * rows :].view(rows, 2)

    def sample(
        self, logits: Tensor, chunks: Sequence[Chunk], histories: Histories, graph: Callable[[int], None] | None = None
    ) -> Sampled:
        """`logits` has a row for each chunk. `graph` replays `draw` on them. Nothing here waits for the device."""
        by_index = {
            index: RowHistory(it.matcher, it.seen, it.generated)
            for index, chunk in enumerate(chunks if histories else ())
            if (it := histories.get(chunk.row))
        }
        return self._sample(logits, chunks, by_index, graph)

    def verify(
        self,
        logits: Tensor,
        chunks: Sequence[Chunk],
        histories: Histories,
        inputs: Tensor,
        rejected: Tensor,
        graph: Callable[[int], None] | None = None,
    ) -> Sampled:
        """Likewise, with a row for each of the step's `inputs`. Writes each chunk's count of `rejected` drafts."""
        verification = Verification(chunks, histories)
        sampled = self._sample(logits, verification.rows, verification.histories, graph)
        kept, counts = verification.last_kept(self._ids[: len(logits)], inputs)
        self._next_ids[: len(chunks)].copy_(self._next_ids.index_select(0, kept))
        rejected[: len(chunks)].copy_(counts)
        return replace(sampled, verified=(verification, to_host(kept)))

    def draw(self, scores: Tensor) -> None:
        """The part that a CUDA graph can hold. Rows beyond the step's are drawn greedily, and never read."""
        rows = len(scores)
        ids = self._ids[:rows].copy_(self._kernels.sample(scores, self._settings[:rows], self._keys[:rows]))
        # The next step may already be launched when a row turns out to have no token, and must not read out of bounds.
        torch.clamp(ids, min=0, out=self._next_ids[:rows])

    def _sample(
        self,
        logits: Tensor,
        chunks: Sequence[Chunk],
        histories: Mapping[int, RowHistory],
        graph: Callable[[int], None] | None,
    ) -> Sampled:
        self._load(chunks)
        scores = logits_processors.adjust(logits, chunks, histories)
        scores, finishes = logits_processors.constrain(scores, chunks, histories)
        if graph and scores is logits:
            graph(len(chunks))
        else:
            self.draw(scores)
        ids, logprobs = self._ids[: len(chunks)], None
        if reported := [index for index, chunk in enumerate(chunks) if chunk.request.params.logprobs is not None]:
            rows = to_device(np.array(reported), logits.device)
            counts = [chunks[index].request.params.logprobs or 0 for index in reported]
            logprobs = Logprobs(logits.index_select(0, rows), ids.index_select(0, rows), counts)
        return Sampled(to_host(ids), finishes, reported, logprobs)

    def _load(self, chunks: Sequence[Chunk]) -> None:
        keys = []
        for chunk in chunks:
            if (p := chunk.request.params) is not self._params[chunk.row]:
                self._params[chunk.row] = p
                self._row_settings[chunk.row] = settings_of(p)
            keys.append(noise_key(p, chunk.end))
        data, keys_at = np.zeros(len(self._buffer), np.int32), self._row_settings.size
        data[: 4 * len(chunks)] = self._row_settings[[chunk.row for chunk in chunks]].view(np.int32).ravel()
        data[keys_at : keys_at + 2 * len(chunks)] = np.frombuffer(b"".join(keys), "<i4")
        copy_to(self._buffer, data)
