"""Frontends behind Ray Serve keep the promises of those that hold the port themselves."""

import re

import httpx
import psutil
import pytest

from kvrelay.benchmarks.harness.server import serve
from kvrelay.core.checkpoints.hub import fetch_checkpoint
from tests.deploy.support.nodes import ADDRESS, needs_namespaces, ray_nodes
from tests.support.clients import Stream, wait_for, wait_until_idle, workers

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FLAGS = ["--ray-address", ADDRESS, "--engine", "sim", "--frontends", "2", "--sim-token-ms", "20", "--no-api-key"]
SCRIPT = " ".join(map(str, range(150)))
ENDLESS = {"max_tokens": 8000, "ignore_eos": True}

pytestmark = [needs_namespaces, pytest.mark.timeout(900)]


def frontend_pids(server):
    answer = httpx.get(f"{server.url}/cluster")
    return {it["pid"] for it in answer.json()["frontends"]} if answer.is_success else set()


def test_cancels_restarts_metrics_and_the_drain():
    fetch_checkpoint(MODEL)
    with ray_nodes() as nodes:
        nodes.add("--num-cpus=1", "--include-dashboard=false")
        with serve(MODEL, *FLAGS) as server:
            streams = [Stream(server, sim_output="Hello there").read() for _ in range(6)]
            assert [stream.text for stream in streams] == ["Hello there"] * 6
            for _ in range(4):
                metrics = httpx.get(f"{server.url}/metrics").text
                assert sum(map(float, re.findall(r"^kvrelay_requests_total\S* (\S+)", metrics, re.MULTILINE))) == 6
            assert "<title>" in httpx.get(server.url).text
            assert Stream(server, max_tokens=-2).response.status_code == 400
            assert httpx.post(f"{server.url}/v1/completions", content=b" " * 40_000_000, timeout=60).status_code == 413

            left = Stream(server, **ENDLESS).read(3)
            wait_for(lambda: any(worker["running"] for worker in workers(server)))
            left.close()
            wait_until_idle(server)

            victim, survivor = frontend_pids(server)
            (process := psutil.Process(victim)).kill()
            wait_for(lambda: not psutil.pid_exists(process.pid), 60)
            assert all(Stream(server, sim_output="Still here").read().text == "Still here" for _ in range(4))
            wait_for(lambda: len(pids := frontend_pids(server)) == 2 and survivor in pids and victim not in pids, 180)

            stream = Stream(server, sim_output=SCRIPT, max_tokens=1000).read(2)
            server.process.terminate()
            wait_for(lambda: httpx.get(f"{server.url}/health").status_code == 503)
            assert stream.read().text == SCRIPT and stream.done
            assert server.process.wait(120) == 0
        wait_for(lambda: not [name for name in nodes.process_names() if re.search("Worker|Serve|haproxy", name)], 60)
