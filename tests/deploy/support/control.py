"""The real controller, with stand-ins for Ray, for the workers' processes and for one frontend."""

import asyncio
from dataclasses import replace
from types import SimpleNamespace

from kvrelay.cli.commands.apply import change_request, keys_alone
from kvrelay.core.config import ServeConfig
from kvrelay.core.errors import StartupError
from kvrelay.core.protocol.membership import FrontendMember, Limits
from kvrelay.deploy.control import controller, link_speeds, making_room, pools, rollout, supervisor
from kvrelay.deploy.control.startup import Startup
from kvrelay.deploy.launch.launch_config import prepare
from kvrelay.deploy.runtime import roster
from kvrelay.deploy.runtime.resource_requests import Node, ResourceRequest
from kvrelay.deploy.runtime.updates import FrontendStatus


class Control:
    """One node with `seats` devices. Set `fails` and `dies` to functions of a worker and its settings."""

    def __init__(self, patch, model, seats=99, transport=None, **settings):
        self.seats, self.held, self._waiting, self._store = seats, {}, {}, {}
        self.fails = self.dies = lambda entry, config: False
        self.unloadable, self.may_start, self.fewest_ready = set(), asyncio.Event(), 99
        self.may_start.set()
        self._stand_in(patch)
        if transport:  # Only an engine that moves KV has links to measure.
            abilities = replace(ServeConfig(model=model, engine="sim").abilities, moves_kv=True)
            patch(ServeConfig, "abilities", abilities)
        self.launch = prepare(ServeConfig(model=model, engine="sim", ray_address="auto", host="0.0.0.0", **settings))
        first = Startup(self.launch).roster
        for entry in first.workers:
            entry.state, entry.is_new, self.held[entry.id] = "ready", False, entry.devices
        first.sets[0].is_open, first.sets[0].limits, first.sets[0].transport = True, Limits(9, 9), transport
        first.save()
        self.controller = controller.Controller(self.launch)
        self._frontend = asyncio.create_task(self._follow())

    @property
    def roster(self):
        return self.controller._take_over().roster

    @property
    def workers(self):
        configs = (self.roster.launch_of(it.worker_set).config for it in self.roster.workers)
        return sorted(
            ((it.role, it.state, of.kv_blocks) for it, of in zip(self.roster.workers, configs, strict=True)), key=str
        )

    @property
    def ids(self):
        return {it.id for it in self.roster.workers}

    async def begin(self, *, allow_downtime=False, **settings):
        await self.controller.supervise()
        named = {field: (value, field) for field, value in settings.items()}
        return await self.controller.begin_change(
            change_request(await self.controller.settings(), named, allow_downtime)
        )

    async def change_key(self, key):
        """During a change. False if there is none."""
        await self.controller.supervise()
        now = await self.controller.settings()
        configs = keys_alone(now, {"api_key": (key, "")})
        return bool(configs) and await self.controller.change_keys(now.version, configs)

    async def finish(self, begun):
        """The cause if it failed."""
        outcome = begun if isinstance(begun, StartupError) else await self.controller.finish_change(begun.number)
        await self.controller.supervise()  # No task has crashed.
        return str(outcome) if isinstance(outcome, StartupError) else None

    async def apply(self, **settings):
        return await self.finish(await self.begin(**settings))

    async def undo(self):
        return await self.finish(await self.controller.undo_change(False))

    async def until(self, condition):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.001)

    async def replace_controller(self):
        """The old one gets no chance to tidy up."""
        saved = dict(self._store), dict(self.held), dict(self._waiting)
        for task in (tasks := asyncio.all_tasks() - {asyncio.current_task(), self._frontend}):
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        self._store.update(saved[0])
        self.held, self._waiting, self.controller = *saved[1:], controller.Controller(self.launch)
        await self.controller.supervise()

    # As the launcher, and as its `Places`.

    def places(self, number):
        config = self.roster.launch_of(number).config if self.controller._running else self.launch.config
        return SimpleNamespace(
            groups=self.held | self._waiting,
            request_for=lambda role: ResourceRequest(config.devices_of(role), {"seat": 1}, {}),
            may_switch=lambda worker, role: worker.devices == config.devices_of(role),
            bundles_of=lambda worker: [("node", {"seat": 1})] * self.held.get(worker.id, 0),
            release=self._release,
            reserve=self._reserve,
        )

    def kill(self, entry):
        pass

    def find_ranks(self, entry):
        return []

    async def has_current_weights(self, number):
        return True

    def _release(self, worker):
        self.held.pop(worker.id, None)
        self._waiting.pop(worker.id, None)
        self._schedule()

    def _schedule(self):
        for name, devices in list(self._waiting.items()):
            if sum(self.held.values()) + devices <= self.seats:
                self.held[name] = self._waiting.pop(name)

    async def _reserve(self, workers, patience_s, report, is_room_coming=lambda: False):
        (worker,) = workers
        if worker.id not in self.held:
            self._waiting[worker.id] = worker.devices
            self._schedule()
        if worker.id not in self.held and not is_room_coming():
            report("It has no place.")
        await self.until(lambda: worker.id in self.held or not (patience_s or is_room_coming()))
        if worker.id not in self.held:
            raise StartupError("It has no place.")

    async def _follow(self):
        member, status = FrontendMember("f0", "node", 1, "ready"), FrontendStatus()
        while True:
            await asyncio.sleep(0.001)
            if update := await self.controller.follow(self.launch.secret, member, status, -1):
                numbers, members = {it.number for it in update.membership.versions}, update.membership
                loaded = {number: {"template": None} for number in numbers - self.unloadable}
                status = FrontendStatus(
                    members.serial, numbers, loaded, dict.fromkeys(self.unloadable, "No such file.")
                )
                serving = {it.worker_set for it in members.versions if it.is_open}
                ready = sum(it.state == "ready" and it.worker_set in serving for it in members.workers)
                self.fewest_ready = min(self.fewest_ready, ready)

    def _stand_in(self, patch):
        async def start(keeper, entry):
            entry.state, entry.restarts = "starting", entry.restarts + (not entry.is_new)
            keeper._board.publish()
            await keeper._place(entry)
            await asyncio.sleep(0.005)
            await self.may_start.wait()
            if self.fails(entry, keeper._roster.launch_of(entry.worker_set).config):
                raise StartupError("It is broken")
            keeper._roster.sets[entry.worker_set].limits = Limits(9, 9)
            entry.state, entry.is_new = "ready", False
            keeper._board.publish()

        async def watch(keeper, _, entry):
            await self.until(
                lambda: entry.leaving or self.dies(entry, keeper._roster.launch_of(entry.worker_set).config)
            )
            if not entry.leaving:
                raise StartupError("It died")

        async def soon(value):
            return await asyncio.sleep(0.02, value)

        def put(key, value, overwrite):
            self._store[key] = value

        patch(roster, "store_put", put)
        patch(roster, "store_get", self._store.get)
        patch(controller, "Launcher", lambda _: self)
        patch(controller, "log_as", lambda *_: None)
        patch(controller, "follow_evictions", lambda *_: soon(None))
        patch(making_room, "usable_nodes", lambda: {"node": Node("node", {"seat": self.seats}, {})})
        patch(making_room, "free_resources", lambda: {"node": {"seat": self.seats - sum(self.held.values())}})
        patch(rollout, "load_model", lambda _: SimpleNamespace(family=SimpleNamespace(summary={})))
        patch(rollout, "_ASKING_S", 0.001)
        patch(supervisor, "_MAX_BACK_OFF_S", 0.001)
        patch(supervisor.Supervisor, "_restart", start)
        patch(supervisor.Supervisor, "_watch", watch)
        patch(pools.Pools, "_find_silent", lambda _: soon(set()))
        patch(link_speeds.Links, "_read", lambda *_: soon(1e9))
