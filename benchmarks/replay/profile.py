"""A real worker's timings, as a replay's timing model, and their file. Later releases must open every version."""

import json
from bisect import bisect_left
from itertools import pairwise
from pathlib import Path
from typing import Annotated

import msgspec

from kvrelay.core.errors import StartupError
from kvrelay.workers.sequence import Step

FORMAT = "kvrelay-profile"
VERSION = 1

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
    decode_context_s: _Seconds  # For each one of a stream.
    prefill_context_s: _Seconds  # For each pair of one and a prompt token in the step.
    transfer_s: _Seconds  # For a token's KV.

    def __post_init__(self) -> None:
        if any(a[0] >= b[0] for curve in (self.prefill_s, self.decode_s) for a, b in pairwise(curve)):
            raise ValueError("the sizes in a curve must rise")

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


def encode_profile(profile: Profile) -> bytes:
    return msgspec.json.encode({"format": FORMAT, "version": VERSION} | msgspec.to_builtins(profile)) + b"\n"


def read_profile(path: Path) -> Profile:
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise StartupError(f"Cannot read the profile {path}: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise StartupError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(content, dict) or content.get("format") != FORMAT:
        raise StartupError(f"{path} is not a profile that `kvrelay profile` saved.")
    if content.get("version") != VERSION:
        raise StartupError(f"{path} is in version {content.get('version')!r} of the format. This reads {VERSION}.")
    try:
        return msgspec.convert(content, Profile)
    except ValueError as error:
        raise StartupError(f"{path} is damaged: {error}.") from None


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
