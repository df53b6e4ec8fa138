"""One choice of a request: its tokens in, its events out."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor

from msgspec.structs import replace

from kvrelay.core.protocol import wire
from kvrelay.core.tokenization.vocabulary import Vocabulary
from kvrelay.frontend.generation.request import ChildRequest, GenerationRequest
from kvrelay.frontend.output.answer_tokens import AnswerTokens
from kvrelay.frontend.output.detokenizer import Detokenizer
from kvrelay.frontend.output.events import Delta, Echo, Finish, Part, Timing, joined
from kvrelay.frontend.output.reply import ReasoningLimit, ReplyParser
from kvrelay.frontend.parsing.reasoning import Thought
from kvrelay.frontend.parsing.tools import Text
from kvrelay.router.dispatch import Dispatcher
from kvrelay.router.request_state import RequestState

_GRACE_TOKENS = 32  # More than any marker has.
_CHECKS = ThreadPoolExecutor(16, "check")  # These wait for helper processes, and must not keep a scrape waiting.


class Choice:
    state: RequestState

    def __init__(
        self,
        index: int,
        child: ChildRequest,
        request: GenerationRequest,
        vocabulary: Vocabulary,
        dispatcher: Dispatcher,
        arrived_at: float,
        cached_from: dict[str, int],
    ) -> None:
        rules = child.rules
        self.index = index
        self.child = child
        self.num_tokens = 0
        self.num_reasoning_tokens = 0
        self.finished = False
        self.finish_reason: str | None = None
        self.first_token_at = 0.0
        self._arrived_at, self._submitted_at = arrived_at, time.monotonic()
        self._vocabulary = vocabulary
        self._dispatcher = dispatcher
        self._cached_from = cached_from
        self._final_timing: Timing | None = None
        self._detokenizer = Detokenizer(vocabulary, rules.skipped_ids, rules.dummy_spaces)
        self._parser = ReplyParser(rules, request.stop, keeps_stop=request.keeps_stop)
        self._answer = AnswerTokens() if rules.scores_content_only and child.params.logprobs is not None else None
        self._wants_no_tokens = request.max_tokens == 0
        self._prefill_ms = 0.0  # Of the first token. A later report is of a recomputation, which delays the decode.
        self._waited_ms: float | None = None  # The transfer's time, if the first token came only after it.
        self._is_plain = not (request.stop or rules.splitter or rules.tool_parser or rules.check or self._answer)
        self._unchecked = Delta(index, [], [])  # The answer so far, if it is to be checked at its end.

    def push(self, tokens: list[wire.Token], reason: wire.FinishReason | None) -> Delta:
        """The result is that of one token at a time. Those past the reply's end, or its budget's, are dropped."""
        if self._is_plain and self.num_tokens and not reason:  # No later stage would change them.
            self.num_tokens += (count := len(tokens))
            if count == 1:
                text = "" if (it := tokens[0].id) in self.child.params.stop_token_ids else self._detokenizer.push(it)
            else:
                text = self._text_of(tokens)
            return Delta(self.index, [Text(text)] if text else [], tokens)
        return self._push_through_stages(tokens, reason)

    def _text_of(self, tokens: list[wire.Token]) -> str:
        stop_ids, push = self.child.params.stop_token_ids, self._detokenizer.push
        return "".join([push(token.id) for token in tokens if token.id not in stop_ids])

    def _push_through_stages(self, tokens: list[wire.Token], reason: wire.FinishReason | None) -> Delta:
        parser, limit, delta = self._parser, self.child.rules.reasoning_limit, Delta(self.index, [], [])
        if not self.first_token_at:
            self.first_token_at, delta.echo = time.monotonic(), self._echo()
            if report := self.state.report:
                self._prefill_ms = report.prefill_ms
                self._waited_ms = report.transfer_ms if report.waited_for_kv else None
        if self._wants_no_tokens:
            tokens, reason = [], "length"
        rest = iter(tokens)
        for token in rest:
            if limit and self._is_past(limit, token):
                reason = self._close_reasoning(limit, delta)
                break
            self._read(token, delta)
            if parser.stop_string:
                reason = "stop"
                break
        if reason:
            self._finish(reason, delta)
        if len(tokens) > 1:
            delta.parts = joined(delta.parts)
            self._dispatcher.counts.output_tokens -= len(list(rest))  # They were counted as they arrived.
        if self.child.rules.check:
            self._unchecked.parts += (part for part in delta.parts if not isinstance(part, Thought))
        return delta

    def _read(self, token: wire.Token, delta: Delta) -> None:
        params, parser = self.child.params, self._parser
        self.num_tokens += 1
        delta.tokens.append(token)
        if token.id in params.stop_token_ids:
            return
        token = self._detokenizer.as_shown(token)
        text, was_reasoning = self._detokenizer.push(token.id), parser.is_reasoning
        if self._answer and token.id not in self.child.rules.skipped_ids:
            self._answer.add(token, text)
        delta.parts += self._scored(parser.push(text, may_stop=self.num_tokens >= params.min_tokens))
        if was_reasoning or parser.is_reasoning:
            self.num_reasoning_tokens += 1
            delta.reasoning_tokens += 1

    def _finish(self, reason: wire.FinishReason, delta: Delta) -> None:
        parser, self.finished = self._parser, True
        parts = [] if parser.stop_string else parser.push(self._detokenizer.flush())
        delta.parts += self._scored(parts + parser.finish(by_itself=reason == "stop"))
        reason = "stop" if parser.stop_string else reason
        called = reason == "stop" and parser.ends_with_whole_calls
        self._final_timing = self.timing()
        delta.finish = Finish("tool_calls" if called else reason, self._final_timing, parser.stop_string)
        self.finish_reason = delta.finish.reason

    def _scored(self, parts: list[Part]) -> list[Part]:
        return self._answer.attach(parts, self._parser.num_unread) if self._answer else parts

    def _is_past(self, limit: ReasoningLimit, token: wire.Token) -> bool:
        """Whether the reasoning budget ends here. A character or a marker that has begun may finish first."""
        excess = self.num_reasoning_tokens - limit.tokens
        if excess < 0 or not self._parser.is_reasoning or token.id in self.child.params.stop_token_ids:
            return False
        in_character = b"\x80" <= self._vocabulary.bytes_of(token.id)[:1] < b"\xc0"
        return excess >= _GRACE_TOKENS or not (in_character or self._parser.is_in_marker)

    def _close_reasoning(self, limit: ReasoningLimit, delta: Delta) -> wire.FinishReason | None:
        """Writes the closer in place of the model's next tokens, and has a worker go on from there."""
        params, output = self.state.request.params, self.state.output[: self.num_tokens].tolist()
        closer = limit.closer_ids[: params.max_tokens - len(output)]
        for token_id in closer:
            self._read(wire.Token(token_id, None if params.logprobs is None else 0.0), delta)
        if self.num_tokens >= params.max_tokens:
            return "length"
        if limit.sim_answer is not None:
            params = replace(params, sim_output=output + closer + limit.sim_answer)
        self._dispatcher.redirect(self.state, output + closer, params)
        return None

    async def check(self, finish: Finish) -> None:
        """Raises `RequestError` if a reply that ended by itself is not what was asked for."""
        if (check := self.child.rules.check) and finish.reason != "length" and finish.stop_string is None:
            answer = self._unchecked
            await asyncio.get_running_loop().run_in_executor(_CHECKS, check, answer.text, answer.calls)

    def count_predicted(self) -> tuple[int, int]:
        """The prediction's tokens that its reply has, and those that it lacks. Call it at its end, on any thread."""
        prediction, output = self.child.prediction, self.state.output[: self.num_tokens]
        assert prediction is not None
        if output and output[-1] in self.child.params.stop_token_ids:
            output.pop()
        return (accepted := prediction.count_accepted(output)), len(prediction.ids) - accepted

    @property
    def prompt_tokens(self) -> int:
        """As the client is told of them."""
        return len(self.child.prompt) - self.child.rules.hidden_prompt_tokens

    def _echo(self) -> Echo | None:
        child, scores = self.child, self.state.prompt_scores
        if child.echoed is None:
            return None
        return Echo(child.echoed, [] if scores is None else [wire.Token(child.prompt[0]), *scores])

    def timing(self) -> Timing:
        """Up to now, if it has not finished. Until the first token comes, all the time since it was sent is queueing.

        This process's clock gives the whole. The workers' figures only divide it, so the stages always add up.
        """
        if self._final_timing:
            return self._final_timing
        now = time.monotonic()
        report = self.state.report or wire.Report(0, prefill_ms=0.0)
        first_token_at = self.first_token_at or now
        before_ms, after_ms = (first_token_at - self._submitted_at) * 1000, (now - first_token_at) * 1000
        before_ms -= (prefill_ms := min(self._prefill_ms, before_ms))
        if self._waited_ms is None:
            after_ms -= (transfer_ms := min(report.transfer_ms, after_ms))
        else:
            before_ms -= (transfer_ms := min(self._waited_ms, before_ms))
        return Timing(
            prefill_worker=report.prefill_worker,
            decode_worker=self.state.decode_worker,
            transport=report.transport,
            transferred_tokens=report.transferred_tokens,
            migrations=self.state.migrations,
            cached_from=self._cached_from,
            frontend_ms=round((self._submitted_at - self._arrived_at) * 1000, 1),
            queue_ms=round(before_ms, 1),
            prefill_ms=round(prefill_ms, 1),
            transfer_ms=round(transfer_ms, 1),
            decode_ms=round(after_ms, 1),
        )
