"""The planner in a real cluster on the simulated engine, under `kvrelay bench`."""

import json
import signal
import subprocess
import sys
from collections import Counter
from contextlib import contextmanager

import pytest

from kvrelay.benchmarks.harness.random_model import write_checkpoint
from kvrelay.benchmarks.harness.server import serve
from tests.support.clients import kvrelay, wait_for, wait_until_idle, workers

FLAGS = "--engine sim --sim-token-ms 20 --sim-prefill-tokens-per-s 1000 --max-num-seqs 8 --ttft-target-ms 500"
# Closed loops, so that each stays too much for the wrong split, and no backlog builds up, however slow the machine is.
PROMPT_HEAVY = "--concurrency 5 --input-tokens 300 --output-tokens 2"
OUTPUT_HEAVY = "--concurrency 24 --input-tokens 16 --output-tokens 100"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return str(write_checkpoint(tmp_path_factory.mktemp("model"), {"vocab_size": 256}))


@contextmanager
def load(server, flags):
    """No request may fail while it lasts."""
    command = [sys.executable, "-m", "kvrelay", "bench", "--url", server.url, "--api", "completions", "--json"]
    with subprocess.Popen([*command, "--requests", "20000", *flags.split()], stdout=subprocess.PIPE) as bench:
        try:
            yield
        finally:
            bench.send_signal(signal.SIGINT)
            output, _ = bench.communicate(timeout=60)
    summary = json.loads(output)["summary"]
    assert summary["completed"] and not summary["errors"]


def ready(server):
    roles = Counter(worker["role"] for worker in workers(server) if worker["state"] == "ready")
    return roles["prefill"], roles["decode"]


def test_it_follows_the_load_by_changes_of_role_and_scale_is_refused(model):
    with serve(model, *FLAGS.split(), "--planner", "--decode", "2", "--disagg", "always") as server:
        pids = [worker["pid"] for worker in workers(server)]
        with load(server, PROMPT_HEAVY):
            wait_for(lambda: ready(server) == (2, 1), 180)
            refusal = kvrelay("scale", "--port", server.url.rpartition(":")[2], "--prefill", "1", status=1).stderr
            assert "turn --planner off" in refusal and ready(server) == (2, 1)
        with load(server, OUTPUT_HEAVY):
            wait_for(lambda: ready(server) == (1, 2), 180)
        assert [worker["pid"] for worker in wait_until_idle(server)] == pids
        wait_for(lambda: "from 2 prefill + 1 decode to 1 + 2" in server.log.read_text())
        assert server.log.read_text().count("The planner goes from") == 2


def test_it_starts_workers_up_to_its_bound(model):
    with serve(model, *FLAGS.split(), "--planner", "--prefill", "0", "--max-devices", "2") as server:
        with load(server, OUTPUT_HEAVY):
            wait_for(lambda: ready(server) == (0, 2), 180)
            wait_for(lambda: all(worker["running"] for worker in workers(server)), 60)
        assert len(wait_until_idle(server)) == 2
