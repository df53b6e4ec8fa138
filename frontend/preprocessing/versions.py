"""The versions of the settings that a frontend has loaded, and the choice of one for each request.

A request keeps its version to its end: the tokenizer, the template, the parsers and the set of workers.
"""

from collections import Counter
from collections.abc import Sequence
from math import inf
from typing import NamedTuple

from kvrelay.core.errors import ModelNotFoundError, UnavailableError
from kvrelay.core.protocol.membership import Limits, Membership
from kvrelay.core.tenants import Tenant
from kvrelay.frontend.preprocessing.served_model import ServedModel
from kvrelay.router.dispatch import Dispatcher
from kvrelay.router.worker_sets import Routers

LOADING = "The workers are still loading the model."


class Backend(NamedTuple):
    """A version that takes new requests."""

    model: ServedModel
    limits: Limits
    worker_set: int
    dispatcher: Dispatcher


class Versions:
    """Use it on one event loop."""

    def __init__(self, routers: Routers, number: int, model: ServedModel) -> None:
        self.routers = routers
        self.loaded = {number: model}
        self.current = model  # Its API keys and its other frontend-wide settings are in force.
        self.backends: list[Backend] = []  # The newest first.
        self._unrouted = Counter[int]()  # By worker set: the requests that are being tokenised, and may go to it.
        self._held = Counter[ServedModel]()  # The same, by each version that has adapters.

    def set_membership(self, membership: Membership) -> None:
        """A version that is not loaded yet is left out. Call it again once it is."""
        known = [(it, model) for it in membership.versions if (model := self.loaded.get(it.number))]
        self.current = self.loaded.get(membership.versions[0].number, self.current)
        self.loaded = {version.number: model for version, model in known}
        # A set may have two versions, of which at most one is open.
        configs = {it.worker_set: model.config for it, model in sorted(known, key=lambda pair: pair[0].is_open)}
        self.routers.set_membership(membership, configs)
        self.backends = [
            Backend(model, version.limits, version.worker_set, self.routers.by_set[version.worker_set].dispatcher)
            for version, model in reversed(known)
            if version.is_open and version.limits
        ]

    def candidates(self) -> list[Backend]:
        """For a new request, the least busy first."""
        if not self.backends:
            is_loading = self.routers.membership.versions[0].limits is None
            raise UnavailableError(LOADING if is_loading else "No worker is ready.")
        return self.backends if len(self.backends) == 1 else sorted(self.backends, key=_load)

    def hold(self, candidates: Sequence[Backend], count: int) -> None:
        """Counts a request in (1) or out (-1) as it is tokenised, so that their last workers stay meanwhile."""
        for backend in candidates:
            self._unrouted[backend.worker_set] += count
            if backend.model.adapters:
                self._held += Counter({backend.model: count})  # This drops a count of 0, and so frees an old version.

    def busy_sets(self) -> list[int]:
        """The worker sets that have a request from this frontend, or may be about to get one."""
        routers = self.routers.by_set.items()
        return [number for number, router in routers if router.dispatcher.states or self._unrouted[number]]

    def busy_adapters(self) -> set[str]:
        """The digests of those that a request has, or may be about to get."""
        states = (state for dispatcher in self.routers.dispatchers for state in dispatcher.states.values())
        routed = {adapter.digest for state in states if (adapter := state.request.adapter)}
        return routed | {adapter.digest for model in self._held for adapter in model.adapters.values()}


def choose(candidates: Sequence[Backend], name: str | None, tenant: Tenant | None = None) -> Backend:
    """The first that has the model which a request names. An adapter goes before an alias. Safe on any thread."""
    for backend in candidates:
        if backend.model.adapter_for(name, tenant):
            return backend
    for backend in candidates:
        if not name or backend.model.answers_to(name):
            return backend
    raise not_served(name or "", [backend.model for backend in candidates], tenant)


def not_served(name: str, models: Sequence[ServedModel], tenant: Tenant | None = None) -> ModelNotFoundError:
    served = " and ".join(sorted({repr(model.config.model_name) for model in models}))
    has_adapters = any(model.adapter_for(it, tenant) for model in models for it in model.adapters)
    more = ", and the adapters that /v1/models lists" if has_adapters else ". --model-aliases gives it further names"
    return ModelNotFoundError(
        f"The model {name[:200]!r} is not served here. This server has {served}{more}.", param="model"
    )


def _load(backend: Backend) -> float:
    """Requests per device, over the workers that are not draining."""
    workers = [worker for pool in backend.dispatcher.fleet.open.values() for worker in pool]
    devices = sum(it.member.devices / len(it.ranks) for it in workers)
    return sum(it.requests for it in workers) / devices if workers else inf
