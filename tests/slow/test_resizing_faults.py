"""What may happen in the middle of `kvrelay scale`, in a real cluster."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from kvrelay.benchmarks.harness.random_model import TINY_LLAMA, write_checkpoint
from kvrelay.benchmarks.harness.server import serve
from tests.support.clients import Stream, kvrelay, member, wait_for, wait_until_idle, workers
from tests.support.node_files import hide

FLAGS = "--engine sim --disagg always --decode 2 --router round-robin --drain-timeout-s 600 --max-num-seqs 2"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return str(write_checkpoint(tmp_path_factory.mktemp("model"), TINY_LLAMA))


@pytest.fixture(scope="module")
def server(model):
    with serve(model, *FLAGS.split()) as server:
        yield server


@pytest.fixture
def streams(server):
    """They fill both decode workers of a 1 + 2 cluster and do not end, so that a drain lasts. None may have failed."""
    kvrelay(*scale(server, 1, 2))
    streams = [Stream(server, max_tokens=100_000).read(2) for _ in range(4)]
    yield streams
    for stream in streams:
        assert not any("error" in chunk for chunk in stream.chunks)
        stream.close()


def scale(server, prefill, decode):
    return "scale", "--port", server.url.rpartition(":")[2], "--prefill", str(prefill), "--decode", str(decode)


def begin(server, prefill, decode):
    """The command, once it has said what it waits for."""
    command = [sys.executable, "-m", "kvrelay", *scale(server, prefill, decode)]
    process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert process.stdout.readline().startswith("w")
    return process


def ending(process):
    said = process.communicate(timeout=120)[0]
    assert "Traceback" not in said
    return process.returncode, said


def draining(server):
    return wait_for(lambda: [it for it in workers(server) if it["state"] == "draining"])[0]


def settles_at(server, prefill, decode):
    wanted = [("decode", "ready")] * decode + [("prefill", "ready")] * prefill
    return wait_for(lambda: sorted((it["role"], it["state"]) for it in workers(server)) == wanted, 120)


def go_on(server, streams):
    """The first of each worker is being decoded, and its client gets more than was on its way."""
    while len(streams) > 2:
        streams.pop().close()
    wait_for(lambda: sum(it["running"] for it in workers(server) if it["state"] != "lost") == 2, 60)
    return all(not stream.read(50).done for stream in streams)


def test_a_second_command_calls_a_role_change_back(server, streams):
    pids, first = [it["pid"] for it in workers(server)], begin(server, 2, 1)
    kvrelay(*scale(server, 1, 2))
    status, said = ending(first)
    assert status == 1 and "Another command has resized them since" in said
    assert settles_at(server, 1, 2) and [it["pid"] for it in workers(server)] == pids and go_on(server, streams)


@pytest.mark.parametrize("prefill", [1, 2], ids=["leaving", "changing role"])
def test_a_worker_dies_in_its_drain(server, streams, prefill):
    command = begin(server, prefill, 1)
    os.kill(draining(server)["pid"], signal.SIGKILL)
    assert ending(command)[0] == 0
    assert settles_at(server, prefill, 1) and go_on(server, streams)


def test_the_resizing_outlives_ctrl_c_and_the_controller(server, streams):
    command = begin(server, 3, 1)  # One changes role, and one joins.
    command.send_signal(signal.SIGINT)
    assert "The resizing goes on" in ending(command)[1]
    server.controller().kill()
    for stream in streams:
        stream.close()
    assert settles_at(server, 3, 1) and wait_until_idle(server)
    wait_for(lambda: sum(map(is_worker, server.processes())) == 4)


def is_worker(process):
    try:
        return " ".join(process.cmdline()).startswith("ray::WorkerActor")
    except psutil.Error:
        return False


def test_with_the_only_decode_worker_down_the_prefill_worker_takes_its_place_at_once(server, model):
    kvrelay(*scale(server, 1, 1))
    prefill, decode = sorted(workers(server), key=lambda it: it["role"], reverse=True)
    tokenizer = Path(model, "tokenizer.json")
    hidden = hide(server, tokenizer)
    try:
        os.kill(decode["pid"], signal.SIGKILL)
        wait_for(lambda: member(server, decode["id"])["state"] != "ready")
        endless = Stream(server, max_tokens=100_000).read(2)
        kvrelay(*scale(server, 0, 1))
    finally:
        hidden.rename(tokenizer)
    assert settles_at(server, 0, 1) and workers(server)[0]["pid"] == prefill["pid"]
    assert Stream(server, max_tokens=3).read().done and not endless.read(50).done
    endless.close()


def test_the_command_ends_when_the_cluster_is_stopped(server, streams):
    """The last on this cluster."""
    command = begin(server, 1, 1)
    server.process.send_signal(signal.SIGINT)
    status, said = ending(command)
    assert status == 1 and "The cluster is shutting down" in said


def test_new_cpu_workers_share_what_the_others_leave_and_give_the_same_tokens(model):
    with serve(model, "--load-format", "dummy", "--device", "cpu", "--prefill", "0", "--disagg", "always") as server:
        before = Stream(server, seed=1, max_tokens=20).read().text
        kvrelay(*scale(server, 2, 1))
        first, *joined = (it["kv_blocks"]["total"] for it in workers(server))
        # The first has 40% of the memory, the second 40% of the rest, and so on. Other programs move that a little.
        assert min(joined) < 0.8 * max(joined) and max(joined) < 0.8 * first
        after = Stream(server, seed=1, max_tokens=20).read()
        assert after.text == before and after.chunks[-1]["kvrelay"]["prefill_worker"]
        wait_until_idle(server)
