"""The first start and later ones, of workers whose engine is another program. The actors are stand-ins."""

import asyncio
from contextlib import nullcontext
from dataclasses import replace
from types import SimpleNamespace

import pytest

from kvrelay.core.config import ServeConfig
from kvrelay.core.errors import StartupError
from kvrelay.core.protocol.membership import Limits
from kvrelay.deploy.control import load_progress
from kvrelay.deploy.control.controller import Controller
from kvrelay.deploy.control.startup import Startup
from kvrelay.deploy.control.worker_start import WorkerStarter
from kvrelay.deploy.launch.launch_config import prepare
from kvrelay.deploy.runtime import placement, roster
from kvrelay.deploy.runtime.node import Placement
from tests.support.checkpoints import make_checkpoint

LIMITS = Limits(100, 9, 128, kv_format={"dtype": "bfloat16"})


class Actor:
    """Its load ends when the test lets it."""

    def __init__(self, limits=LIMITS, text=""):
        self.is_loading, self.may_end, self.sharers = False, asyncio.Event(), None
        self._answers = {"size_pool": (7, limits), "start": (["a", "b"], "nixl"), "progress": text}

    def __getattr__(self, method):
        async def remote(*arguments):
            if method == "check_room":
                (self.sharers,) = arguments
            if method == "load":
                self.is_loading = True
                await self.may_end.wait()
            return self._answers.get(method)

        return SimpleNamespace(remote=remote)


class Workers:
    """A prefill worker and a decode worker on one device. It stands in for the launcher."""

    def __init__(self, launch, device):
        self.startup, self.at = Startup(launch), Placement("node", 1, device, "auto")
        self.startup._launcher, self.roster = self, self.startup.roster
        self.starter = WorkerStarter(self, roster.Board(self.roster))
        for entry in self.roster.workers:
            entry.node, entry.device, entry.places = "node", device, [("node", device)]

    def loading(self, *_):
        return nullcontext()

    async def create_worker(self, *_):
        return [self.at]

    def start(self, actors, *, is_first):
        if is_first:
            return asyncio.ensure_future(self.startup._start_workers([[it] for it in actors], [[self.at]] * 2))
        return asyncio.gather(
            *(self.starter.start([it], to) for it, to in zip(actors, self.roster.workers, strict=False))
        )


@pytest.fixture
def workers(monkeypatch, tmp_path):
    monkeypatch.setattr(roster, "store_put", lambda *_, **__: None)
    monkeypatch.setattr(load_progress, "_ASKING_S", 0.001)
    launch = prepare(ServeConfig(model=str(make_checkpoint(tmp_path)), engine="sim"))
    return lambda device="cpu": Workers(launch, device)


def run(test):
    asyncio.run(asyncio.wait_for(test(), 20))


async def until(condition):
    while not condition():  # noqa: ASYNC110
        await asyncio.sleep(0.001)


def loaded(*limits):
    actors = [Actor(it) for it in limits]
    for actor in actors:
        actor.may_end.set()
    return actors


@pytest.mark.parametrize("is_first", [True, False])
@pytest.mark.parametrize("device", ["cpu", "cuda:0"])
def test_they_take_turns_only_on_a_gpu_and_each_knows_its_share(workers, device, is_first):
    async def test():
        cluster, actors = workers(device), [Actor(text="Loading\x1b shards:\n 40%"), Actor()]
        starting = cluster.start(actors, is_first=is_first)
        await until(lambda: cluster.roster.progress)
        assert [it.is_loading for it in actors] == [True, device == "cpu"]
        assert cluster.roster.membership.workers[0].progress == "Loading shards: 40%"
        assert not is_first or cluster.startup.stage.endswith("2 worker(s). w0: Loading shards: 40%.")
        for actor in actors:
            actor.may_end.set()
        await starting
        assert [it.sharers for it in actors] == [2, 2] and not cluster.roster.progress
        assert cluster.roster.workers[1].targets == {"w1/0": "a", "w1/1": "b"} and cluster.roster.sets[0].load_s

    run(test)


def test_a_silent_load_shows_its_minutes_to_whoever_waits_for_it(workers, monkeypatch):
    async def test():
        cluster, controller = workers(), object.__new__(Controller)
        pools = SimpleNamespace(under_way=lambda: ["w0 starts."])
        controller._running = SimpleNamespace(roster=cluster.roster, pools=pools)
        monkeypatch.setattr(load_progress, "time", SimpleNamespace(monotonic=iter([0, 59, *[1800] * 9999]).__next__))
        starting = cluster.start([Actor()], is_first=False)
        await until(lambda: cluster.roster.progress)
        assert await controller.stage() == "w0 starts. w0: loading (30 min)."
        starting.cancel()
        await asyncio.gather(starting, return_exceptions=True)

    run(test)


def test_a_first_start_is_refused_if_the_workers_chose_different_block_sizes(workers):
    async def test():
        with pytest.raises(StartupError, match="The decode worker w1 has KV blocks of 64 tokens"):
            await workers().start(loaded(LIMITS, Limits(100, 9, 64)), is_first=True)

    run(test)


@pytest.mark.parametrize(
    ("limits", "words"),
    [
        (Limits(99, 9, 128, kv_format=LIMITS.kv_format), "would hold 99 tokens, and requests may have 100"),
        (Limits(100, 9, 64, kv_format=LIMITS.kv_format), "blocks of 64 tokens"),
        (Limits(100, 9, 128, kv_format={"dtype": "fp8"}), "its dtype is fp8, and theirs is bfloat16"),
    ],
)
def test_a_restarted_worker_is_checked_again(workers, limits, words):
    async def test():
        cluster = workers()
        await cluster.start(loaded(LIMITS), is_first=False)
        assert (cluster.roster.sets[0].dtype, cluster.roster.workers[0].num_blocks) == ("bfloat16", 7)
        with pytest.raises(StartupError, match=words):
            await cluster.start(loaded(limits), is_first=False)
        assert cluster.roster.sets[0].limits == LIMITS

    run(test)


def test_a_worker_whose_engine_cannot_change_role_is_replaced(workers, monkeypatch):
    monkeypatch.setattr(placement, "_find_groups", lambda _: {})
    config, entry = (cluster := workers()).roster.config, cluster.roster.workers[0]
    assert placement.Places(config, 0).may_switch(entry, "decode")
    monkeypatch.setattr(ServeConfig, "abilities", replace(config.abilities, changes_role=False))
    assert not placement.Places(config, 0).may_switch(entry, "decode")
