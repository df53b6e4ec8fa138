"""Drains, failing restarts and a frozen controller, in a real cluster on the simulated engine."""

import os
import signal
import time
from contextlib import suppress

import httpx
import psutil
import pytest

from kvrelay.benchmarks.harness.random_model import write_checkpoint
from kvrelay.benchmarks.harness.server import serve
from tests.support.clients import (
    Stream,
    kvrelay,
    member,
    survivors,
    wait_for,
    wait_for_restart,
    wait_until_idle,
    workers,
)
from tests.support.node_files import hide

FLAGS = "--engine sim --disagg always --worker-timeout-s 4 --drain-timeout-s 120 --sim-prefill-tokens-per-s 1000"
SCRIPT = " ".join(map(str, range(100)))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("model"), {"vocab_size": 256})


@pytest.fixture(scope="module")
def server(model):
    with serve(str(model), *FLAGS.split(), "--step-timeout-s", "7") as server:
        yield server


def scripted(server, **body):
    return Stream(server, sim_output=SCRIPT, max_tokens=1000, **body)


def logged(server, words):
    return server.log.read_text().count(words)


def test_sigterm_drains_a_worker_and_it_is_replaced(server):
    old, stream, endless = member(server, "w1"), scripted(server).read(2), Stream(server, max_tokens=30_000).read(2)
    (process := psutil.Process(old["pid"])).terminate()
    wait_for(lambda: member(server, "w1")["state"] == "draining")
    assert scripted(server).read().chunks[-1]["kvrelay"]["decode_worker"] == "w0"
    assert stream.read().text == SCRIPT and stream.chunks[-1]["kvrelay"]["migrations"] <= 1
    assert wait_for_restart(server, old)["restarts"] == old["restarts"] + 1, "it waited for a stream that never ends"
    assert member(server, "w0")["running"] == 1
    endless.close()
    assert not survivors([process]) and logged(server, "w1 has drained") == 1


def test_sigterm_hands_a_frontends_port_to_a_successor_while_it_finishes_its_streams(server):
    old, stream, endless = member(server, "f0"), scripted(server).read(2), Stream(server, max_tokens=30_000).read(2)
    (process := psutil.Process(old["pid"])).terminate()
    wait_for_restart(server, old)
    states = [(it["id"], it["state"]) for it in httpx.get(f"{server.url}/cluster").json()["frontends"]]
    assert states == [("f0", "draining"), ("f0", "ready")]
    assert [it.read().text for it in (stream, scripted(server))] == [SCRIPT] * 2
    assert survivors([process])
    endless.close()
    wait_for(lambda: not survivors([process]) and len(httpx.get(f"{server.url}/cluster").json()["frontends"]) == 1)


def test_a_step_longer_than_the_worker_timeout_is_no_freeze(server):
    before = [worker["pid"] for worker in workers(server)]
    assert scripted(server, prompt="a" * 6000).read().chunks[-1]["kvrelay"]["migrations"] == 0
    assert [worker["pid"] for worker in workers(server)] == before


def test_a_request_whose_step_is_stuck_on_every_worker_is_stopped(server):
    before = sum(worker["restarts"] for worker in workers(server))
    stream = scripted(server, prompt="b" * 8100).read()
    assert "on the last of 3 tries" in stream.chunks[-1]["error"]["message"] and not stream.done
    wait_for(lambda: all(worker["state"] == "ready" for worker in workers(server)), 60)
    assert sum(worker["restarts"] for worker in workers(server)) - before in (3, 4)  # One more, for a hand-off.
    assert logged(server, "--step-timeout-s")


def test_a_stream_waits_for_a_restart_when_every_worker_is_dead(server):
    stream, old = scripted(server).read(2), workers(server)
    for worker in old:
        os.kill(worker["pid"], signal.SIGKILL)
    assert stream.read().text == SCRIPT and stream.done
    for worker in old:
        wait_for_restart(server, worker)


def test_a_restart_that_fails_says_why_and_is_tried_again(server, model):
    old, tokenizer = member(server, "w0"), model / "tokenizer.json"
    hidden = hide(server, tokenizer)
    os.kill(old["pid"], signal.SIGKILL)
    wait_for(lambda: logged(server, "w0 failed to restart") >= 2, 120)
    assert member(server, "w0")["state"] in ("lost", "starting")
    assert f"Cannot read {tokenizer}" in member(server, "w0")["problem"]
    assert scripted(server).read().text == SCRIPT
    hidden.rename(tokenizer)
    new = wait_for_restart(server, old)
    assert new["restarts"] >= old["restarts"] + 3 and new["problem"] is None


def test_a_frontend_whose_controller_died_during_its_start_keeps_its_streams(server):
    def titles():
        for process in server.processes():
            with suppress(psutil.Error):
                yield " ".join(process.cmdline())

    def answers():
        with suppress(httpx.TransportError):
            return httpx.get(f"{server.url}/health").status_code == 200

    old, controller, command = member(server, "f0"), server.controller(), psutil.Process(server.process.pid)
    os.kill(old["pid"], signal.SIGKILL)
    wait_for(lambda: any("FrontendActor.start" in title for title in titles()), 60)
    command.suspend()  # So that the next controller comes only once there is a stream.
    try:
        controller.kill()
        wait_for(answers, 60)
        endless = Stream(server, max_tokens=30_000).read(2)
    finally:
        command.resume()
    assert wait_for_restart(server, old)["restarts"] == old["restarts"] + 1
    assert sum(worker["running"] for worker in workers(server)) == 1
    endless.close()


def test_a_frozen_controller_is_replaced_and_nobody_is_blamed_for_it(server):
    before, controller = [member(server, name)["pid"] for name in ("w0", "w1", "f0")], server.controller()
    command = psutil.Process(server.process.pid)
    for process in (command, controller):  # With the command stopped too, this controller lives to wake up.
        process.suspend()
    assert [scripted(server).read().text for _ in range(3)] == [SCRIPT] * 3  # Twice the timeout.
    for process in (controller, command):
        process.resume()
    assert scripted(server).read().text == SCRIPT and server.controller() == controller

    controller.suspend()
    wait_for(lambda: not survivors([controller]) and server.controller(), 60)
    assert scripted(server).read().text == SCRIPT
    assert [member(server, name)["pid"] for name in ("w0", "w1", "f0")] == before
    wait_until_idle(server)


def test_with_its_controller_dead_the_command_still_drains_and_ends_long_requests_with_an_error(model):
    with serve(str(model), *FLAGS.split(), "--drain-timeout-s", "1", "--frontends", "2") as server:
        processes, endless = server.processes(), Stream(server, max_tokens=30_000).read(1)
        server.controller().kill()
        server.process.send_signal(signal.SIGINT)
        assert "shut down before the reply was finished" in endless.read().chunks[-1]["error"]["message"]
        assert server.process.wait(60) == 0 and not survivors(processes)


def test_scaling_down_gives_up_a_frozen_worker_although_it_seems_the_busiest(model):
    with serve(
        str(model), *["--engine", "sim", "--prefill", "0", "--decode", "3", "--worker-timeout-s", "20"]
    ) as server:
        stream = Stream(server, max_tokens=30_000).read(2)
        frozen = wait_for(lambda: next((worker for worker in workers(server) if worker["running"]), None))
        time.sleep(1)  # For the controller to hear of the stream too.
        psutil.Process(frozen["pid"]).suspend()
        healthy = {worker["pid"] for worker in workers(server)} - {frozen["pid"]}
        kvrelay("scale", "--port", str(httpx.URL(server.url).port), "--decode", "1")
        [left] = workers(server)
        assert left["pid"] in healthy and left["restarts"] == 0
        stream.close()


@pytest.mark.parametrize("name", ["raylet", "gcs_server"])
def test_when_ray_itself_dies_the_command_says_so_and_leaves_nothing(model, name):
    with serve(str(model), *FLAGS.split()) as server:
        processes = server.processes()
        next(process for process in processes if process.name() == name).kill()
        assert server.process.wait(60) == 1 and logged(server, f"error: Ray's {name} died")
        wait_for(lambda: not survivors(processes))
