"""A background task that dies fails its process's health check."""

import asyncio
import signal
import threading
from concurrent.futures import Future
from types import SimpleNamespace
from unittest import mock

import pytest

from kvrelay.benchmarks.harness.random_model import write_checkpoint
from kvrelay.core.config import ServeConfig
from kvrelay.core.process import background
from kvrelay.core.protocol.membership import Membership
from kvrelay.deploy import serve_frontend
from kvrelay.deploy.launch.launch_config import prepare
from kvrelay.deploy.runtime import actors
from kvrelay.deploy.runtime.updates import Update


@pytest.fixture(autouse=True)
def own_health(monkeypatch):
    monkeypatch.setattr(background, "failure", Future())


def test_a_thread_that_dies_fails_its_actor_with_the_cause_and_not_the_message(monkeypatch, caplog):
    for module, name in ((actors, "log_as"), (actors, "freeze_heap"), (signal, "signal"), (threading, "Timer")):
        monkeypatch.setattr(module, name, mock.Mock())
    actor, done, secret = actors.WorkerActor("w0", "text"), threading.Event(), "a prompt"
    actor._serve(done.wait, done.set)
    background.start_thread("quiet", lambda: None).join()
    assert actor.pulse("running", 0) == "running"
    background.start_thread("reads", lambda: {}[secret]).join()
    assert actor.pulse("running", 0) == "failed"
    assert actor.cause() == "its background task 'reads' died of KeyError"
    assert "KeyError" in caplog.text and secret not in caplog.text


def test_a_frontend_on_serve_that_can_no_longer_follow_the_controller_is_unhealthy(monkeypatch, tmp_path):
    launch = prepare(ServeConfig(model=str(write_checkpoint(tmp_path, {"vocab_size": 256})), engine="sim"))
    replica = SimpleNamespace(replica_id=SimpleNamespace(unique_id="f0"))
    monkeypatch.setattr(serve_frontend.serve, "get_replica_context", lambda: replica)
    monkeypatch.setattr(serve_frontend.node, "settle_in", lambda launch, **_: launch)
    monkeypatch.setattr(serve_frontend.node, "address", lambda: "127.0.0.1")
    for name in ("log_as", "freeze_heap"):
        monkeypatch.setattr(serve_frontend, name, mock.Mock())

    async def run():
        answers = asyncio.Queue()
        for answer in (Update(Membership(), {0: launch}), Update(Membership(), {})):
            answers.put_nowait(answer)

        class Frontend(serve_frontend.Frontend):
            __del__ = object.__init__  # Only Serve would await it.

            async def _call(self, *_):
                return await answers.get()

        await (frontend := Frontend.__new__(Frontend)).__init__(launch.config)
        await frontend.check_health()
        answers.put_nowait("no update that it can read")
        await asyncio.wait([frontend._following])
        frontend._replica.close()
        with pytest.raises(RuntimeError, match="'following the controller' died of AttributeError"):
            await frontend.check_health()

    asyncio.run(run())
