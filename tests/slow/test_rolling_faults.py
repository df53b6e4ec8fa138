"""Changes of settings that lack room, fail, or are interrupted. The workers are simulated, and all else is real."""

import re
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import pytest

from kvrelay.benchmarks.harness.random_model import TINY_LLAMA, write_checkpoint
from kvrelay.benchmarks.harness.server import serve
from tests.deploy.support.nodes import ADDRESS, needs_namespaces, ray_nodes
from tests.support.changes import applier, processes, steady_load, view, write_config
from tests.support.clients import Stream, kvrelay, wait_for

SIM = ["--engine", "sim", "--sim-token-ms", "5"]
SEATS = ["--ray-address", ADDRESS, "--ingress", "direct", "--port", "8123"]
SEATS += ["--prefill-resources", "seat=1", "--decode-resources", "seat=1"]
CANNOT_START = {"max-model-len": 4096, "kv-blocks": 4}
LONG = " ".join(map(str, range(1800)))

pytestmark = pytest.mark.timeout(900)


@pytest.fixture
def model(tmp_path):
    return str(write_checkpoint(tmp_path / "model", TINY_LLAMA | {"max_position_embeddings": 16384}))


def where(server):
    return "--port", server.url.rpartition(":")[2]


def pools(server, key=None):
    return sorted((it["role"], it["state"], it["kv_blocks"]["total"]) for it in view(server.url, key)["workers"])


@contextmanager
def applying(server, folder, settings):
    """Yields the command once the first new worker serves."""
    command = [sys.executable, "-m", "kvrelay", "apply", "--config", write_config(folder, settings), *where(server)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        try:
            wait_for(lambda: " 1 of " in (view(server.url)["change"] or ""), 180)
            yield process
        finally:
            process.kill()


def test_the_last_old_worker_keeps_its_streams_past_the_drain_timeout(model, tmp_path):
    with serve(model, *SIM, "--prefill", "0", "--decode", "2", "--drain-timeout-s", "0.2") as server:
        streams = [Stream(server, sim_output=LONG, max_tokens=10_000).read(1) for _ in range(2)]
        reading = ThreadPoolExecutor(2).map(Stream.read, streams)
        endless = Stream(server, max_tokens=16_000, ignore_eos=True).read(1)  # The change cannot end before it does.
        with applying(server, tmp_path, {"kv-blocks": 2000}) as process:
            assert "goes on" in applier(tmp_path, *where(server))({"api-key": "new"})
            assert "error" in view(server.url) and view(server.url, "new")["change"]
            endless.close()
            reports = [stream.chunks[-1]["kvrelay"] for stream in reading]
            assert process.wait(180) == 0 and "finishes its streams" in process.stdout.read()
        assert [stream.text for stream in streams] == [LONG] * 2
        assert sorted(it["migrations"] for it in reports) == [0, 1]
        assert {it["decode_worker"] for it in reports} in ({"w0"}, {"w1"})
        assert pools(server, "new") == [("decode", "ready", 2000)] * 2


def test_a_change_outlives_its_command_and_its_controller_and_can_be_undone(model, tmp_path):
    flags = [*SIM, "--decode", "3", "--frontends", "2", "--kv-blocks", "1000"]
    with serve(model, *flags) as server, steady_load(server.url):
        apply, before = applier(tmp_path, *where(server)), pools(server)
        assert "nothing to undo" in apply(None, "--undo", status=1)
        assert "--frontends cannot be applied" in apply({"frontends": 3}, status=1)
        assert "template" in apply({"chat-template": "{% if %}"}, status=1).lower()

        with applying(server, tmp_path, {"kv-blocks": 2000}) as process:
            process.send_signal(signal.SIGINT)
            assert "The change goes on" in process.communicate()[0]
        kept = {it["pid"] for it in view(server.url)["workers"] if it["kv_blocks"]["total"] == 1000}
        apply(None, "--undo")
        assert pools(server) == before and kept & {it["pid"] for it in view(server.url)["workers"]}

        with applying(server, tmp_path, {"kv-blocks": 3000, "prefill": 2, "decode": 1}) as process:
            server.controller().kill()
            assert process.wait(400) == 0, process.stdout.read()
        assert pools(server) == [("decode", "ready", 3000)] + [("prefill", "ready", 3000)] * 2

        with applying(server, tmp_path, {"kv-blocks": 4000}) as process:
            process.kill()
        apply({"kv-blocks": 4000})
        assert {it[1:] for it in pools(server)} == {("ready", 4000)}
        kvrelay("scale", *where(server), "--prefill", "0")
        apply({"router": "random"})
        assert pools(server) == [("decode", "ready", 4000)]
        assert "random -> kv" in apply(None, "--undo")
        assert "Traceback" not in server.log.read_text()


@needs_namespaces
def test_with_no_spare_device_it_runs_one_short_and_refuses_downtime(model, tmp_path):
    with ray_nodes() as nodes:
        nodes.add("--num-cpus=1", "--include-dashboard=false", '--resources={"seat": 2}')
        apply = applier(tmp_path, "--ray-address", ADDRESS)
        with serve(model, *SIM, *SEATS, "--kv-blocks", "1000") as server:
            with steady_load(server.url):
                before, first = pools(server), processes(view(server.url))
                assert "have no place" in apply({"prefill-labels": "zone=typo"}, status=1)
                assert "--allow-downtime" in apply({"tensor-parallel-size": 2, "prefill": 0}, status=1)
                assert processes(view(server.url)) == first

                assert "does not fit a KV pool" in apply(CANNOT_START, status=1)
                wait_for(lambda: pools(server) == before, 120)
                assert len(processes(view(server.url)) & first) == 1

                apply({"kv-blocks": 2000})
                assert pools(server) == [("decode", "ready", 2000), ("prefill", "ready", 2000)]

            apply({"tensor-parallel-size": 2, "prefill": 0}, "--allow-downtime")
            assert [it["devices"] for it in view(server.url)["workers"]] == [2]
            assert "does not fit a KV pool" in apply(CANNOT_START, "--allow-downtime", status=1)
            wait_for(lambda: httpx.get(f"{server.url}/health").is_success, 120)

            apply({"api-key": "applied"})
            kept = processes(view(server.url, "applied"))
            server.process.kill()
            wait_for(lambda: not any("ray::Controller" in name for name in nodes.process_names()), 90)
        with serve(model, *SIM, *SEATS, "--kv-blocks", "1000") as again:
            assert "error" in view(again.url) and processes(view(again.url, "applied")) == kept


@needs_namespaces
def test_a_node_that_is_told_to_stop_gets_no_new_request_and_its_worker_is_replaced(model):
    with ray_nodes(RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S="60") as nodes:
        nodes.add("--num-cpus=0", "--include-dashboard=false")
        leaving, _ = (nodes.add("--num-cpus=1", '--resources={"seat": 1}') for _ in range(2))
        with (
            serve(model, *SIM, *SEATS, "--prefill", "0", "--decode", "2") as server,
            steady_load(server.url) as replies,
        ):
            (old,) = (it["id"] for it in view(server.url)["workers"] if it["node"] == leaving)
            wait_for(lambda: any(old in it.workers for it in replies))
            nodes.terminate(leaving)
            wait_for(lambda: {it["id"] for it in view(server.url)["workers"]} == {"w0", "w1", "w2"} - {old}, 20)
            new = nodes.add("--num-cpus=1", '--resources={"seat": 1}')
            wait_for(lambda: any("w2" in it.workers for it in replies), 120)
            assert view(server.url)["workers"][-1]["node"] == new
            counts = re.findall(r"kvrelay_migrations_total\{.*\} (.*)", httpx.get(f"{server.url}/metrics").text)
        assert set(counts) == {"0.0"}, "a stream lost its worker, and was not handed over"
