"""Joins a request's own token mask with its grammar's."""

import numpy as np
import numpy.typing as npt

from kvrelay.core.protocol.token_masks import allows_other_than
from kvrelay.core.protocol.wire import SamplingParams
from kvrelay.workers.engine.step import STOP, Chunk, Finish, GrammarState

_NOTHING_LEFT = Finish(
    "error",
    "The output's grammar goes on only with tokens that are suppressed, or are not in allowed_token_ids.",
    is_invalid=True,
)


def chunk_mask(chunk: Chunk) -> bytes:
    """The request's own mask for the token that the chunk samples. Empty if it has none."""
    return _own_mask(chunk.request.params, chunk.num_output)


def allowed_tokens(
    params: SamplingParams, num_output: int, matcher: GrammarState | None
) -> npt.NDArray[np.uint8] | Finish | None:
    """A bit for each token that may follow that much output, as in `GrammarState.mask`. None if any may."""
    if not (bits := _own_mask(params, num_output)):
        return matcher.mask() if matcher else None
    own = np.frombuffer(bits, np.uint8)
    if matcher is None:
        return own
    if isinstance(mask := matcher.mask(), Finish):
        return mask
    if allows_other_than((both := mask & own).tobytes(), params.stop_token_ids):
        return both
    return STOP if matcher.accepting else _NOTHING_LEFT


def _own_mask(params: SamplingParams, num_output: int) -> bytes:
    return params.first_token_mask if params.first_token_mask and not num_output else params.token_mask
