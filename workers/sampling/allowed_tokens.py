"""Joins a request's own token mask with its grammar's."""

import numpy as np
import numpy.typing as npt

from kvrelay.core.protocol.token_masks import allows_other_than
from kvrelay.workers.engine.step import STOP, Chunk, Finish, GrammarMatcher

_NOTHING_LEFT = Finish(
    "error",
    "The output's grammar goes on only with tokens that are suppressed, or are not in allowed_token_ids.",
    is_invalid=True,
)


def chunk_mask(chunk: Chunk) -> bytes:
    """The request's own mask for the token that the chunk samples. Empty if it has none."""
    params = chunk.request.params
    return params.first_token_mask if params.first_token_mask and not chunk.num_output else params.token_mask


def allowed_tokens(chunk: Chunk, matcher: GrammarMatcher | None) -> npt.NDArray[np.uint8] | Finish | None:
    """A bit for each token that the chunk may sample, as in `GrammarMatcher.mask`. None if it may sample any."""
    if not (bits := chunk_mask(chunk)):
        return matcher.mask() if matcher else None
    own = np.frombuffer(bits, np.uint8)
    if matcher is None:
        return own
    if isinstance(mask := matcher.mask(), Finish):
        return mask
    if allows_other_than((both := mask & own).tobytes(), chunk.request.params.stop_token_ids):
        return both
    return STOP if matcher.accepting else _NOTHING_LEFT
