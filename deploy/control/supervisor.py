"""Keeps each member running, by a task of its own: watch it, kill it, wait, start it again."""

import asyncio
import logging
import time
from collections.abc import Callable, Coroutine
from functools import partial
from math import inf
from typing import Any

from ray.exceptions import RayActorError

from kvrelay.deploy.control.worker_start import WorkerStarter
from kvrelay.deploy.runtime.actors import Phase
from kvrelay.deploy.runtime.health import (
    STARTING_TIMEOUT_S,
    LostError,
    Silence,
    listen_to_beats,
    listen_to_engine,
    race,
    raise_after,
    watch_answers,
)
from kvrelay.deploy.runtime.launcher import Launcher, describe
from kvrelay.deploy.runtime.roster import Board, Entry, FrontendEntry, WorkerEntry, is_serving
from kvrelay.deploy.runtime.updates import FrontendStatus

logger = logging.getLogger(__name__)
logger.setLevel(logging.INFO)

_FIRST_BACK_OFF_S = 0.5
_MAX_BACK_OFF_S = 30.0
_STABLE_S = 10.0  # A member that has served this long is restarted at once.
_PULSE_S = 10.0  # The longest that a dead controller's call keeps one of an actor's threads.
_KEPT_FAILURES = 256
_JOINING = "joining"  # A warning's subject.
_WARNING_S = 120.0


class Supervisor:
    """Takes the members as the roster has them, so it adopts a dead controller's just as it does new ones."""

    def __init__(self, launcher: Launcher, board: Board) -> None:
        self._launcher = launcher
        self._board = board
        self._roster = board.roster
        self._tasks: set[asyncio.Task[None]] = set()
        self._starter = WorkerStarter(launcher, board)
        board.warn(_JOINING, None)
        places = launcher.places(self._roster.current_set)
        for name in places.groups.keys() - {it.id for it in self._roster.workers}:  # It was about to be hired.
            places.release(WorkerEntry(name, "decode"))
        entries: list[Entry] = [*self._roster.workers, *self._roster.frontends]
        for entry in entries:
            # How far it got is known only to the controller that died. A frontend may have streams, so it is kept.
            if entry.state == "starting" and not (isinstance(entry, FrontendEntry) and launcher.find(entry)):
                self._lose(entry)
            self.run(self._keep(entry))

    def run(self, job: Coroutine[Any, Any, None]) -> None:
        self._tasks.add(asyncio.create_task(job))

    def hire(self, entries: list[WorkerEntry]) -> None:
        self._roster.workers += entries
        self._board.publish()
        for entry in entries:
            self.run(self._keep(entry))

    def check(self) -> None:
        """Raises if a task has crashed. A new controller is the remedy."""
        for task in [task for task in self._tasks if task.done()]:
            self._tasks.remove(task)
            task.result()

    async def drain(self) -> None:
        """Every port stays open, and refuses, until the last frontend has finished its requests."""
        self._roster.closing = True
        self._board.publish()
        for entry in self._roster.frontends:
            if entry.state == "starting":
                self._launcher.kill(entry)
        await self._on_frontends(lambda actor: actor.finish_requests.remote())
        await self._on_frontends(lambda actor: actor.drain.remote())
        await self._board.until(lambda: not self._roster.replicas)

    async def wait_until_connected(self) -> None:
        update = self._roster.update_for(None)
        await self._on_frontends(lambda actor: actor.update.remote(update))
        await self._on_frontends(lambda actor: actor.wait_until_connected.remote())

    async def _on_frontends(self, call: Callable[[Any], Any]) -> None:
        """The call to one that is frozen ends when its task kills it."""
        found = (self._launcher.find(entry) for entry in self._roster.frontends if is_serving(entry))
        await asyncio.gather(*(call(actor) for actor in found if actor), return_exceptions=True)

    async def _keep(self, entry: Entry) -> None:
        back_off_s = 0.0
        while self._is_wanted(entry) or is_serving(entry):
            ready_at, delay_s = None, 0.0
            try:
                if not is_serving(entry):
                    await race(self._restart(entry), self._until_dismissed(entry))
                if is_serving(entry):
                    ready_at = time.monotonic()
                    await self._watch(self._launcher.find_ranks(entry), entry)
                    logger.info("%s has drained.", entry.id)
            except Exception as error:
                if ready_at is not None and time.monotonic() - ready_at >= _STABLE_S:
                    back_off_s = 0.0
                delay_s, back_off_s = back_off_s, min(max(2 * back_off_s, _FIRST_BACK_OFF_S), _MAX_BACK_OFF_S)
                event, reason = "failed to restart" if ready_at is None else "was lost", describe(error).rstrip(".")
                entry.problem = f"It {event}: {reason}."
                if isinstance(entry, WorkerEntry) and entry.is_new:
                    event, entry.leaving = "could not join", True
                    self._board.failures = [*self._board.failures[-_KEPT_FAILURES:], (entry.id, reason)]
                    self.run(self._warn_for_a_while(f"{entry.id} {event}: {reason}."))
                then = f" It restarts {f'in {delay_s:g} s' if delay_s else 'now'}." if self._is_wanted(entry) else ""
                logger.error("%s %s: %s.%s", entry.id, event, reason, then)
            if not self._is_wanted(entry):
                break
            self._lose(entry)
            await race(asyncio.sleep(delay_s), self._until_dismissed(entry))
        self._remove(entry)

    async def _warn_for_a_while(self, warning: str) -> None:
        """A new worker that cannot start leaves the roster, and takes its `problem` with it."""
        self._board.warn(_JOINING, warning)
        await asyncio.sleep(_WARNING_S)
        if self._roster.warnings.get(_JOINING) == warning:
            self._board.warn(_JOINING, None)

    def _is_wanted(self, entry: Entry) -> bool:
        """A frontend that drains has its successor already."""
        if isinstance(entry, WorkerEntry):
            return entry.is_staying
        return not (self._roster.closing or entry.state == "draining")

    async def _until_dismissed(self, entry: Entry) -> None:
        await self._board.until(lambda: isinstance(entry, WorkerEntry) and entry.leaving)

    def _timeout_s(self, entry: Entry) -> float:
        launch = self._roster.launch_of(entry.worker_set) if isinstance(entry, WorkerEntry) else self._roster.launch
        return launch.config.worker_timeout_s

    def _lose(self, entry: Entry) -> None:
        # Only its death ends the reads that peers have open on a worker, and takes a frontend off the port.
        self._launcher.kill(entry)
        entry.state = "lost"
        if isinstance(entry, WorkerEntry):
            entry.role, entry.next_role = entry.next_role or entry.role, None
            entry.progress = None
            self._board.forget(entry.id)
        self._board.publish()

    def _remove(self, entry: Entry) -> None:
        if entry.state != "lost":  # A successor that never started has the name of the frontend that drains.
            self._launcher.kill(entry)
        if isinstance(entry, WorkerEntry):
            self._launcher.places(entry.worker_set).release(entry)
            self._roster.workers.remove(entry)
            self._roster.warnings.pop(entry.id, None)
            self._board.forget(entry.id)
        else:
            self._board.frontend_statuses.pop((entry.id, entry.restarts), None)
        self._roster.frontends = [other for other in self._roster.frontends if other is not entry]
        self._board.publish()

    async def _restart(self, entry: Entry) -> None:
        is_new, jobs = isinstance(entry, WorkerEntry) and entry.is_new, []
        if entry.state != "starting" or not all(ranks := self._launcher.find_ranks(entry)):
            entry.state, entry.pid, entry.restarts = "starting", 0, entry.restarts + (not is_new)
            if isinstance(entry, WorkerEntry):
                entry.rank_pids = []
            self._board.publish()  # First, so that no actor exists which the saved roster does not name.
            if isinstance(entry, WorkerEntry):
                await self._place(entry)
            ranks = self._launcher.spawn(entry)
        if isinstance(entry, WorkerEntry):
            jobs.append(self._launcher.places(entry.worker_set).watch(entry))
        silence = Silence(max(STARTING_TIMEOUT_S, self._timeout_s(entry)))
        jobs += [watch_answers(ranks, silence), _give_up(entry, silence)]
        await race(self._start(ranks, entry), *jobs)
        entry.state, entry.problem = "ready", None
        if isinstance(entry, WorkerEntry):
            entry.is_new = False
        self._board.publish()
        logger.info("%s is ready%s.", entry.id, "" if is_new else " again")

    async def _place(self, entry: WorkerEntry) -> None:
        """Reserves its devices. A worker that has served before waits for them without a limit."""

        def report(shortage: str) -> None:
            if self._board.warn(entry.id, shortage):
                logger.warning("%s is waiting for a node. %s", entry.id, shortage)

        def is_room_coming() -> bool:
            return any(other.leaving for other in self._roster.workers)

        config = self._roster.versions[self._roster.target].launch.config
        patience_s = config.placement_timeout_s if entry.is_new else inf
        await self._launcher.places(entry.worker_set).reserve([entry], patience_s, report, is_room_coming)
        self._board.warn(entry.id, None)

    async def _start(self, ranks: list[Any], entry: Entry) -> None:
        await self._launcher.locate(ranks, entry)
        self._board.publish()
        if isinstance(entry, FrontendEntry):
            started = await ranks[0].start.remote(self._roster.update_for(None))
            entry.address, entry.peer_address, entry.limits_address, _ = started
        else:
            await self._starter.start(ranks, entry)

    async def _watch(self, ranks: list[Any], entry: Entry) -> None:
        """Returns when it has drained, and raises when it is lost. The driver rank notices if a further one freezes."""
        if not all(ranks):
            raise _died(ranks.index(None))
        actor = ranks[0]
        silence, secret = Silence(self._timeout_s(entry)), self._roster.secret
        if isinstance(entry, WorkerEntry):
            hear = partial(self._board.hear, entry.id)
            jobs = [listen_to_engine(entry.targets.values(), secret, silence, hear), self._dismiss(actor, entry)]
            jobs += [_follow_rank(ranks, rank) for rank in range(1, len(ranks))]
        else:
            jobs = [listen_to_beats(entry.address, secret, silence), self._inform(actor, entry)]
        await race(self._follow(actor, entry), raise_after(silence, "it made no progress"), *jobs)

    async def _follow(self, actor: Any, entry: Entry) -> None:
        phase: Phase = "running"
        while phase != "drained":
            phase = await actor.pulse.remote(phase, _PULSE_S)
            if phase == "failed":
                raise LostError(await actor.cause.remote())
            if phase != "running" and entry.state == "ready":
                self._note_drain(entry)

    async def _dismiss(self, actor: Any, entry: WorkerEntry) -> None:
        await self._until_dismissed(entry)
        await actor.leave.remote()
        await asyncio.Future()  # `_follow` sees the end.

    def _note_drain(self, entry: Entry) -> None:
        logger.info("%s is draining.", entry.id)
        entry.state = "draining"
        # A frontend has left the port by now. A worker's successor must wait for its memory.
        if isinstance(entry, FrontendEntry):
            successor = FrontendEntry(entry.id, entry.node, 0, "lost", entry.restarts)
            self._roster.frontends.insert(self._roster.frontends.index(entry) + 1, successor)
            self.run(self._keep(successor))
        self._board.publish()

    async def _inform(self, frontend: Any, entry: FrontendEntry) -> None:
        """One call at a time, so that no update overtakes another, and a frozen frontend holds up only its own."""
        status: FrontendStatus | None = None
        while True:
            serial = self._board.serial
            status = await frontend.update.remote(self._roster.update_for(status))
            self._board.frontend_statuses[entry.id, entry.restarts] = status
            await self._board.update_due(serial)


async def _follow_rank(ranks: list[Any], rank: int) -> None:
    """Raises when it dies. If it is told to stop, as when its node shuts down, the whole worker drains."""
    phase: Phase = "running"
    while True:
        try:
            phase = await ranks[rank].pulse.remote(phase, _PULSE_S)
        except RayActorError:
            raise _died(rank) from None
        if phase == "draining":
            await ranks[0].leave.remote()


async def _give_up(entry: Entry, silence: Silence) -> None:
    try:
        await raise_after(silence, "it did not answer")
    except LostError:
        if entry.pid:
            raise
        raise LostError(
            f"Ray did not start its process in {silence.timeout_s:g} s. "
            "The usual cause is that the node's temporary folder is full or has been deleted"
        ) from None


def _died(rank: int) -> LostError:
    return LostError(f"the process of its rank {rank} died" if rank else "its process died")
