"""Chooses a step's tokens without a model: from the request's script, or as filler."""

from kvrelay.core.tokenizer import Tokenizer
from kvrelay.core.wire import Token
from kvrelay.workers.guides import MatcherGuide
from kvrelay.workers.sequence import STOP, Choice, Ending, Sequence, Step
from kvrelay.workers.sim.filler import Filler

_QUOTED_TOKENS = 12


class SimRunner:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._vocabulary = tokenizer.vocabulary
        self._filler = Filler(tokenizer)

    def run(self, step: Step) -> list[Choice]:
        for chunk in step:
            if chunk.scored:
                ids = chunk.sequence.tokens[chunk.scored.start + 1 : chunk.scored.stop + 1]
                chunk.scores = tuple(_certain(token, chunk.sequence) for token in ids)
        return [self._choose(chunk.sequence) for chunk in step if chunk.samples]

    def _choose(self, sequence: Sequence) -> Choice:
        params, guide = sequence.request.params, sequence.guide
        assert guide is None or isinstance(guide, MatcherGuide)
        if params.sim_output is not None:
            token = self._scripted(sequence, params.sim_output, guide)
        else:
            token = self._filler.guided(sequence, guide) if guide else self._filler.word(sequence)
        return token if isinstance(token, Ending) else _certain(token, sequence)

    def _scripted(self, sequence: Sequence, script: list[int], guide: MatcherGuide | None) -> int | Ending:
        position = sequence.num_output
        if position >= len(script):
            return sequence.conclude()
        token = script[position]
        if guide is None:
            return token
        # The script is held to the very mask that a model would be.
        mask = guide.mask()
        if isinstance(mask, Ending):
            if mask.error:
                return mask
        elif token >> 3 < len(mask) and mask[token >> 3] >> (token & 7) & 1:
            return token
        if guide.accepting and token in sequence.request.params.stop_token_ids:
            return token
        if guide.accepting and position == len(script) - 1 and token in self._vocabulary.special_ids:
            return STOP  # The script's own stop token, in a request that ignores it.
        before, text = self._text(script[max(0, position - _QUOTED_TOKENS) : position]), self._text([token])
        return Ending("error", f"The grammar forbids {text!r} after {before!r}, at token {position} of sim_output.")

    def _text(self, tokens: list[int]) -> str:
        return b"".join(map(self._vocabulary.bytes_of, tokens)).decode(errors="replace")


def _certain(token: int, sequence: Sequence) -> Token:
    logprobs = sequence.request.params.logprobs
    return Token(token) if logprobs is None else Token(token, 0.0, ((token, 0.0),) if logprobs else ())
