"""A frontend's routers: one for each set of workers, so that no hand-off or migration ever leaves its set.

A cluster has several sets only while its workers are replaced by ones with other settings or another model.
"""

from kvrelay.core.config import ServeConfig
from kvrelay.core.errors import UnavailableError
from kvrelay.core.protocol.membership import Membership
from kvrelay.router.connections import Router
from kvrelay.router.counts import RouterCounts
from kvrelay.router.dispatch import Dispatcher
from kvrelay.router.fleet import WorkerView


class Routers:
    def __init__(self, secret: bytes) -> None:
        self.membership = Membership()
        self.counts = RouterCounts()
        self.by_set: dict[int, Router] = {}
        self.closed = False
        self._secret = secret

    @property
    def dispatchers(self) -> list[Dispatcher]:
        return [router.dispatcher for router in self.by_set.values()]

    @property
    def workers(self) -> list[WorkerView]:
        """Each worker's first target, whose `ranks` has any others."""
        return [ranks[0] for dispatcher in self.dispatchers for ranks in dispatcher.fleet.whole_workers]

    @property
    def num_open_requests(self) -> int:
        return sum(len(dispatcher.states) for dispatcher in self.dispatchers)

    def set_membership(self, membership: Membership, configs: dict[int, ServeConfig]) -> None:
        """`configs` has the settings of each set that is to have a router."""
        self.membership = membership
        for number in self.by_set.keys() - configs.keys():
            gone = self.by_set.pop(number)
            gone.dispatcher.closed = True
            gone.dispatcher.fail_all(UnavailableError("The workers that had the request were replaced."))
            gone.close()
        limits = {version.worker_set: version.limits for version in membership.versions}
        for number, config in configs.items():
            if number not in self.by_set:
                self.by_set[number] = Router(config, self._secret, self.counts)
            router, workers = self.by_set[number], [it for it in membership.workers if it.worker_set == number]
            router.dispatcher.closed = self.closed
            router.dispatcher.configure(config)
            if known := limits.get(number):
                router.set_limits(known)
            router.set_members(workers)

    def refuse_requests(self) -> None:
        self.closed = True
        for dispatcher in self.dispatchers:
            dispatcher.closed = True

    def close(self) -> None:
        for router in self.by_set.values():
            router.close()
