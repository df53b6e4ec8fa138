"""The chart's frontend pods: their keys, their connections, and their comings and goings."""

import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from kvrelay.core.process.open_files import raise_open_file_limit
from tests.deploy.support.chart import needs_helm, simulated
from tests.deploy.support.nodes import needs_namespaces
from tests.deploy.support.pods import run_pods
from tests.deploy.support.traffic import steady_traffic

pytestmark = [needs_helm, needs_namespaces, pytest.mark.timeout(1200)]


def frontend_pids(pods):
    return {(it["node"], it["pid"]) for it in pods.cluster()["frontends"]}


def test_keys_change_in_place_and_overload_ends_in_429(smollm, tmp_path):
    values = {"prefill": 0, "max-num-seqs": 1, "max-queued-requests": 2}
    with run_pods(simulated(smollm, values | {"api-key": "one"}), tmp_path) as pods:
        pods.install()
        (frontend,) = pods.endpoints("llm")
        before = frontend_pids(pods)

        def accepted():
            return [
                it
                for it in ("", "one", "two")
                if frontend.get(8000, "/v1/models", headers={"x-api-key": it}).is_success
            ]

        assert accepted() == ["one"]
        for keys in ["one", "two"], "two":
            pods.deploy(simulated(smollm, values | {"api-key": keys}))
            pods.wait(lambda keys=keys: accepted() == (keys if isinstance(keys, list) else [keys]), 30)
        assert (frontend_pids(pods), pods.wanted()) == (before, {})

        assert raise_open_file_limit() >= 16384, "Raise the hard limit on open files."
        with ExitStack() as stack, pods.client(frontend) as client, ThreadPoolExecutor(8) as threads:
            for _ in range(4500):  # Serve's own limit is 4,096.
                stack.enter_context(socket.create_connection((frontend.address, 8000), timeout=20))
            assert frontend.passes("readiness")
            body = {"prompt": "Hi", "max_tokens": 200, "ignore_eos": True}
            statuses = threads.map(lambda _: client.post("/v1/completions", json=body).status_code, range(8))
            assert set(statuses) == {200, 429}

        pods.deploy(simulated(smollm, values | {"no-api-key": True}))
        pods.scale_until(lambda: (it := pods.head.get(8000, "/v1/models")) is not None and it.is_success)


def test_tenants_change_in_place_and_the_charts_key_is_an_admins(smollm, tmp_path):
    def release(*keys):
        return simulated(smollm, {"prefill": 0, "tenants": {"team": {"keys": keys, "tokens-per-minute": 2_000_000}}})

    with run_pods(release("0123"), tmp_path) as pods:
        pods.install()
        (frontend,) = pods.endpoints("llm")
        before = frontend_pids(pods)

        def status(path, key):
            return frontend.get(8000, path, headers={"x-api-key": key}).status_code

        assert [status("/metrics", key) for key in ("1e5", "0123", pods.api_key())] == [401, 403, 200]
        pods.deploy(release("1e5"))
        pods.wait(lambda: [status("/v1/models", key) for key in ("1e5", "0123")] == [200, 401], 30)
        assert (frontend_pids(pods), pods.wanted()) == (before, {})


def test_frontends_move_to_new_pods_and_no_request_fails(smollm, tmp_path):
    with run_pods(simulated(smollm, {"prefill": 0}), tmp_path) as pods:
        pods.install()
        (old,) = pods.endpoints("llm")
        workers = [(it["node"], it["pid"]) for it in pods.cluster()["workers"]]
        with steady_traffic(pods) as traffic:
            pods.deploy(simulated(smollm, {"prefill": 0, "max-queued-requests": 99}))
            pods.scale_until(lambda: old not in traffic.endpoints("llm"))
            pods.wait(lambda: old.get(8000, "/-/healthz") is None)  # Serve has ended its HAProxy.
            assert old.is_running
        assert len(pods.endpoints("llm")) == 1
        assert [(it["node"], it["pid"]) for it in pods.cluster()["workers"]] == workers


def test_a_deleted_frontend_pod_fails_no_request_and_is_replaced(smollm, tmp_path):
    with run_pods(simulated(smollm, {"prefill": 0, "frontends": 2}), tmp_path) as pods:
        pods.install()
        victim, _ = pods.endpoints("llm")
        with steady_traffic(pods) as traffic:
            victim.delete()
            pods.wait(lambda: pods.wanted() == {"frontend": 1})
            assert victim.is_running
            pods.wait(lambda: not victim.is_running)
            new = pods.start("frontend")
            pods.wait(lambda: traffic.served[new] and pods.application()["status"] == "RUNNING")
