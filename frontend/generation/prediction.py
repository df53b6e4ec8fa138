"""A client's prediction of its reply: its tokens, and how many of them a reply turned out to have.

The count comes from the reply alone, and not from the drafts that workers verified, so load and migration leave it
the same.
"""

from collections.abc import Sequence

import numpy as np
import numpy.typing as npt

from kvrelay.core.protocol.membership import Limits
from kvrelay.core.tokenizer import Tokenizer, TooManyTokensError
from kvrelay.frontend.output.dummy_spaces import DummySpaces

_RUN = 4  # Tokens in a row that make a match. Unrelated texts share many shorter runs.
_CHARS_PER_TOKEN = 8  # Text past this many for each token of the context is not even tokenised.
_ALLOWED_CHARS = 2**16  # Whatever the context.
_MIXER = np.uint64(0x9E3779B97F4A7C15)


class Prediction:
    """Making one takes about 15 ms for 100,000 tokens. Any thread may then read it."""

    def __init__(self, ids: list[int]) -> None:
        self.ids = ids
        self._run = max(1, min(_RUN, len(ids)))
        self._hashes, self._starts = _sorted_runs(ids, self._run)

    def count_accepted(self, output: Sequence[int]) -> int:
        """Its tokens that stand in `output`, in runs and in any order. No token of either counts twice.

        The nth occurrence of a run in the output is paired with the nth in the prediction. The time depends on the
        output's length, and hardly on the prediction's.
        """
        if len(output) < self._run or not self.ids:
            return len(output) if list(output) == self.ids[: len(output)] else 0
        hashes, starts = _sorted_runs(output, self._run)
        occurrence = np.arange(len(hashes)) - hashes.searchsorted(hashes)
        partners = self._hashes.searchsorted(hashes) + occurrence
        paired = partners < self._hashes.searchsorted(hashes, "right")
        # A repeated run may be paired with the wrong occurrence, which scatters one side's runs over more tokens.
        return min(_covered(starts[paired], self._run), _covered(self._starts[partners[paired]], self._run))


def encode_prediction(text: str, tokenizer: Tokenizer, spaces: DummySpaces, limits: Limits) -> list[int]:
    """The tokens with which a reply would write it, as far as the context's length. Too long a hint is no error."""
    text = text[: max(_ALLOWED_CHARS, _CHARS_PER_TOKEN * limits.max_model_len)]
    is_unspaced = not spaces.first and tokenizer.adds_space_after("")
    while True:
        try:
            ids = tokenizer.encode_continuation(text) if is_unspaced else tokenizer.encode(text)
        except TooManyTokensError:
            text = text[: len(text) // 2]
        else:
            return [token for token in ids[: limits.max_model_len] if token < limits.vocab_size]


def _sorted_runs(ids: Sequence[int], run: int) -> tuple[npt.NDArray[np.uint64], npt.NDArray[np.intp]]:
    """The hash of each run of that many tokens, in order, and where each starts."""
    tokens, count = np.fromiter(ids, np.uint64, len(ids)), max(0, len(ids) - run + 1)
    hashes = np.zeros(count, np.uint64)
    for offset in range(run):
        hashes = hashes * _MIXER + tokens[offset : offset + count]
    starts = hashes.argsort(kind="stable")
    return hashes[starts], starts


def _covered(starts: npt.NDArray[np.intp], run: int) -> int:
    """The tokens in those runs, which may overlap."""
    return int(np.diff(np.sort(starts), prepend=-run).clip(max=run).sum())
