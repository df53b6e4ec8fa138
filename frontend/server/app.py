"""The routes, as a plain ASGI app."""

import logging
from collections.abc import Callable
from functools import cache, partial
from typing import Any, TypeVar

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from kvrelay.core.errors import InvalidRequestError, RequestError
from kvrelay.core.protocol.block_hashes import HashInputs
from kvrelay.core.protocol.wire import DEFAULT_FLOW, Flow
from kvrelay.core.tenants import Tenant, salted
from kvrelay.core.tokenizer import TooManyTokensError
from kvrelay.frontend.api import tokenize
from kvrelay.frontend.api.anthropic.request import CountTokensBody, MessagesBody
from kvrelay.frontend.api.cluster_routes import ClusterRoutes
from kvrelay.frontend.api.errors import encode_error
from kvrelay.frontend.api.fields.bodies import Body, GenerationBody, PromptBody
from kvrelay.frontend.api.fields.priority import lowered
from kvrelay.frontend.api.model_routes import ModelRoutes
from kvrelay.frontend.api.openai.chat import ChatBody
from kvrelay.frontend.api.openai.completions import CompletionBody
from kvrelay.frontend.api.openai.responses.request import ResponsesBody
from kvrelay.frontend.api.openapi import PostRoute, describe_api
from kvrelay.frontend.api.tokenize import DetokenizeBody, TokenizeChatBody, TokenizeTextBody
from kvrelay.frontend.chat_request import ChatRequest
from kvrelay.frontend.generation.footprint import Footprint, footprint
from kvrelay.frontend.generation.generation import Generation
from kvrelay.frontend.generation.request import ChildRequest, GenerationRequest
from kvrelay.frontend.http.budgeted_route import BudgetedRoute
from kvrelay.frontend.http.delivery import GenerationResponse, JsonResponse, watching_client
from kvrelay.frontend.http.memory_budget import HOLD, Budget, Hold
from kvrelay.frontend.http.middleware import VISIT, Middleware
from kvrelay.frontend.http.uploads import read_body
from kvrelay.frontend.http.uvicorn_internals import FIRST_BYTE_AT
from kvrelay.frontend.ignored_fields import Ignored
from kvrelay.frontend.monitoring.monitor import Monitor
from kvrelay.frontend.monitoring.page import page_routes
from kvrelay.frontend.monitoring.requests.logged_body import logged_text
from kvrelay.frontend.monitoring.visit import Visit
from kvrelay.frontend.preprocessing.preprocessing_pool import PreprocessingPool
from kvrelay.frontend.preprocessing.served_model import ServedModel
from kvrelay.frontend.preprocessing.versions import Backend, Versions, choose
from kvrelay.frontend.rate_limits.limits import RateLimits

B = TypeVar("B", bound=Body)
T = TypeVar("T")

logger = logging.getLogger(__name__)
logger.setLevel(logging.INFO)  # It logs only with --enable-log-requests.

_BODIES_AT_ONCE = 8  # The budget, in bodies of the largest size.
_LEAST_BUDGET = 2**26  # However small that size is set.


class Frontend:
    def __init__(self, versions: Versions, monitor: Monitor, limits: RateLimits) -> None:
        self._versions = versions
        self._monitor, self._journal = monitor, monitor.journal
        self._limits = limits
        # Each gets every request that ends.
        self.observers: list[Callable[[Visit], None]] = [limits.note_end, self._journal.note_end]
        self.note_unread = self._journal.note_unread
        self.budget = Budget(_LEAST_BUDGET)
        self._pool = PreprocessingPool(inline=False)
        self._cluster = ClusterRoutes(versions, monitor)
        self._description = cache(self._describe)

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
            *ModelRoutes(versions).routes,
            Route("/openapi.json", self._openapi),
            *self._cluster.keyed_routes,
        ]
        for route in self._routes:
            route.app = BudgetedRoute(route.app, self.budget)
        self._open_routes = [*self._cluster.open_routes, *page_routes()]
        self._middlewares: dict[ServedModel, Middleware] = {}
        self.add_version(versions.current)
        self.follow_versions()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._middleware(scope, receive, send)

    def add_version(self, model: ServedModel) -> None:
        """Raises if its keys cannot be read."""
        middleware = Middleware(model.config, self._routes, self._open_routes, self._note_end, encode_error)
        self._middlewares[model] = middleware

    def follow_versions(self) -> None:
        """Takes the settings that hold for the frontend as a whole, for the requests that come from now on."""
        versions = self._versions
        self._config = config = versions.current.config
        self._middlewares = {model: self._middlewares[model] for model in (versions.current, *versions.loaded.values())}
        self._middleware = self._middlewares[versions.current]
        self._journal.configure(config)
        self._monitor.keys = self._middleware.keys
        self._limits.follow(self._middleware.keys if config.tenants_file else None, versions.routers.membership)
        self._pool.inline = all(model.tokenizer.is_fast for model in versions.loaded.values())
        self.budget.limit = max(_BODIES_AT_ONCE * config.max_request_bytes, _LEAST_BUDGET)

    def _note_end(self, visit: Visit) -> None:
        for observe in self.observers:
            observe(visit)

    async def _generate(self, body_type: type[GenerationBody], http: Request) -> Response:
        visit: Visit = http.scope[VISIT]
        if not ((tenant := visit.tenant) and tenant.has_limits):
            return await self._begin(body_type, http, None)
        try:
            response = await self._begin(body_type, http, tenant)
        except RequestError as error:
            self._limits.describe(visit, tenant, error)
            raise
        self._limits.describe(visit, tenant)
        return response

    async def _begin(self, body_type: type[GenerationBody], http: Request, limited: Tenant | None) -> Response:
        visit: Visit = http.scope[VISIT]
        # Under overload, a refusal must cost no parsing and no tokenising.
        self._versions.candidates()[0].dispatcher.check_room(1, _flow_of(visit.tenant))
        if limited:
            await self._limits.admit(visit, limited)
        preprocess = partial(_preprocess, visit.tenant)
        (backend, body, request, children, size), headers = await self._handle(http, body_type.parse, preprocess)
        hold: Hold = http.scope[HOLD]
        hold.resize(size.waiting)  # The raw body is no longer held.
        hold.size_if_stalled = size.paused
        config, vocabulary = backend.model.config, backend.model.tokenizer.vocabulary
        visit.priority = request.flow.priority
        if limited:
            prompt_tokens = sum({child.prompt_index: len(child.prompt) for child in children}.values())
            self._limits.check_prompt(visit, prompt_tokens)

        def on_first_token() -> None:
            hold.resize(size.running)
            self._journal.note_first_token(visit)

        arrived_at = http.scope.get(FIRST_BYTE_AT, visit.arrived_at)
        name = request.adapter.name if request.adapter else backend.model.name
        about = arrived_at, name, body.stream
        generation = Generation(visit.id, request, children, backend.dispatcher, vocabulary, on_first_token, *about)
        visit.generation = generation
        if limited:
            self._limits.charge(visit, prompt_tokens, generation)
        self._journal.note_admitted(visit)
        kept_alive = config.sse_keep_alive_scope == "all" or children[0].rules.may_hold_output
        return GenerationResponse(
            generation,
            body.encoder(request, children[0], generation.id, name, vocabulary),
            self._pool,
            headers,
            stream=body.stream,
            keep_alive_s=config.sse_keep_alive_ms / 1000 if kept_alive else 0,
            lists_tokens=request.return_token_ids or children[0].params.logprobs is not None,
        )

    async def _count_tokens(self, http: Request) -> Response:
        return await self._answer(http, CountTokensBody.parse, partial(_count, http.scope[VISIT].tenant))

    async def _input_tokens(self, http: Request) -> Response:
        head, count = {"object": "response.input_tokens"}, partial(_count, http.scope[VISIT].tenant)
        return await self._answer(http, ResponsesBody.parse, lambda body, backend: head | count(body, backend))

    async def _tokenize(self, http: Request) -> Response:
        def answer(body: TokenizeTextBody | TokenizeChatBody, backend: Backend) -> dict[str, Any]:
            def chat_ids(chat: TokenizeChatBody) -> list[int]:
                return _prompt_ids(http.scope[VISIT].tenant, chat, backend)[0]

            return tokenize.tokenize(body, backend.model.tokenizer, chat_ids, backend.limits)

        return await self._answer(http, tokenize.parse_tokenize, answer)

    async def _detokenize(self, http: Request) -> Response:
        def answer(body: DetokenizeBody, backend: Backend) -> dict[str, Any]:
            return tokenize.detokenize(body, backend.model.tokenizer, backend.limits)

        return await self._answer(http, DetokenizeBody.parse, answer)

    async def _answer(
        self, http: Request, parse: Callable[[bytes], B], work: Callable[[B, Backend], dict[str, Any]]
    ) -> Response:
        response, headers = await self._handle(http, parse, lambda body, backend: JsonResponse(work(body, backend)))
        response.headers.update(headers)
        return response

    async def _handle(
        self, http: Request, parse: Callable[[bytes], B], work: Callable[[B, Backend], T]
    ) -> tuple[T, dict[str, str]]:
        """Reads and parses the body, and does `work` on it, off the event loop unless all that is quick.

        It also returns the reply's headers, which name what was ignored.
        """
        raw = await read_body(http, self._config.max_request_bytes)
        if self._config.enable_log_requests:
            text = logged_text(raw)
            about = {"request_id": (request_id := http.scope[VISIT].id)}
            logger.info("%s POST %s, %d bytes: %r", request_id, http.scope["path"], len(raw), text, extra=about)
        candidates, tenant = self._versions.candidates(), http.scope[VISIT].tenant

        def checked(body: B) -> T:
            try:
                return work(body, choose(candidates, body.model, tenant))
            except RecursionError:
                raise InvalidRequestError("A schema or another value in the request is nested too deeply.") from None

        ignored = Ignored(strict=self._config.strict_requests)
        watching = partial(watching_client, http.scope, http.receive)
        self._versions.hold(candidates, 1)
        try:
            steps = partial(ignored.collect, parse), partial(ignored.collect, checked)
            result = await self._pool.preprocess(raw, *steps, watching, _flow_of(tenant), http.scope[HOLD].resize)
        finally:
            self._versions.hold(candidates, -1)
        return result, ignored.headers()

    async def _openapi(self, _: Request) -> Response:
        """This description."""
        return Response(self._description(self._config.model_name), media_type=JsonResponse.media_type)

    def _describe(self, model_name: str) -> bytes:
        return bytes(JsonResponse(describe_api(self._routes, self._cluster.open_routes, model_name)).body)


def _flow_of(tenant: Tenant | None) -> Flow:
    return tenant.flow if tenant else DEFAULT_FLOW


def _preprocess(
    tenant: Tenant | None, body: GenerationBody, backend: Backend
) -> tuple[Backend, GenerationBody, GenerationRequest, list[ChildRequest], Footprint]:
    preprocessor = backend.model.preprocessor
    request = preprocessor.with_defaults(body.to_request())
    request.adapter = backend.model.adapter_for(body.model, tenant)
    if tenant or request.cache_salt or body.priority is not None or body.service_tier is not None:
        own = _flow_of(tenant)
        request.flow = Flow(own.tenant, lowered(own.priority, body.priority, body.service_tier), own.weight)
        request.cache_salt = salted(tenant, request.cache_salt)
        if tenant and isinstance(request.prompts[0], ChatRequest):
            backend.model.tokenizer.speed_up_salt(tenant.salt)
    try:
        children = preprocessor.preprocess(request, backend.limits)
    except InvalidRequestError as error:
        error.param = request.prompt_field if isinstance(error, TooManyTokensError) else body.own_name(error.param)
        raise
    for child in children:  # Here, since this is off the event loop when the prompts are long.
        inputs = HashInputs(request.cache_salt, request.adapter, child.images)
        backend.dispatcher.hasher.extend(child.block_hashes, child.prompt, inputs)
    return backend, body, request, children, footprint(request, children, body.repeated_bytes)


def _prompt_ids(tenant: Tenant | None, body: PromptBody, backend: Backend) -> tuple[list[int], int]:
    request = body.to_request()
    request.cache_salt = salted(tenant, request.cache_salt)
    return backend.model.preprocessor.prompt_ids(request, backend.limits)


def _count(tenant: Tenant | None, body: PromptBody, backend: Backend) -> dict[str, Any]:
    ids, hidden = _prompt_ids(tenant, body, backend)
    return {"input_tokens": len(ids) - hidden}
