"""Runs steps without a model. Tokens come from the request's script (`sim_output`), or are filler."""

import time
from collections.abc import Callable
from typing import NamedTuple

from msgspec.structs import replace

from kvrelay.core.protocol.token_masks import allows
from kvrelay.core.protocol.wire import Token
from kvrelay.core.tokenizer import Tokenizer
from kvrelay.workers.engine.sequence import Sequence
from kvrelay.workers.engine.step import STOP, Chunk, Finish, GrammarMatcher, Histories, SamplerOutput, Step, StepResult
from kvrelay.workers.sampling.allowed_tokens import chunk_mask
from kvrelay.workers.sampling.grammar_matcher import LLGuidanceMatcher
from kvrelay.workers.sim.filler import MAX_EXIT_BYTES, Filler

_QUOTED_TOKENS = 12


class ScriptedSequence(Sequence):
    """A sequence that ends where its request's script does."""

    __slots__ = ()

    def natural_finish(self) -> Finish | None:
        if (script := self.request.params.sim_output) is None:
            return super().natural_finish()
        # A script goes on past a complete grammar, so that the extra text is refused and not dropped.
        return _end_of_script(self.matcher) if self.num_output >= len(script) else None


class SimulatedStep(NamedTuple):
    result: StepResult
    ends_at: float

    def wait(self) -> StepResult:
        if (left := self.ends_at - time.monotonic()) > 0:
            time.sleep(left)
        return self.result


class SimRunner:
    """A `StepRunner`. Like a GPU, its device begins a step when it is launched or when the one before ends."""

    def __init__(self, tokenizer: Tokenizer, step_seconds: Callable[[Step], float]) -> None:
        self._vocabulary = tokenizer.vocabulary
        self._filler = Filler(tokenizer)
        self._step_seconds = step_seconds
        self._seconds = self._busy_until = 0.0

    def forward(self, step: Step) -> None:
        self._seconds = self._step_seconds(step)
        self._busy_until = max(self._busy_until, time.monotonic()) + self._seconds

    def sample(self, step: Step, histories: Histories) -> SimulatedStep:
        outcomes = tuple(self._outcome(chunk, histories) for chunk in step)
        return SimulatedStep(StepResult(outcomes, self._seconds), self._busy_until)

    def _outcome(self, chunk: Chunk, histories: Histories) -> SamplerOutput:
        scores = tuple(_certain(chunk.request.prompt[at + 1], chunk) for at in chunk.scored) if chunk.scored else ()
        if not chunk.samples:
            return SamplerOutput(scores=scores)
        matcher = histories[chunk.row].matcher if chunk.row in histories else None
        assert matcher is None or isinstance(matcher, LLGuidanceMatcher)
        if matcher and matcher.forced_text:
            matcher.prepare_mask()  # It finds the forced text, for later drafts.
        if matcher and chunk.drafts:  # The engine advances its own, by the tokens that it takes.
            taken, matcher = matcher.tokens, matcher.fork()
            matcher.tokens = taken[-MAX_EXIT_BYTES:]
        tokens: list[Token] = []
        for draft in (*chunk.drafts, None):
            if isinstance(token := self._next(chunk, matcher), Finish):
                return SamplerOutput(tuple(tokens), token, scores)
            tokens.append(_certain(token, chunk))
            if token != draft or token in chunk.request.params.stop_token_ids:
                break
            if matcher and (matcher.advance(token) or matcher.complete):
                break
            chunk = replace(chunk, start=chunk.start + 1, end=chunk.end + 1)
        return SamplerOutput(tuple(tokens), scores=scores)

    def _next(self, chunk: Chunk, matcher: LLGuidanceMatcher | None) -> int | Finish:
        if (script := chunk.request.params.sim_output) is not None:
            return self._scripted(chunk, script, matcher)
        return self._filler.constrained(chunk, matcher) if matcher else self._filler.word(chunk)

    def _scripted(self, chunk: Chunk, script: list[int], matcher: LLGuidanceMatcher | None) -> int | Finish:
        position = chunk.num_output
        if position >= len(script):
            return _end_of_script(matcher)
        token = script[position]
        # The script is held to the very mask that a model would be.
        if (own := chunk_mask(chunk)) and not allows(own, token):
            return Finish("error", f"Token {position} of sim_output is suppressed, or is not in allowed_token_ids.")
        if matcher is None:
            return token
        mask = matcher.mask()
        if isinstance(mask, Finish):
            if mask.error:
                return mask
        elif allows(mask.tobytes(), token):
            return token
        if matcher.accepting and token in chunk.request.params.stop_token_ids:
            return token
        if matcher.accepting and position == len(script) - 1 and token in self._vocabulary.special_ids:
            return STOP  # The script's own stop token, in a request that ignores it.
        before, text = self._text(script[max(0, position - _QUOTED_TOKENS) : position]), self._text([token])
        return Finish("error", f"The grammar forbids {text!r} after {before!r}, at token {position} of sim_output.")

    def _text(self, tokens: list[int]) -> str:
        return b"".join(map(self._vocabulary.bytes_of, tokens)).decode(errors="replace")


def _end_of_script(matcher: GrammarMatcher | None) -> Finish:
    if matcher is None or matcher.accepting:
        return STOP
    return Finish("error", "The grammar forbids the output to end where sim_output does.")


def _certain(token: int, chunk: Chunk) -> Token:
    logprobs = chunk.request.params.logprobs
    return Token(token) if logprobs is None else Token(token, 0.0, ((token, 0.0),) if logprobs else ())
