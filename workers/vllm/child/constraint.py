"""Our grammars and token masks, in the shape of vLLM's `StructuredOutputGrammar`.

vLLM's own backends cannot match a special token as text, nor take a grammar up in the middle of a reply.
"""

from concurrent.futures import Executor, Future
from typing import Any

import numpy as np
import numpy.typing as npt

from kvrelay.core.protocol.wire import Request
from kvrelay.workers.engine.step import STOP, Finish
from kvrelay.workers.sampling.allowed_tokens import allowed_tokens
from kvrelay.workers.sampling.grammar_matcher import LLGuidanceMatcher

_SLOW_MASK_S = 0.005
_Mask = npt.NDArray[np.uint8] | Finish | None


class Constraint:
    """vLLM also gives it draft tokens, and then rolls those back."""

    def __init__(self, request: Request, matcher: LLGuidanceMatcher | Finish | None) -> None:
        """The matcher has taken `request.output`. A `Finish` is why it could not."""
        self._request = request
        self._matcher = matcher if isinstance(matcher, LLGuidanceMatcher) else None
        self._failure = matcher if isinstance(matcher, Finish) else None
        self._taken: list[bool] = []  # For each token: whether the matcher has it too.
        self._masks: list[_Mask] = []  # For the next token, once that is worked out.
        self._end: tuple[int, Finish] | None = None  # The request ends with that many tokens.
        self._ended_at = 0  # The number of tokens taken when that was found.
        self._reported = 0
        self._background: Future[None] | None = None

    @property
    def is_slow(self) -> bool:
        return self._matcher is not None and self._matcher.seconds > _SLOW_MASK_S

    @property
    def is_busy(self) -> bool:
        return self._background is not None and not self._background.done()

    def prepare_mask(self, threads: Executor) -> None:
        assert self._matcher is not None
        self._background = threads.submit(self._matcher.prepare_mask)

    def judge(self, count: int) -> tuple[int, Finish | None]:
        """Takes the number of tokens that a step gave. Returns how many of them stand, and any finish after those."""
        before, self._reported = self._reported, self._reported + count
        if self._end:
            return self._end[0] - before, self._end[1]
        if len(self._taken) < self._reported:  # Scores that are not finite get past any mask.
            return len(self._taken) - before, Finish("error", "vLLM sampled a token that the request does not allow.")
        return count, None

    def fill_bitmask(self, bitmask: Any, row: int) -> None:
        target = bitmask[row].numpy().view(np.uint8)
        if isinstance(mask := None if self._end else self._next_mask(), np.ndarray):
            target[: len(mask)], target[len(mask) :] = mask, 0
        else:  # If no token may come, vLLM must still sample one, which `judge` drops.
            target[:] = 0xFF

    def accept_tokens(self, request_id: str, tokens: list[int]) -> bool:
        return all(map(self._take, tokens))

    def validate_tokens(self, tokens: list[int]) -> list[int]:
        count = next((index for index, token in enumerate(tokens) if not self._take(token)), len(tokens))
        self.rollback(count)
        return tokens[:count]

    def rollback(self, count: int) -> None:
        if not count:
            return
        if self._matcher and (matched := sum(self._taken[-count:])):
            self._matcher.roll_back(matched)
        del self._taken[-count:], self._masks[:]
        if len(self._taken) < self._ended_at:
            self._end, self._ended_at = None, 0

    def is_terminated(self) -> bool:
        return False

    def _next_mask(self) -> _Mask:
        if not self._masks:
            request, matcher = self._request, self._matcher
            if matcher:
                matcher.prepare_mask()  # This also waits for one in the background.
            finish = self._failure or (STOP if matcher and matcher.complete else None)
            self._masks = [finish or allowed_tokens(request.params, len(request.output) + len(self._taken), matcher)]
        return self._masks[0]

    def _take(self, token: int) -> bool:
        matcher, count, is_matched, end = self._matcher, len(self._taken), False, None
        if self._end is None:
            if isinstance(mask := self._next_mask(), Finish):
                end = count, mask
            elif mask is not None and not (0 <= token >> 3 < len(mask) and mask[token >> 3] >> (token & 7) & 1):
                return False
            elif token in self._request.params.stop_token_ids:
                end = count + 1, STOP
            elif matcher:
                is_matched = True
                if failure := matcher.advance(token):
                    end = count, failure
                elif matcher.complete:
                    end = count + 1, STOP
        self._taken.append(is_matched)
        self._masks.clear()
        if end:
            self._end, self._ended_at = end, count + 1
        return True
