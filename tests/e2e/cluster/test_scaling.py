"""`kvrelay scale` on a real cluster of simulated workers."""

import re
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx

from kvrelay.benchmarks.harness.server import serve
from tests.support.clients import Stream, kvrelay, wait_for, wait_until_idle, workers
from tests.support.node_files import private_folder

SCRIPT = " ".join(map(str, range(40)))


@contextmanager
def steady_load(server, streams=6):
    """Yields the reports of the replies so far. Every reply must be whole."""
    reports, stop = [], threading.Event()

    def keep_asking():
        while not stop.is_set():
            stream = Stream(server, sim_output=SCRIPT, max_tokens=1000).read()
            assert stream.done and stream.text == SCRIPT
            reports.append(stream.chunks[-1]["kvrelay"])

    with ThreadPoolExecutor(streams) as threads:
        clients = [threads.submit(keep_asking) for _ in range(streams)]
        try:
            yield reports
        finally:
            stop.set()
        for client in clients:
            client.result()


def test_workers_change_role_join_and_leave_under_load_and_no_request_fails(tiny_model):
    with serve(tiny_model, "--engine", "sim", "--disagg", "always", "--decode", "3") as server:
        target = "--port", server.url.rpartition(":")[2]

        def scale(prefill, decode):
            """Returns the workers' pids, once each has done its new job."""
            said = kvrelay("scale", *target, "--prefill", str(prefill), "--decode", str(decode)).stdout
            assert f"{prefill} prefill + {decode} decode" in said
            now, since = workers(server), len(reports)
            assert sorted(it["role"] for it in now) == ["decode"] * decode + ["prefill"] * prefill
            wait_for(
                lambda: all(any(done[f"{it['role']}_worker"] == it["id"] for done in reports[since:]) for it in now), 60
            )
            return {worker["pid"] for worker in now}

        folder = private_folder(server)
        assert (folder / "access.json").exists() and folder.stat().st_mode & 0o777 == 0o700  # It has Ray's token.

        pids = {worker["pid"] for worker in workers(server)}
        with steady_load(server) as reports:
            assert scale(3, 1) == pids
            assert scale(1, 3) == pids
            fewer = scale(0, 2)
            assert fewer < pids and len(scale(1, 2) - fewer) == 1
        assert any(report["migrations"] for report in reports), "no stream was handed over"
        assert re.search(r"kvrelay_migrations_total\{.*\} 0.0", httpx.get(f"{server.url}/metrics").text), "one was lost"
        wait_until_idle(server)
        assert "Traceback" not in server.log.read_text() and "ERROR" not in server.log.read_text()


def test_scale_says_when_there_is_nothing_to_resize():
    assert "Give --prefill, --decode or both" in kvrelay("scale", status=1).stderr
    assert "No cluster named 'other'" in kvrelay("scale", "--name", "other", "--decode", "2", status=1).stderr
    assert "should be auto, or" in kvrelay("scale", "--ray-address", "ray://a:1", "--decode", "2", status=1).stderr
