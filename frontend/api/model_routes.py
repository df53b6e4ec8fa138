"""/v1/models, in a shape that OpenAI's and Anthropic's clients both read."""

import time
from datetime import UTC, datetime
from typing import Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from kvrelay.core.errors import ForbiddenError
from kvrelay.core.tenants import Tenant
from kvrelay.frontend.http.delivery import JsonResponse
from kvrelay.frontend.http.middleware import VISIT
from kvrelay.frontend.preprocessing.served_model import ServedModel
from kvrelay.frontend.preprocessing.versions import Versions, not_served


class ModelRoutes:
    """A handler's docstring is its description in /openapi.json."""

    def __init__(self, versions: Versions) -> None:
        self._versions = versions
        self._started = int(time.time())
        self.routes = [Route("/v1/models", self._list), Route("/v1/models/{name:path}", self._retrieve)]
        self.routes += [
            Route(f"/v1/{verb}_lora_adapter", self._refuse_change, methods=["POST"], include_in_schema=False)
            for verb in ("load", "unload")
        ]

    async def _list(self, http: Request) -> Response:
        """The model under each of its names, and then its adapters, for OpenAI's and Anthropic's clients alike."""
        models, tenant = self._lengths(), http.scope[VISIT].tenant
        adapters = [name for model in models for name in model.adapters if model.adapter_for(name, tenant)]
        names = list(dict.fromkeys([*(name for model in models for name in model.names), *adapters]))
        page = {"has_more": False, "first_id": names[0], "last_id": names[-1]}
        return JsonResponse({"object": "list", "data": [self._card(name, tenant) for name in names], **page})

    async def _retrieve(self, http: Request) -> Response:
        """The model by one of its names, or an adapter."""
        return JsonResponse(self._card(http.path_params["name"], http.scope[VISIT].tenant))

    async def _refuse_change(self, _: Request) -> Response:
        """vLLM's route, which is refused."""
        raise ForbiddenError(
            "Adapters are not changed over the API. Run `kvrelay apply --config FILE`, with `lora-modules` in FILE."
        )

    def _lengths(self) -> dict[ServedModel, int | None]:
        """The models that take requests, with the most tokens that each takes."""
        versions = self._versions
        return {it.model: it.limits.max_model_len for it in versions.backends} or {versions.current: None}

    def _card(self, name: str, tenant: Tenant | None) -> dict[str, Any]:
        models = self._lengths()
        adapted = {model: length for model, length in models.items() if model.adapter_for(name, tenant)}
        if not (lengths := adapted or {model: length for model, length in models.items() if model.answers_to(name)}):
            raise not_served(name, list(models), tenant)
        base = next(iter(lengths)).config.model_name
        length = min(filter(None, lengths.values()), default=None)
        return {
            "id": name,
            "object": "model",
            "created": self._started,
            "owned_by": "kvrelay",
            "max_model_len": length,
            "parent": base if adapted else None,
            # Anthropic's names.
            "type": "model",
            "display_name": name if adapted else base,
            "created_at": f"{datetime.fromtimestamp(self._started, UTC):%Y-%m-%dT%H:%M:%SZ}",
            "lifecycle": "active",
            "max_input_tokens": length,
        }
