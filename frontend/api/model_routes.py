"""/v1/models, in a shape that OpenAI's and Anthropic's clients both read."""

import time
from datetime import UTC, datetime
from typing import Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from kvrelay.frontend.http.delivery import JsonResponse
from kvrelay.frontend.preprocessing.served_model import ServedModel
from kvrelay.frontend.preprocessing.versions import Versions, not_served


class ModelRoutes:
    """A handler's docstring is its description in /openapi.json."""

    def __init__(self, versions: Versions) -> None:
        self._versions = versions
        self._started = int(time.time())
        self.routes = [Route("/v1/models", self._list), Route("/v1/models/{name:path}", self._retrieve)]

    async def _list(self, _: Request) -> Response:
        """The model under each of its names, in a shape that OpenAI's and Anthropic's clients both read."""
        names = list(dict.fromkeys(name for model in self._lengths() for name in model.names))
        page = {"has_more": False, "first_id": names[0], "last_id": names[-1]}
        return JsonResponse({"object": "list", "data": list(map(self._card, names)), **page})

    async def _retrieve(self, http: Request) -> Response:
        """The model, by one of its names."""
        return JsonResponse(self._card(http.path_params["name"]))

    def _lengths(self) -> dict[ServedModel, int | None]:
        """The models that take requests, with the most tokens that each takes."""
        versions = self._versions
        return {it.model: it.limits.max_model_len for it in versions.backends} or {versions.current: None}

    def _card(self, name: str) -> dict[str, Any]:
        if not (lengths := {model: length for model, length in self._lengths().items() if model.answers_to(name)}):
            raise not_served(name, list(self._lengths()))
        length = min(filter(None, lengths.values()), default=None)
        return {
            "id": name,
            "object": "model",
            "created": self._started,
            "owned_by": "kvrelay",
            "max_model_len": length,
            # Anthropic's names.
            "type": "model",
            "display_name": next(iter(lengths)).config.model_name,
            "created_at": f"{datetime.fromtimestamp(self._started, UTC):%Y-%m-%dT%H:%M:%SZ}",
            "lifecycle": "active",
            "max_input_tokens": length,
        }
