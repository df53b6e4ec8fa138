"""The routes, as a plain ASGI app."""

import asyncio
import hmac
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from kvrelay.core import errors
from kvrelay.core.checkpoint import Checkpoint
from kvrelay.core.config import ServeConfig
from kvrelay.core.tokenizer import Tokenizer
from kvrelay.core.wire import Limits
from kvrelay.frontend.anthropic.request import CountTokensBody, MessagesBody
from kvrelay.frontend.bodies import GenerationBody
from kvrelay.frontend.cluster_routes import ClusterRoutes
from kvrelay.frontend.delivery import GenerationResponse, JsonResponse
from kvrelay.frontend.family import ModelFamily
from kvrelay.frontend.generation import Generation
from kvrelay.frontend.openai.chat import ChatBody
from kvrelay.frontend.openai.completions import CompletionBody
from kvrelay.frontend.openai.errors import error_body
from kvrelay.frontend.openai.responses.request import ResponsesBody
from kvrelay.frontend.request import GenerationRequest, Job, JobPlanner
from kvrelay.router.links import Router

Endpoint = Callable[[Request], Awaitable[Response]]

_INLINE_BYTES = 2048  # A larger body is parsed and tokenised off the event loop.


class Frontend:
    def __init__(self, config: ServeConfig, checkpoint: Checkpoint, tokenizer: Tokenizer, router: Router) -> None:
        self._config = config
        self._tokenizer = tokenizer
        self._router = router
        self.family = ModelFamily(config, checkpoint, tokenizer)
        self._planner = JobPlanner(config, checkpoint, tokenizer, self.family)
        # Requests that may wait for a grammar must not take the threads that long prompts need.
        self._slow_planners = ThreadPoolExecutor(32, "plan")
        self._started = int(time.time())
        self._cluster = ClusterRoutes(config, router)
        keyed = self._with_key
        self.app = Starlette(
            routes=[
                Route("/v1/chat/completions", keyed(partial(self._generate, ChatBody)), methods=["POST"]),
                Route("/v1/completions", keyed(partial(self._generate, CompletionBody)), methods=["POST"]),
                Route("/v1/responses", keyed(partial(self._generate, ResponsesBody)), methods=["POST"]),
                Route("/v1/messages", keyed(partial(self._generate, MessagesBody)), methods=["POST"]),
                Route("/v1/messages/count_tokens", keyed(self._count_tokens), methods=["POST"]),
                Route("/v1/models", keyed(self._models)),
                Route("/v1/models/{name:path}", keyed(self._model)),
                *(Route(route.path, keyed(route.endpoint)) for route in self._cluster.keyed_routes),
                *self._cluster.open_routes,
            ],
            exception_handlers=dict.fromkeys([errors.RequestError, HTTPException, Exception], _error_response),
        )

    async def _generate(self, body_type: type[GenerationBody], http: Request) -> Response:
        raw = await self._read_body(http)
        limits, small = self._cluster.limits(), len(raw) <= _INLINE_BYTES
        body = body_type.parse(raw) if small else await asyncio.to_thread(body_type.parse, raw)
        if body.model:
            self._check_model(body.model)
        plan = partial(self._plan, body, limits)
        if small and body.is_quick_to_plan and self._tokenizer.is_fast:
            request, jobs = plan()
        else:
            threads = None if body.is_quick_to_plan else self._slow_planners
            request, jobs = await asyncio.get_running_loop().run_in_executor(threads, plan)

        config, vocabulary = self._config, self._tokenizer.vocabulary
        generation = Generation(request, jobs, self._router.dispatcher, vocabulary)
        encoder = body.encoder(request, generation.id, config.model_name, vocabulary)
        kept_alive = config.sse_keep_alive_scope == "all" or jobs[0].rules.may_hold_output
        keep_alive_s = config.sse_keep_alive_ms / 1000 if kept_alive else 0
        return GenerationResponse(generation, encoder, stream=body.stream, keep_alive_s=keep_alive_s)

    async def _count_tokens(self, http: Request) -> Response:
        body = await asyncio.to_thread(CountTokensBody.parse, await self._read_body(http))
        ids, hidden = await asyncio.to_thread(lambda: self._planner.prompt_ids(body.to_request()))
        return JsonResponse({"input_tokens": len(ids) - hidden})

    def _plan(self, body: GenerationBody, limits: Limits) -> tuple[GenerationRequest, list[Job]]:
        request = body.to_request()
        return request, self._planner.plan(request, limits)

    async def _models(self, _: Request) -> Response:
        return JsonResponse({"object": "list", "data": [self._model_card()]})

    async def _model(self, http: Request) -> Response:
        self._check_model(http.path_params["name"])
        return JsonResponse(self._model_card())

    def _model_card(self) -> dict[str, Any]:
        limits = self._router.membership.limits
        return {
            "id": self._config.model_name,
            "object": "model",
            "created": self._started,
            "owned_by": "kvrelay",
            "max_model_len": limits.max_model_len if limits else None,
        }

    def _check_model(self, name: str) -> None:
        if name != self._config.model_name:
            raise errors.ModelNotFoundError(
                f"The model {name[:200]!r} is not served here. This server has {self._config.model_name!r}.",
                param="model",
            )

    async def _read_body(self, http: Request) -> bytes:
        limit = self._config.max_request_bytes
        too_large = errors.BodyTooLargeError(f"The request body is larger than the limit of {limit} bytes.")
        if int(http.headers.get("content-length", 0)) > limit:
            raise too_large
        body = bytearray()
        try:
            async for piece in http.stream():
                body += piece
                if len(body) > limit:
                    raise too_large
        except ClientDisconnect:
            raise errors.InvalidRequestError("The request body was cut off.") from None
        return bytes(body)

    def _with_key(self, endpoint: Endpoint) -> Endpoint:
        key = self._config.api_key

        async def checked(http: Request) -> Response:
            scheme, _, token = http.headers.get("authorization", "").partition(" ")
            offered = [token.strip() if scheme.lower() == "bearer" else "", http.headers.get("x-api-key", "")]
            if key and not any(hmac.compare_digest(text.encode("latin-1"), key.encode()) for text in offered):
                raise errors.AuthenticationError("Send this server's key as `Authorization: Bearer` or `x-api-key`.")
            return await endpoint(http)

        return checked


async def _error_response(http: Request, error: Exception) -> Response:
    headers = None
    if isinstance(error, errors.RequestError):
        reported = error
    elif isinstance(error, HTTPException):
        reported = errors.InvalidRequestError(f"{error.detail}: {http.method} {http.url.path[:200]}")
        reported.status, headers = error.status_code, error.headers
    else:  # Starlette raises it again afterwards, which logs it.
        reported = errors.RequestError("The server met an error of its own. Its log has the details.")
    return JsonResponse(error_body(reported), reported.status, headers)
