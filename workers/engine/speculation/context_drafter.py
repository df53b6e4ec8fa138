"""Drafts from the prompt, the output so far and the prediction: what followed the latest tokens when they last came.

It guesses every token, whether or not a step verifies the guess. So its acceptance is known at no cost to the device,
and is kept by the length of the match, on which it mostly depends.
"""

from bisect import bisect_right
from contextlib import suppress
from itertools import cycle, islice

from kvrelay.workers.engine.sequence import Sequence
from kvrelay.workers.engine.speculation.drafters import Acceptance, Proposal
from kvrelay.workers.engine.speculation.ngram_index import ORDERS, NgramIndex, hashes_at
from kvrelay.workers.engine.step import MOST_DRAFTS, Chunk

# By the length from which it holds: the acceptance that a request begins with.
_PRIORS = {2: 0.3, 3: 0.4, 4: 0.6, 6: 0.8, 9: 0.88, 16: 0.96}
_LONGEST = max(_PRIORS)
_CLASSES = [bisect_right(list(_PRIORS), length) - 1 for length in range(_LONGEST + 1)]
_LONG = 9  # A match of this length is followed with no search for a better one.
# After an edit, a copy mostly goes on near the place where it broke off. One token is then enough to find it again.
_EDIT_TOKENS = 24
_NEAR_BONUS = 2  # Such a match counts as this much longer.
_OUTPUT_ROOM = 4096  # In the index.


class ContextDrafter:
    def __init__(self, sequence: Sequence) -> None:
        request, self._tokens = sequence.request, sequence.tokens
        self._own = NgramIndex(self._tokens, min(sequence.max_length, len(self._tokens) + _OUTPUT_ROOM))
        self._indexes = [self._own]
        self._acceptance = [Acceptance(prior) for prior in _PRIORS.values()]
        self._followed = len(request.prompt) - 1
        self._own.add_later(range(self._followed + 1))
        # The match: `_length` tokens before `_text[_at]` are the sequence's last. A length of 0 is no match.
        self._text, self._at, self._length = self._tokens, 0, 0
        # Where the last long match ended, and the sequence's length then.
        self._broken: tuple[list[int], int, int] | None = None
        if prediction := request.prediction:
            self._indexes.insert(0, NgramIndex(prediction, len(prediction)))
            self._indexes[0].add_later(range(len(prediction)))
            self._text, self._length, self._followed = prediction, _LONG, len(request.prompt)

    @property
    def chance(self) -> float:
        return self._rate(self._length) if self._length else 0.0

    def follow(self, chunk: Chunk, accepted: int, budget: int) -> int:
        length, indexed = len(self._tokens), 0
        if length - self._followed > MOST_DRAFTS + 1:  # It has migrated here, or the batch was too full for drafts.
            self._own.add_later(range(self._followed + 1, length))
            self._followed, self._length = length - 1, 0
        for index in self._indexes:
            indexed += index.work_off(budget - indexed)
        for end in range(self._followed + 1, length + 1):
            self._take(end)
        self._followed = length
        return indexed

    def propose(self, most: int) -> Proposal:
        tokens = self._text[self._at : self._at + most]
        if is_own := self._text is self._tokens:  # A match that runs into the end goes on with its own draft.
            tokens = list(islice(cycle(tokens), most))
        chances = [self._rate(self._length + index) for index in range(len(tokens))]
        return Proposal("context" if is_own else "prediction", chances, tuple(tokens))

    def _rate(self, length: int) -> float:
        return self._acceptance[_CLASSES[min(length, _LONGEST)]].rate

    def _take(self, end: int) -> None:
        """Follows the token before `end`."""
        if length := self._length:
            is_right = self._text[self._at] == self._tokens[end - 1]
            self._acceptance[_CLASSES[min(length, _LONGEST)]].add(is_right)
            if not is_right and length >= _LONG:
                self._broken = self._text, self._at, end
            self._at += 1
            self._length = length + 1 if is_right and self._at < len(self._text) else 0
        hashes = hashes_at(self._tokens, end)
        if self._length < _LONG:
            self._search(end, hashes)
        self._own.add(hashes, end)

    def _search(self, end: int, hashes: list[int]) -> None:
        if self._broken and end - self._broken[2] > _EDIT_TOKENS:
            self._broken = None
        if self._broken:
            text, at, _ = self._broken
            with suppress(ValueError):
                self._consider(text, text.index(self._tokens[end - 1], at, at + _EDIT_TOKENS) + 1, end, _NEAR_BONUS)
        for index in self._indexes:
            for ngram_hash in hashes:
                if at := index.find(ngram_hash):
                    self._consider(index.text, at, end)

    def _consider(self, text: list[int], at: int, end: int, bonus: int = 0) -> None:
        """Takes the match that ends at `at`, if it is longer."""
        tokens, length, most = self._tokens, 0, min(at, end, _LONGEST)
        if at >= (end if text is tokens else len(text)):
            return
        while length < most and text[at - length - 1] == tokens[end - length - 1]:
            length += 1
        if length + bonus > max(self._length, ORDERS[0] - 1):
            self._text, self._at, self._length = text, at, length + bonus
