"""The routes, as a plain ASGI app."""

import logging
import time
from collections.abc import Callable
from datetime import UTC, datetime
from fnmatch import fnmatchcase
from functools import cached_property, partial
from typing import Any, TypeVar

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from kvrelay.core.checkpoint import Checkpoint
from kvrelay.core.config import ServeConfig
from kvrelay.core.errors import InvalidRequestError, ModelNotFoundError
from kvrelay.core.tokenizer import Tokenizer, TooManyTokensError
from kvrelay.core.wire import Limits
from kvrelay.frontend import tokenizing
from kvrelay.frontend.anthropic.request import CountTokensBody, MessagesBody
from kvrelay.frontend.bodies import Body, GenerationBody, PromptBody
from kvrelay.frontend.budget import HOLD, Budget, Hold
from kvrelay.frontend.budgeted_route import BudgetedRoute
from kvrelay.frontend.cluster_routes import ClusterRoutes
from kvrelay.frontend.connections import FIRST_BYTE_AT
from kvrelay.frontend.delivery import GenerationResponse, JsonResponse, watching_client
from kvrelay.frontend.edge import VISIT, Edge
from kvrelay.frontend.family import ModelFamily
from kvrelay.frontend.footprint import Footprint, footprint
from kvrelay.frontend.generation import Generation
from kvrelay.frontend.ignored import Ignored
from kvrelay.frontend.lanes import Lanes
from kvrelay.frontend.monitoring.journal import Visit
from kvrelay.frontend.monitoring.monitor import Monitor
from kvrelay.frontend.openai.chat import ChatBody
from kvrelay.frontend.openai.completions import CompletionBody
from kvrelay.frontend.openai.responses.request import ResponsesBody
from kvrelay.frontend.openapi import PostRoute, describe_api
from kvrelay.frontend.page import page_routes
from kvrelay.frontend.request import GenerationRequest, Job, JobPlanner
from kvrelay.frontend.tokenizing import DetokenizeBody, TokenizeChatBody, TokenizeTextBody
from kvrelay.frontend.uploads import read_body
from kvrelay.router.links import Router

B = TypeVar("B", bound=Body)
T = TypeVar("T")

logger = logging.getLogger(__name__)
logger.setLevel(logging.INFO)  # It speaks only if --enable-log-requests asks it to.

_MAX_NAME_CHARS = 1024
_LOGGED_BYTES = 2**14
_BODIES_AT_ONCE = 8  # The budget, in bodies of the largest size.
_LEAST_BUDGET = 2**26  # However small that size is set.


class Frontend:
    def __init__(
        self, config: ServeConfig, checkpoint: Checkpoint, tokenizer: Tokenizer, router: Router, monitor: Monitor
    ) -> None:
        self._journal = monitor.journal
        self._config = config
        self._names = [name for name in config.model_names if "*" not in name] or [config.model_name]
        self._patterns = [name for name in config.model_names if "*" in name]
        self._tokenizer = tokenizer
        self._router = router
        self.family = ModelFamily(config, checkpoint, tokenizer)
        self._planner = JobPlanner(config, checkpoint, tokenizer, self.family)
        self.budget = Budget(max(_BODIES_AT_ONCE * config.max_request_bytes, _LEAST_BUDGET))
        self._lanes = Lanes(inline=tokenizer.is_fast)
        self._started = int(time.time())
        self._cluster = ClusterRoutes(config, router, monitor)

        def generating(path: str, about: str, body_type: type[GenerationBody]) -> Route:
            return PostRoute(path, partial(self._generate, body_type), about, body_type)

        self._routes = [
            generating("/v1/chat/completions", "OpenAI's chat completions.", ChatBody),
            generating("/v1/completions", "OpenAI's text completions.", CompletionBody),
            generating("/v1/responses", "OpenAI's Responses, with nothing stored.", ResponsesBody),
            generating("/v1/messages", "Anthropic's Messages.", MessagesBody),
            PostRoute("/v1/messages/count_tokens", self._count_tokens, "A Messages prompt's length.", CountTokensBody),
            PostRoute("/v1/responses/input_tokens", self._input_tokens, "A Responses prompt's length.", ResponsesBody),
            PostRoute("/tokenize", self._tokenize, "A text's or a chat's tokens.", TokenizeTextBody, TokenizeChatBody),
            PostRoute("/detokenize", self._detokenize, "The text that tokens stand for.", DetokenizeBody),
            Route("/v1/models", self._models),
            Route("/v1/models/{name:path}", self._model),
            Route("/openapi.json", self._openapi),
            *self._cluster.keyed_routes,
        ]
        for route in self._routes:
            route.app = BudgetedRoute(route.app, self.budget)
        self.app = Edge(config, self._routes, [*self._cluster.open_routes, *page_routes()], monitor.journal)

    async def _generate(self, body_type: type[GenerationBody], http: Request) -> Response:
        self._cluster.limits()
        self._router.dispatcher.check_room()  # Under overload, a refusal must cost no parsing and no tokenising.
        (body, request, jobs, size), headers = await self._handle(http, body_type.parse, self._plan)
        hold: Hold = http.scope[HOLD]
        hold.resize(size.waiting)  # The body is let go of.
        hold.size_if_stalled = size.paused
        config, vocabulary = self._config, self._tokenizer.vocabulary
        visit: Visit = http.scope[VISIT]

        def on_first_token() -> None:
            hold.resize(size.running)
            self._journal.note_first_token(visit.arrived_at)

        arrived_at = http.scope.get(FIRST_BYTE_AT, visit.arrived_at)
        generation = Generation(
            visit.id, request, jobs, self._router.dispatcher, vocabulary, on_first_token, arrived_at
        )
        visit.generation = generation
        kept_alive = config.sse_keep_alive_scope == "all" or jobs[0].rules.may_hold_output
        return GenerationResponse(
            generation,
            body.encoder(request, jobs[0], generation.id, config.model_name, vocabulary),
            self._lanes,
            headers,
            stream=body.stream,
            keep_alive_s=config.sse_keep_alive_ms / 1000 if kept_alive else 0,
            lists_tokens=request.return_token_ids or jobs[0].params.logprobs is not None,
        )

    def _plan(
        self, body: GenerationBody, limits: Limits
    ) -> tuple[GenerationBody, GenerationRequest, list[Job], Footprint]:
        request = self._planner.with_defaults(body.to_request())
        try:
            jobs = self._planner.plan(request, limits)
        except InvalidRequestError as error:
            error.param = request.prompt_field if isinstance(error, TooManyTokensError) else body.own_name(error.param)
            raise
        for job in jobs:  # Here, since this is off the event loop when the prompts are long.
            self._router.dispatcher.hasher.extend(job.names, job.prompt, request.cache_salt)
        return body, request, jobs, footprint(request, jobs, body.repeated_bytes)

    async def _count_tokens(self, http: Request) -> Response:
        return await self._answer(http, CountTokensBody.parse, lambda body, _: self._count(body))

    async def _input_tokens(self, http: Request) -> Response:
        head = {"object": "response.input_tokens"}
        return await self._answer(http, ResponsesBody.parse, lambda body, _: head | self._count(body))

    def _count(self, body: PromptBody) -> dict[str, Any]:
        ids, hidden = self._planner.prompt_ids(body.to_request())
        return {"input_tokens": len(ids) - hidden}

    async def _tokenize(self, http: Request) -> Response:
        def answer(body: TokenizeTextBody | TokenizeChatBody, limits: Limits) -> dict[str, Any]:
            return tokenizing.tokenize(body, self._tokenizer, self._planner, limits)

        return await self._answer(http, tokenizing.parse_tokenize, answer)

    async def _detokenize(self, http: Request) -> Response:
        def answer(body: DetokenizeBody, limits: Limits) -> dict[str, Any]:
            return tokenizing.detokenize(body, self._tokenizer, limits)

        return await self._answer(http, DetokenizeBody.parse, answer)

    async def _answer(
        self, http: Request, parse: Callable[[bytes], B], work: Callable[[B, Limits], dict[str, Any]]
    ) -> Response:
        response, headers = await self._handle(http, parse, lambda body, limits: JsonResponse(work(body, limits)))
        response.headers.update(headers)
        return response

    async def _handle(
        self, http: Request, parse: Callable[[bytes], B], work: Callable[[B, Limits], T]
    ) -> tuple[T, dict[str, str]]:
        """Reads and parses the body, and does `work` on it, off the event loop unless all that is quick.

        It also returns the reply's headers, which name what was ignored.
        """
        raw = await read_body(http, self._config.max_request_bytes)
        if self._config.enable_log_requests:
            text = raw[:_LOGGED_BYTES].decode(errors="replace")
            about = {"request_id": (request_id := http.scope[VISIT].id)}
            logger.info("%s POST %s, %d bytes: %r", request_id, http.scope["path"], len(raw), text, extra=about)
        limits = self._cluster.limits()

        def checked(body: B) -> T:
            if body.model:
                self._check_model(body.model)
            try:
                return work(body, limits)
            except RecursionError:
                raise InvalidRequestError("A schema or another value in the request is nested too deeply.") from None

        ignored = Ignored(strict=self._config.strict_requests)
        watching = partial(watching_client, http.scope, http.receive)
        result = await self._lanes.plan(
            raw, partial(ignored.collect, parse), partial(ignored.collect, checked), watching
        )
        return result, ignored.headers()

    async def _models(self, _: Request) -> Response:
        """The model under each of its names, in a shape that OpenAI's and Anthropic's clients both read."""
        names = self._names
        page = {"has_more": False, "first_id": names[0], "last_id": names[-1]}
        return JsonResponse({"object": "list", "data": list(map(self._model_card, names)), **page})

    async def _model(self, http: Request) -> Response:
        """The model, by one of its names."""
        self._check_model(name := http.path_params["name"])
        return JsonResponse(self._model_card(name))

    async def _openapi(self, _: Request) -> Response:
        """This description."""
        return Response(self._description, media_type=JsonResponse.media_type)

    @cached_property
    def _description(self) -> bytes:
        return bytes(JsonResponse(describe_api(self._routes, self._cluster.open_routes, self._config.model_name)).body)

    def _model_card(self, name: str) -> dict[str, Any]:
        limits = self._router.membership.limits
        length = limits.max_model_len if limits else None
        return {
            "id": name,
            "object": "model",
            "created": self._started,
            "owned_by": "kvrelay",
            "max_model_len": length,
            # Anthropic's names.
            "type": "model",
            "display_name": self._config.model_name,
            "created_at": f"{datetime.fromtimestamp(self._started, UTC):%Y-%m-%dT%H:%M:%SZ}",
            "lifecycle": "active",
            "max_input_tokens": length,
        }

    def _check_model(self, name: str) -> None:
        if name not in self._names and not any(fnmatchcase(name[:_MAX_NAME_CHARS], it) for it in self._patterns):
            raise ModelNotFoundError(
                f"The model {name[:200]!r} is not served here. This server has {self._config.model_name!r}. "
                "--model-aliases gives it further names.",
                param="model",
            )
