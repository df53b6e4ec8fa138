"""A real worker's timings, as a replay's timing model, and their file. Later releases must open every version."""

from bisect import bisect_left
from itertools import pairwise
from typing import Annotated

import msgspec

from kvrelay.benchmarks.records.saved import SavedFormat
from kvrelay.benchmarks.replay.settings import MAX_TOKEN_BYTES
from kvrelay.workers.engine.cache.groups import FULL, LayerGroups, Window
from kvrelay.workers.engine.step import Step

_Count = Annotated[int, msgspec.Meta(ge=1)]
_Seconds = Annotated[float, msgspec.Meta(ge=0)]
Curve = Annotated[list[tuple[_Count, _Seconds]], msgspec.Meta(min_length=1)]


class Profile(msgspec.Struct, frozen=True):
    model: str
    device: str
    dtype: str
    # The worker's limits, which are a replay's defaults.
    pool_tokens: _Count
    max_num_seqs: _Count
    max_num_batched_tokens: _Count
    # A step's seconds, by its size.
    prefill_s: Curve  # One prompt, from its start.
    decode_s: Curve  # Streams with short contexts.
    # What attention adds for earlier tokens.
    decode_context_s: _Seconds  # For each context token of a stream.
    prefill_context_s: _Seconds  # For each pair of a context token and a prompt token in the step.
    transfer_s: _Seconds  # For a token's share of a block.
    # Since version 2, how the model's layers use the pool.
    windows: Annotated[tuple[Window, ...], msgspec.Meta(min_length=1)] = (FULL,)
    state_tokens: Annotated[int, msgspec.Meta(ge=0)] = 0  # One recurrent state takes as much of the pool as these.
    attention_share: Annotated[float, msgspec.Meta(gt=0, le=2**20)] = 1  # As `LayerGroups.blocks_for` takes it.
    # Since version 3, a token's KV in all the attention layers.
    token_bytes: Annotated[int, msgspec.Meta(ge=1, le=MAX_TOKEN_BYTES)] | None = None

    def __post_init__(self) -> None:
        if any(a[0] >= b[0] for curve in (self.prefill_s, self.decode_s) for a, b in pairwise(curve)):
            raise ValueError("the sizes in a curve must rise")
        if any(window.size < window.is_chunked for window in self.windows):
            raise ValueError("a window's size must be 0 or more, and a chunk's 1 or more")

    def layer_groups(self, block_size: int) -> LayerGroups:
        return LayerGroups(self.windows, -(-self.state_tokens // block_size))

    def pool_blocks(self, kv_blocks: int | None, block_size: int, step_tokens: int) -> int:
        """What a worker would have with that `--kv-blocks`, or else what the profiled one had."""
        if kv_blocks is None:
            return max(1, self.pool_tokens // block_size)
        return self.layer_groups(block_size).blocks_for(kv_blocks, self.attention_share, block_size, step_tokens)

    def step_seconds(self, step: Step) -> float:
        contexts = [chunk.start for chunk in step if chunk.end - chunk.start == 1]
        prompts = [chunk for chunk in step if chunk.end - chunk.start > 1]
        # Streams and prompts share one pass over the weights, so prompts add only their part of the curve.
        tokens = len(contexts) + sum(chunk.end - chunk.start for chunk in prompts)
        seconds = _at(self.prefill_s, tokens)
        if contexts:
            seconds = _at(self.decode_s, len(contexts)) + max(0, seconds - _at(self.prefill_s, len(contexts)))
        pairs = sum(chunk.start * (chunk.end - chunk.start) for chunk in prompts)
        return seconds + sum(contexts) * self.decode_context_s + pairs * self.prefill_context_s

    def transfer_seconds(self, tokens: int) -> float:
        return tokens * self.transfer_s


_FILE = SavedFormat(Profile, "kvrelay-profile", version=3, description="a profile that `kvrelay profile` saved")
encode_profile, read_profile = _FILE.encode, _FILE.read


def _at(curve: Curve, size: int) -> float:
    """Linear between its points, flat below them, and in proportion above."""
    index = bisect_left(curve, (size,))
    if index == 0:
        return curve[0][1]
    low, low_s = curve[index - 1]
    if index == len(curve):
        return low_s * size / low
    high, high_s = curve[index]
    return low_s + (high_s - low_s) * (size - low) / (high - low)
