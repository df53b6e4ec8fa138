"""Keeps each member running, by a task of its own: watch it, kill it, wait, start it again."""

import asyncio
import logging
import time
from collections.abc import Callable
from typing import Any

from kvrelay.deploy.actors import Phase
from kvrelay.deploy.health import (
    STARTING_TIMEOUT_S,
    LostError,
    Silence,
    listen_to_beats,
    listen_to_engine,
    race,
    raise_after,
)
from kvrelay.deploy.launcher import Launcher, describe
from kvrelay.deploy.roster import Entry, FrontendEntry, Roster, WorkerEntry, is_serving

logger = logging.getLogger(__name__)
logger.setLevel(logging.INFO)

_FIRST_BACK_OFF_S = 0.5
_MAX_BACK_OFF_S = 30.0
_STABLE_S = 10.0  # A member that has served this long is restarted at once.
_PULSE_S = 10.0  # The longest that a dead controller's call keeps one of an actor's threads.


class Supervisor:
    """Takes the members as the roster has them, so it adopts a dead controller's just as it does new ones."""

    def __init__(self, launcher: Launcher, roster: Roster) -> None:
        self._launcher = launcher
        self._config = launcher.plan.config
        self._roster = roster
        self._changed = asyncio.Event()  # Set, and replaced by a new one, at each change.
        self._tasks: set[asyncio.Task[None]] = set()
        roster.save()
        entries: list[Entry] = [*roster.workers, *roster.frontends]
        for entry in entries:
            self._adopt(entry)

    def check(self) -> None:
        """Raises if a member's task has crashed. A new controller is the remedy."""
        for task in [task for task in self._tasks if task.done()]:
            self._tasks.remove(task)
            task.result()

    async def drain(self) -> None:
        """Every port stays open, and refuses, until the last frontend has finished its requests."""
        self._roster.closing = True
        self._publish()
        for entry in self._roster.frontends:
            if entry.state == "starting":
                self._launcher.kill(entry)
        await self._on_frontends(lambda actor: actor.finish_requests.remote())
        await self._on_frontends(lambda actor: actor.drain.remote())

    async def wait_until_connected(self) -> None:
        await self._on_frontends(lambda actor: actor.wait_until_connected.remote())

    async def _on_frontends(self, call: Callable[[Any], Any]) -> None:
        """The call to one that is frozen ends when its task kills it."""
        found = (self._launcher.find(entry) for entry in self._roster.frontends if is_serving(entry))
        await asyncio.gather(*(call(actor) for actor in found if actor), return_exceptions=True)

    def _adopt(self, entry: Entry) -> None:
        self._tasks.add(asyncio.create_task(self._keep(entry)))

    async def _keep(self, entry: Entry) -> None:
        # How far it got is known only to the controller that died. A frontend may have streams, so it is kept.
        if entry.state == "starting" and not (isinstance(entry, FrontendEntry) and self._launcher.find(entry)):
            self._lose(entry)
        back_off_s = 0.0
        while self._is_wanted(entry) or is_serving(entry):
            ready_at, delay_s = None, 0.0
            try:
                actor = self._launcher.find(entry) if is_serving(entry) else await self._restart(entry)
                ready_at = time.monotonic()
                await self._watch(actor, entry)
                logger.info("%s has drained.", entry.id)
            except Exception as error:
                if ready_at is not None and time.monotonic() - ready_at >= _STABLE_S:
                    back_off_s = 0.0
                delay_s, back_off_s = back_off_s, min(max(2 * back_off_s, _FIRST_BACK_OFF_S), _MAX_BACK_OFF_S)
                event = "failed to restart" if ready_at is None else "was lost"
                plan = f" It restarts {f'in {delay_s:g} s' if delay_s else 'now'}." if self._is_wanted(entry) else ""
                logger.error("%s %s: %s.%s", entry.id, event, describe(error).rstrip("."), plan)
            if not self._is_wanted(entry):
                break
            self._lose(entry)
            await asyncio.sleep(delay_s)
        self._remove(entry)

    def _is_wanted(self, entry: Entry) -> bool:
        """A frontend that drains has its successor already."""
        return isinstance(entry, WorkerEntry) or not (self._roster.closing or entry.state == "draining")

    def _lose(self, entry: Entry) -> None:
        # Only its death ends the reads that peers have open on a worker, and takes a frontend off the port.
        self._launcher.kill(entry)
        entry.state = "lost"
        self._publish()

    def _remove(self, entry: Entry) -> None:
        if entry.state != "lost":  # A successor that never started has the name of the frontend that drains.
            self._launcher.kill(entry)
        self._roster.frontends = [other for other in self._roster.frontends if other is not entry]
        self._publish()

    async def _restart(self, entry: Entry) -> Any:
        if entry.state != "starting" or (actor := self._launcher.find(entry)) is None:
            entry.state, entry.pid, entry.restarts = "starting", 0, entry.restarts + 1
            self._publish()  # First, so that no actor exists which the saved roster does not name.
            actor = self._launcher.spawn(entry)
        silence = Silence(max(STARTING_TIMEOUT_S, self._config.worker_timeout_s))
        await race(self._start(actor, entry), _answers(actor, silence), raise_after(silence, "it did not answer"))
        entry.state = "ready"
        self._publish()
        logger.info("%s is ready again.", entry.id)
        return actor

    async def _start(self, actor: Any, entry: Entry) -> None:
        entry.node, entry.pid = await actor.locate.remote()
        self._publish()
        if isinstance(entry, FrontendEntry):
            entry.address, _ = await actor.start.remote(self._launcher.plan, self._roster.membership)
            return
        await self._launcher.create_worker(actor, entry, self._roster)
        await actor.check_room.remote(1)  # Those that share its device have taken their room already.
        await actor.load.remote()
        entry.address, _ = await actor.start.remote(entry.num_blocks)

    async def _watch(self, actor: Any, entry: Entry) -> None:
        """Returns when it has drained, and raises when it is lost."""
        if actor is None:
            raise LostError("its process died")
        silence, secret = Silence(self._config.worker_timeout_s), self._launcher.plan.secret
        if isinstance(entry, WorkerEntry):
            jobs = [listen_to_engine(entry.address, secret, silence)]
        else:
            jobs = [listen_to_beats(entry.address, secret, silence), self._inform(actor)]
        await race(self._follow(actor, entry), raise_after(silence, "it made no progress"), *jobs)

    async def _follow(self, actor: Any, entry: Entry) -> None:
        phase: Phase = "running"
        while phase != "drained":
            phase = await actor.pulse.remote(phase, _PULSE_S)
            if phase == "failed":
                raise LostError("it failed, and its log says why")
            if phase != "running" and entry.state == "ready":
                self._note_drain(entry)

    def _note_drain(self, entry: Entry) -> None:
        logger.info("%s is draining.", entry.id)
        entry.state = "draining"
        # A frontend has left the port by now. A worker's successor must wait for its memory.
        if isinstance(entry, FrontendEntry):
            successor = FrontendEntry(entry.id, entry.node, 0, "lost", entry.restarts)
            self._roster.frontends.insert(self._roster.frontends.index(entry) + 1, successor)
            self._adopt(successor)
        self._publish()

    async def _inform(self, frontend: Any) -> None:
        """One call at a time, so that no update overtakes another, and a frozen frontend holds up only its own."""
        while True:
            changed = self._changed
            await frontend.set_membership.remote(self._roster.membership)
            await changed.wait()

    def _publish(self) -> None:
        self._roster.save()
        self._changed.set()
        self._changed = asyncio.Event()


async def _answers(actor: Any, silence: Silence) -> None:
    while True:
        await actor.locate.remote()
        silence.end()
        await asyncio.sleep(1)
