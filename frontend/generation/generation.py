"""Runs a request's choices on the cluster, and turns their tokens into events."""

import asyncio
import logging
import uuid
from collections.abc import AsyncIterator, Callable
from functools import partial

from kvrelay.core.errors import RequestError
from kvrelay.core.process.logs import choice_id
from kvrelay.core.process.tracebacks import without_messages
from kvrelay.core.protocol import wire
from kvrelay.core.tokenization.vocabulary import Vocabulary
from kvrelay.frontend.generation.cache_hits import CacheHits
from kvrelay.frontend.generation.choice import Choice
from kvrelay.frontend.generation.request import ChildRequest, GenerationRequest
from kvrelay.frontend.output.events import Delta, Timing, Usage
from kvrelay.router.dispatch import Dispatcher
from kvrelay.router.request_state import RequestState

logger = logging.getLogger(__name__)

# A client that falls this far behind has its request paused, and one that then reads nothing for this long loses it.
MAX_UNSENT_TOKENS = 1024
_MAX_PAUSE_S = 300
_INLINE_ALIGNED_TOKENS = 1024  # Replies with more are compared with their prediction off the event loop.


class ClientGoneError(RequestError):
    """The client has left, or stopped reading."""


class Generation:
    """Creating one sends its child requests, or raises. `close` must follow, and cancels whatever still runs."""

    def __init__(
        self,
        request_id: str,
        request: GenerationRequest,
        children: list[ChildRequest],
        dispatcher: Dispatcher,
        vocabulary: Vocabulary,
        on_first_token: Callable[[], None],
        arrived_at: float,
        model_name: str,
        is_streamed: bool,
    ) -> None:
        """`arrived_at` is when the request's first byte came."""
        self.id = uuid.uuid4().hex
        self.arrived_at, self.model_name, self.is_streamed = arrived_at, model_name, is_streamed
        self.seed = request.seed
        self.error: RequestError | None = None
        self._request_id = request_id
        self._on_first_token: Callable[[], None] | None = on_first_token
        self._dispatcher = dispatcher
        self.choices: list[Choice] = []
        self._hits = hits = CacheHits()
        self._deltas: list[Delta] = []
        self._changed = asyncio.Event()
        self._take: Callable[[Delta], bool] | None = None  # Set while the reader waits, and has had every delta.
        self._unfinished = len(children)
        self._is_checked = children[0].rules.check is not None
        self._predicted: tuple[int, int] | None = None
        self._unsent_tokens = 0
        self._pause: asyncio.TimerHandle | None = None
        dispatcher.check_room(len(children), request.flow)
        group: list[RequestState] | None = [] if len(children) > 1 else None
        order = wire.Order(flow=request.flow)
        for index, child in enumerate(children):
            choice = Choice(index, child, request, vocabulary, dispatcher, arrived_at, hits.by_source)
            sent_id = choice_id(request_id, self.id[:16], index)  # It travels with each token, so it is kept short.
            sent = wire.Request(sent_id, child.prompt, child.params, cache_salt=request.cache_salt)
            sent.resume_marks, sent.order = child.resume_marks, order
            sent.adapter, sent.images = request.adapter, child.images
            if child.prediction:
                sent.prediction = child.prediction.ids
            on_tokens = partial(self._on_tokens, choice)
            siblings = hits.prompts.setdefault(child.prompt_index, [])
            beside = siblings[0].state if siblings else None
            choice.state = dispatcher.submit(sent, on_tokens, self.fail, child.block_hashes, beside, group)
            siblings.append(choice)
            self.choices.append(choice)

    @property
    def num_choices(self) -> int:
        return len(self.choices)

    @property
    def num_tokens(self) -> int:
        """Generated so far, over all its choices."""
        return sum(choice.num_tokens for choice in self.choices)

    @property
    def is_complete(self) -> bool:
        return not self._unfinished

    @property
    def migrations(self) -> int:
        return sum(choice.state.migrations for choice in self.choices)

    @property
    def hand_overs(self) -> int:
        return sum(choice.state.hand_overs for choice in self.choices)

    def timing(self) -> Timing:
        """The first choice's."""
        if self._unfinished:
            for prompt_index in self._hits.prompts:
                self._hits.count(prompt_index)
        return self.choices[0].timing()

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
        if self.choices[0].child.prediction:
            is_quick = len(self.choices) == 1 and self.num_tokens <= _INLINE_ALIGNED_TOKENS
            self._predicted = self._count_predicted() if is_quick else await asyncio.to_thread(self._count_predicted)

    def _count_predicted(self) -> tuple[int, int]:
        accepted, rejected = map(sum, zip(*(choice.count_predicted() for choice in self.choices), strict=True))
        return accepted, rejected

    async def _check(self, deltas: list[Delta]) -> None:
        try:
            for delta in deltas:
                if delta.finish:
                    await self.choices[delta.index].check(delta.finish)
        except RequestError as violation:
            self.fail(violation)
            raise self.error or violation from None

    def usage(self) -> Usage:
        """So far. A prompt counts once, however many choices it has."""
        hits = self._hits
        return Usage(
            prompt_tokens=sum(choices[0].prompt_tokens for choices in hits.prompts.values()),
            cached_tokens=sum(map(hits.cached_tokens, hits.prompts)),
            completion_tokens=self.num_tokens,
            reasoning_tokens=sum(choice.num_reasoning_tokens for choice in self.choices),
            predicted=self._predicted,
        )

    def fail(self, error: RequestError) -> None:
        self.error = self.error or error
        self.close()
        self._changed.set()

    def close(self) -> None:
        if self._pause:
            self._pause.cancel()
        for choice in self.choices:
            self._dispatcher.cancel(choice.state)

    def _on_tokens(self, choice: Choice, tokens: list[wire.Token], reason: wire.FinishReason | None) -> None:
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
            self._hits.count(choice.child.prompt_index)
            self._dispatcher.cancel(choice.state)  # After a stop string, the worker is still going.
        self._unsent_tokens += len(tokens)
        if self._unsent_tokens > MAX_UNSENT_TOKENS and not self._pause:
            gave_up = ClientGoneError(f"The client read nothing for {_MAX_PAUSE_S} s.")
            self._pause = asyncio.get_running_loop().call_later(_MAX_PAUSE_S, self.fail, gave_up)
            for other in self.choices:
                self._dispatcher.pause(other.state)
        self._changed.set()

    def _resume(self) -> None:
        assert self._pause is not None
        self._pause.cancel()
        self._pause = None
        for choice in self.choices:
            self._dispatcher.resume(choice.state)
