"""Runs a request's choices on the cluster, and turns their tokens into events."""

import asyncio
import logging
import time
import uuid
from collections.abc import AsyncIterator, Callable
from functools import partial

from kvrelay.core import wire
from kvrelay.core.errors import RequestError
from kvrelay.core.logs import choice_id
from kvrelay.core.tracebacks import without_messages
from kvrelay.core.vocabulary import Vocabulary
from kvrelay.frontend.detokenizer import Detokenizer
from kvrelay.frontend.events import Delta, Echo, Finish, Timing, Usage
from kvrelay.frontend.parsing.reasoning import Thought
from kvrelay.frontend.parsing.tools import Text
from kvrelay.frontend.reply import ReplyParser
from kvrelay.frontend.request import GenerationRequest, Job
from kvrelay.frontend.stop_strings import StopMatcher
from kvrelay.router.dispatch import Dispatcher
from kvrelay.router.flight import Flight

logger = logging.getLogger(__name__)

# A client that falls this far behind has its request paused, and one that then reads nothing for this long loses it.
MAX_UNSENT_TOKENS = 1024
_MAX_PAUSE_S = 300


class ClientGoneError(RequestError):
    """The client has left, or stopped reading."""


class _Choice:
    """Tokens in, events out: the detokeniser, the stop strings, then the reply's parsers."""

    flight: Flight

    def __init__(
        self, generation: "Generation", index: int, job: Job, request: GenerationRequest, vocabulary: Vocabulary
    ) -> None:
        self._generation = generation
        self.index = index
        self.job = job
        self.num_tokens = 0
        self.num_reasoning_tokens = 0
        self.finished = False
        self._final_timing: Timing | None = None
        self._detokenizer = Detokenizer(vocabulary, job.rules.skipped_ids)
        self._parser = ReplyParser(job.rules)
        self._stops = StopMatcher(request.stop)
        self._wants_no_tokens = request.max_tokens == 0
        self._submitted_at = time.monotonic()
        self._first_token_at = 0.0
        self._prefill_ms = 0.0  # Of the first token. A later report is of a recomputation, which delays the decode.
        self._is_plain = not (request.stop or job.rules.splitter or job.rules.tool_parser or job.rules.check)
        self._unchecked = Delta(index, [], [])  # The answer so far, if it is to be checked at its end.

    def push(self, tokens: list[wire.Token], reason: wire.FinishReason | None) -> Delta:
        if self._is_plain and self.num_tokens and not reason and len(tokens) == 1:  # No later stage would change it.
            self.num_tokens += 1
            text = "" if (token := tokens[0].id) in self.job.params.stop_token_ids else self._detokenizer.push(token)
            return Delta(self.index, [Text(text)] if text else [], tokens)
        return self._push_through_stages(tokens, reason)

    def _push_through_stages(self, tokens: list[wire.Token], reason: wire.FinishReason | None) -> Delta:
        params, parser, delta = self.job.params, self._parser, Delta(self.index, [], [])
        if not self._first_token_at:
            self._first_token_at, delta.echo = time.monotonic(), self._echo()
            self._prefill_ms = self.flight.report.prefill_ms if self.flight.report else 0.0
        if self._wants_no_tokens:
            tokens, reason = [], "length"
        for token in tokens:
            self.num_tokens += 1
            delta.tokens.append(token)
            if token.id not in params.stop_token_ids:
                text, was_reasoning = self._detokenizer.push(token.id), parser.is_reasoning
                delta.parts += parser.push(self._stops.push(text, may_stop=self.num_tokens >= params.min_tokens))
                self.num_reasoning_tokens += was_reasoning or parser.is_reasoning
            if self._stops.stopped:
                break
        rest = ""
        if reason and not self._stops.stopped:
            rest = self._stops.push(self._detokenizer.flush()) + self._stops.flush()
        if reason := "stop" if self._stops.stopped else reason:
            self.finished = True
            delta.parts += parser.push(rest, last=True)
            called = reason == "stop" and parser.ends_with_whole_calls
            self._final_timing = self.timing()
            delta.finish = Finish("tool_calls" if called else reason, self._final_timing, self._stops.stopped)
        if self.job.rules.check:
            self._unchecked.parts += (part for part in delta.parts if not isinstance(part, Thought))
        return delta

    async def check(self, finish: Finish) -> None:
        """Raises `RequestError` if a reply that ended by itself is not what was asked for."""
        if (check := self.job.rules.check) and finish.reason != "length" and finish.stop_string is None:
            await asyncio.to_thread(check, self._unchecked.text, self._unchecked.calls)

    @property
    def cached_tokens(self) -> int:
        return self.flight.report.cached_tokens if self.flight.report else 0

    def _echo(self) -> Echo | None:
        job, scores = self.job, self.flight.prompt_scores
        if job.echoed is None:
            return None
        return Echo(job.echoed, [] if scores is None else [wire.Token(job.prompt[0]), *scores])

    def timing(self) -> Timing:
        """Up to now, if it has not finished. Until the first token comes, all the time since it was sent is queueing.

        This process's clock gives the whole. The workers' figures only divide it, so the stages always add up.
        """
        if self._final_timing:
            return self._final_timing
        now = time.monotonic()
        report = self.flight.report or wire.Report(0, prefill_ms=0.0)
        first_token_at = self._first_token_at or now
        before_ms, after_ms = (first_token_at - self._submitted_at) * 1000, (now - first_token_at) * 1000
        prefill_ms, transfer_ms = min(self._prefill_ms, before_ms), min(report.transfer_ms, after_ms)
        return Timing(
            prefill_worker=report.prefill_worker,
            decode_worker=self.flight.decode_worker,
            transport=report.transport,
            transferred_tokens=report.transferred_tokens,
            migrations=self.flight.migrations,
            frontend_ms=round((self._submitted_at - self._generation.arrived_at) * 1000, 1),
            queue_ms=round(before_ms - prefill_ms, 1),
            prefill_ms=round(prefill_ms, 1),
            transfer_ms=round(transfer_ms, 1),
            decode_ms=round(after_ms - transfer_ms, 1),
        )


class Generation:
    """Creating one sends its jobs, or raises. `close` must follow, and cancels whatever still runs."""

    def __init__(
        self,
        request_id: str,
        request: GenerationRequest,
        jobs: list[Job],
        dispatcher: Dispatcher,
        vocabulary: Vocabulary,
        on_first_token: Callable[[], None],
    ) -> None:
        self.id = uuid.uuid4().hex
        self.arrived_at = time.monotonic()  # Its creator sets this back to when the request's first byte came.
        self.error: RequestError | None = None
        self._request_id = request_id
        self._on_first_token: Callable[[], None] | None = on_first_token
        self._dispatcher = dispatcher
        self._choices: list[_Choice] = []
        self._deltas: list[Delta] = []
        self._changed = asyncio.Event()
        self._take: Callable[[Delta], bool] | None = None  # Set while the reader waits, and has had every delta.
        self._unfinished = len(jobs)
        self._is_checked = jobs[0].rules.check is not None
        self._unsent_tokens = 0
        self._pause: asyncio.TimerHandle | None = None
        dispatcher.check_room(len(jobs))
        leaders: dict[int, Flight] = {}  # By prompt.
        group: list[Flight] | None = [] if len(jobs) > 1 else None
        for index, job in enumerate(jobs):
            choice = _Choice(self, index, job, request, vocabulary)
            name = choice_id(request_id, self.id[:16], index)  # It travels with each token, so it is kept short.
            sent = wire.Request(name, job.prompt, job.params, cache_salt=request.cache_salt)
            on_tokens = partial(self._on_tokens, choice)
            beside = leaders.get(job.prompt_index)
            choice.flight = dispatcher.submit(sent, on_tokens, self.fail, job.names, beside, group)
            leaders.setdefault(job.prompt_index, choice.flight)
            self._choices.append(choice)

    @property
    def num_choices(self) -> int:
        return len(self._choices)

    @property
    def is_complete(self) -> bool:
        return not self._unfinished

    @property
    def migrations(self) -> int:
        return sum(choice.flight.migrations for choice in self._choices)

    def timing(self) -> Timing:
        """The first choice's."""
        return self._choices[0].timing()

    async def deltas(self, take: Callable[[Delta], bool] | None = None) -> AsyncIterator[list[Delta]]:
        """Yields all that has arrived at each wake-up. Raises `RequestError` if a choice cannot finish.

        While the reader waits here, `take` is offered each delta in its turn. One that it accepts costs no wake-up.
        """
        while self._deltas or self._unfinished:
            if self._deltas:
                ready, self._deltas, self._unsent_tokens = self._deltas, [], 0
                if self._pause:
                    self._resume()
                if self._is_checked:
                    await self._check(ready)
                yield ready
            elif self.error:
                raise self.error
            else:
                self._changed.clear()
                self._take = take
                await self._changed.wait()
                self._take = None

    async def _check(self, deltas: list[Delta]) -> None:
        try:
            for delta in deltas:
                if delta.finish:
                    await self._choices[delta.index].check(delta.finish)
        except RequestError as violation:
            self.fail(violation)
            raise self.error or violation from None

    def usage(self) -> Usage:
        """So far. A prompt counts once, however many choices it has."""
        prompts: dict[int, list[_Choice]] = {}
        for choice in self._choices:
            prompts.setdefault(choice.job.prompt_index, []).append(choice)
        counted = {index: len(c[0].job.prompt) - c[0].job.rules.hidden_prompt_tokens for index, c in prompts.items()}
        return Usage(
            prompt_tokens=sum(counted.values()),
            cached_tokens=sum(min(counted[index], *(c.cached_tokens for c in prompts[index])) for index in prompts),
            completion_tokens=sum(choice.num_tokens for choice in self._choices),
            reasoning_tokens=sum(choice.num_reasoning_tokens for choice in self._choices),
        )

    def fail(self, error: RequestError) -> None:
        self.error = self.error or error
        self.close()
        self._changed.set()

    def close(self) -> None:
        if self._pause:
            self._pause.cancel()
        for choice in self._choices:
            self._dispatcher.cancel(choice.flight)

    def _on_tokens(self, choice: _Choice, tokens: list[wire.Token], reason: wire.FinishReason | None) -> None:
        try:
            delta = choice.push(tokens, reason)
            if self._take and not choice.finished and self._take(delta):
                return
        except Exception as bug:  # A parser's, perhaps a plug-in's. The other streams of this worker must go on.
            about = {"request_id": self._request_id}
            logger.error("Reading the reply %s failed.\n%s", self.id, without_messages(bug), extra=about)
            self.fail(RequestError("The server failed to read the model's output. Its log has the details."))
            return
        if self._on_first_token:  # No delta is taken at once before the stream has opened.
            self._on_first_token()
            self._on_first_token = None
        self._deltas.append(delta)
        self._take = None
        if choice.finished:
            self._unfinished -= 1
            self._dispatcher.cancel(choice.flight)  # After a stop string, the worker is still going.
        self._unsent_tokens += len(tokens)
        if self._unsent_tokens > MAX_UNSENT_TOKENS and not self._pause:
            gave_up = ClientGoneError(f"The client read nothing for {_MAX_PAUSE_S} s.")
            self._pause = asyncio.get_running_loop().call_later(_MAX_PAUSE_S, self.fail, gave_up)
            for other in self._choices:
                self._dispatcher.pause(other.flight)
        self._changed.set()

    def _resume(self) -> None:
        assert self._pause is not None
        self._pause.cancel()
        self._pause = None
        for choice in self._choices:
            self._dispatcher.resume(choice.flight)
