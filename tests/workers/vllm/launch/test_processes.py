"""Real workers, sockets and process groups, around `stand_in.py`."""

import json
import os
import shlex
import shutil
import subprocess
import sys
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path

import msgspec
import psutil
import pytest
import zmq

from kvrelay.core.checkpoints.checkpoint import Checkpoint
from kvrelay.core.errors import StartupError
from kvrelay.core.protocol import sockets, wire
from kvrelay.workers.collectives.group_errors import GroupBrokenError
from kvrelay.workers.vllm import messages
from kvrelay.workers.vllm.follower import VllmFollower
from kvrelay.workers.vllm.hub import Hub
from kvrelay.workers.vllm.launch.process import VllmProcess
from kvrelay.workers.vllm.worker import VllmWorker
from tests.support.adapters import pinned, quick_adapter
from tests.support.checkpoints import make_checkpoint
from tests.support.clients import survivors, wait_for
from tests.support.paths import ROOT
from tests.workers.vllm import recording
from tests.workers.vllm.setups import HOST, SECRET, make_setup

STAND_IN = [sys.executable, str(Path(__file__).with_name("stand_in.py"))]
OTHER_HOST = "127.0.0.2"
TWO_RANKS = {"vllm_args": "--data-parallel-size 2"}
PARENT = """
import os, sys
from kvrelay.workers.vllm.launch.process import VllmProcess
process = VllmProcess(sys.argv[1:], dict(os.environ), {}, 10)
input()
process.mark_serving()
print(flush=True)
input()
"""


class Rig(ExitStack):
    def __init__(self, folder, checkpoint):
        super().__init__()
        self.folder, self._checkpoint, self._python = folder, checkpoint, folder / "python"
        self._python.write_text(f'#!/bin/sh\nexec {shlex.join(STAND_IN)} "$@"\n')
        self._python.chmod(0o755)
        self.threads = self.enter_context(ThreadPoolExecutor())

    def worker(self, follower_host=None, **flags):
        flags["vllm_python"] = str(self._python)
        worker = self.enter_context(closing(VllmWorker(make_setup(self._checkpoint, **flags))))
        if follower_host:
            follower = VllmFollower(make_setup(self._checkpoint, rank=1, host=follower_host, **flags))
            self.following = self.threads.submit(follower.run, worker.open_group(HOST, SECRET), follower_host, SECRET)
        return worker

    def serve(self, worker):
        worker.load()
        worker.start(worker.size_pool(1)[0], HOST, SECRET)
        self.callback(worker.loop.drain, 0)
        return self.threads.submit(worker.loop.run)

    def process(self, timeout_s=10):
        return self.enter_context(closing(VllmProcess(STAND_IN, dict(os.environ), {}, timeout_s)))

    def node(self, rank=0):
        """What the stand-in has noted."""
        wait_for((notes := self.folder / f"node-{rank}").exists)
        return json.loads(notes.read_text())

    def family(self, rank=0):
        return list(map(psutil.Process, self.node(rank)["pids"]))

    def fail(self, rank, words):
        (draft := self.folder / "words").write_text(words)
        draft.rename(self.folder / f"last-words-{rank}")


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return Checkpoint.from_folder(make_checkpoint(tmp_path_factory.mktemp("model")))


@pytest.fixture
def rig(tmp_path, checkpoint, monkeypatch):
    monkeypatch.setenv("STAND_IN_NOTES", str(tmp_path))
    monkeypatch.setattr("kvrelay.workers.vllm.rank.check_vllm", lambda python, needs_nixl: recording.VERSION)
    for module in ("worker", "launch.group"):
        monkeypatch.setattr(f"kvrelay.workers.vllm.{module}.LOOK_EVERY_S", 0.02)
    with Rig(tmp_path, checkpoint) as rig:
        yield rig


def test_nothing_of_vllm_outlasts_a_parent_that_is_killed(rig, monkeypatch):
    monkeypatch.setenv("STAND_IN_SHARED_MEMORY", str(memory := Path("/dev/shm", f"psm_{uuid.uuid4().hex}")))
    rig.callback(memory.unlink, missing_ok=True)
    words = [sys.executable, "-c", PARENT, *STAND_IN]
    with subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0, cwd=ROOT) as parent:
        family, folder = rig.family(), Path(rig.node()["folder"])
        parent.stdin.write(b"\n")
        assert parent.stdout.readline() and memory.exists() and folder.stat().st_mode & 0o077 == 0
        family[0].suspend()
        parent.kill()
    wait_for(lambda: not (survivors(family) or folder.exists() or memory.exists()))
    assert (ROOT / "kvrelay/__init__.py").exists()  # The folder had a link to it.


def test_a_process_that_stays_frozen_is_a_problem_and_so_is_one_that_is_killed(rig):
    process = rig.process(timeout_s=0.1)
    front, _, grandchild = rig.family()
    process.mark_serving()
    assert process.problem() is None
    grandchild.suspend()
    assert wait_for(process.problem) == "one of its processes was frozen for 0.1 s"
    grandchild.resume()
    wait_for(lambda: process.problem() is None)
    front.kill()
    assert wait_for(process.problem) == "it was killed by SIGKILL, which usually means that memory ran out"


def test_a_failure_keeps_its_cause_if_the_news_that_vllm_serves_comes_after_it(rig):
    process = rig.process()
    rig.fail(0, "torch.OutOfMemoryError: CUDA out of memory.")
    wait_for(lambda: "CUDA" in process.log.cause())
    process.mark_serving()
    assert wait_for(process.problem) == "OutOfMemoryError: CUDA out of memory."


def test_a_failed_start_shows_its_progress_and_then_raises_one_error_with_vllms_cause(rig, caplog):
    (rig.folder / "slow").touch()
    loading = rig.threads.submit((worker := rig.worker()).load)
    wait_for(lambda: worker.progress == "vLLM is reading the weights, 50%")
    front = rig.family()[0]
    rig.fail(0, recording.read("too-little-memory.log"))
    with pytest.raises(StartupError, match=r"^vLLM failed to start: ValueError: To serve at least one request[^\n]*$"):
        loading.result(20)
    assert not front.is_running() and not caplog.records


def test_a_build_for_another_device_is_refused_and_ended(rig, monkeypatch):
    monkeypatch.setenv("STAND_IN_DEVICE", "cuda")
    with pytest.raises(StartupError, match="This vLLM runs on cuda, and the worker was to use cpu"):
        rig.worker().load()
    assert not psutil.pid_exists(rig.node()["pids"][0])


def test_two_ranks_on_one_machine_share_one_vllm_and_get_an_address_each(rig, checkpoint):
    running = rig.serve(worker := rig.worker(HOST, **TWO_RANKS))
    node = rig.node()
    assert len(set(worker.loop.addresses)) == 2 and worker.size_pool(1)[0] == 19 and "--nnodes" not in node["words"]
    assert Path(node["folder"], node["words"][node["words"].index("--model") + 1]).resolve() == checkpoint.path
    assert SECRET.hex() not in str(node) and SECRET.decode() not in str(node)
    with zmq.Context() as context, context.socket(zmq.DEALER) as peer:
        sockets.connect(peer, worker.loop.addresses[1], SECRET)
        peer.send(wire.encode(wire.Hello(wire.WIRE_VERSION, {})))
        assert peer.poll(20_000)  # What vLLM has chosen is among what peers compare.
        assert wire.decode(peer.recv()).fingerprint.items() >= {"cache_dtype": "fp8", "block size": "32"}.items()
    worker.loop.drain(0)
    running.result(20)
    worker.close()
    rig.following.result(20)
    assert not psutil.pid_exists(node["pids"][0]) and not (rig.folder / "node-1").exists()


def test_a_failure_on_a_followers_node_ends_the_worker_with_its_cause(rig):
    running = rig.serve(worker := rig.worker(OTHER_HOST, **TWO_RANKS))
    fronts = [rig.family(rank)[0] for rank in (0, 1)]
    assert rig.node(1)["environment"]["VLLM_HOST_IP"] == OTHER_HOST
    rig.fail(1, "torch.OutOfMemoryError: CUDA out of memory.")
    with pytest.raises(GroupBrokenError, match=rf"^vLLM failed on {OTHER_HOST}: OutOfMemoryError: CUDA out of memory"):
        running.result(20)
    worker.close()
    rig.following.result(20)
    assert not survivors(fronts)


def test_an_adapter_gets_files_of_its_own_on_each_node_unless_its_content_has_changed(rig, tmp_path, caplog):
    def submit(adapter):
        link.send(wire.encode(wire.Submit(wire.Request(adapter.name, [1], wire.SamplingParams(1), adapter=adapter))))
        return [Path(rig.node(rank)["folder"], messages.lora_path(adapter.digest)) for rank in (0, 1)]

    rig.serve(worker := rig.worker(OTHER_HOST, max_loras=1, **TWO_RANKS))
    good, changed = (pinned(quick_adapter(tmp_path / name, seed=seed)) for seed, name in enumerate(["good", "changed"]))
    quick_adapter(tmp_path / "changed", seed=2)
    with zmq.Context() as context, context.socket(zmq.DEALER) as link:
        sockets.connect(link, worker.loop.addresses[0], SECRET)
        kept, removed = submit(good), submit(changed)
        while link.poll(20_000) and not isinstance(message := wire.decode(link.recv()), wire.Outputs):
            pass
        assert [(it.key[0], it.finish, it.is_invalid) for it in message.outputs] == [("changed", "error", False)]
        assert "has other content" in caplog.text and str(tmp_path) not in message.outputs[0].error
        shutil.rmtree(good.source)
        assert [pinned(folder).digest for folder in kept] == [good.digest] * 2 and kept[0] != kept[1]
        wait_for(lambda: not any(folder.exists() for folder in removed))


def test_the_hub_hears_only_those_who_have_its_key():
    key, context = b"k" * 32, zmq.Context()
    with ExitStack() as stack:
        stack.callback(context.destroy, 0)
        hub, links = Hub(context, HOST, key), [context.socket(zmq.DEALER) for _ in range(3)]
        links[0].connect(hub.address)
        sockets.connect(links[1], hub.address, SECRET)
        sockets.connect(links[2], hub.address, key)
        for job, link in enumerate(links):
            sockets.send(link, msgspec.msgpack.encode(messages.Refused(job, 0, "")))
        assert hub.socket.poll(20_000)
        time.sleep(0.1)  # The others were first, and have had longer.
        assert [message.job for message in hub.receive()] == [2]
