"""Large and unread replies, from our own server and from a plain ASGI host such as Ray Serve's."""

import asyncio
import fcntl
import json
import socket
import struct
import sys
import termios
import time
from contextlib import suppress
from types import SimpleNamespace

import httpx
import pytest
import uvicorn

from kvrelay.frontend.http import budgeted_route, delivery, memory_budget
from kvrelay.frontend.preprocessing import preprocessor
from tests.support.capped import head, send, status
from tests.support.checkpoints import CALL, HI, QWEN, TIDE, make_checkpoint
from tests.support.clients import wait_for, wait_until_idle
from tests.support.threads import sim_cluster

LARGE = {"input": "a", "max_output_tokens": 2, "metadata": {"a": "x" * 8_000_000}}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder = make_checkpoint(tmp_path_factory.mktemp("deadlines"), "qwen3", QWEN)
    with sim_cluster(folder, prefill=0, sse_keep_alive_ms=1, sim_token_ms=1) as running:
        yield running


@pytest.fixture(scope="module", params=["ours", "plain"])
def server(request, cluster):
    replica = cluster.frontends[0].replica
    if request.param == "ours":
        yield SimpleNamespace(url=cluster.url, port=cluster.port, budget=replica.budget)
        return
    host = uvicorn.Server(uvicorn.Config(replica.app, lifespan="off", log_config=None, access_log=False))

    async def start():
        return asyncio.create_task(host.serve([listener]))

    with socket.create_server(("127.0.0.1", 0)) as listener:
        serving, port = cluster.on_loop(start()), listener.getsockname()[1]
        yield SimpleNamespace(url=f"http://127.0.0.1:{port}", port=port, budget=replica.budget)
        host.should_exit = True
        wait_for(serving.done)


@pytest.mark.parametrize("stream", [False, True])
def test_a_reply_that_is_not_read_is_cut_off_at_the_deadline(server, monkeypatch, stream):
    monkeypatch.setattr(memory_budget, "_SWEEP_S", 0.02)
    monkeypatch.setattr(budgeted_route, "STREAM_WRITE_TIMEOUT_S" if stream else "WRITE_TIMEOUT_S", 0.2)
    with send(server, "/v1/responses", LARGE | {"stream": stream}) as connection:
        assert status(connection) == 200
        wait_for(lambda: server.budget.held == 0)
        received = 0
        with suppress(ConnectionResetError):
            while data := connection.recv(2**20):
                received += len(data)
    assert received < 8_000_000


@pytest.mark.skipif(sys.platform != "linux", reason="reads a socket's queue")
def test_a_slow_and_steady_reader_shows_its_progress_in_small_steps(cluster):
    """The deadline starts again with each piece that is written, and the kernel would take megabytes at once."""
    with send(cluster, "/v1/responses", LARGE) as connection:
        assert status(connection) == 200
        [ours] = (
            it.transport.get_extra_info("socket")
            for it in list(cluster.frontends[0]._uvicorn.server_state.connections)
            if it.client == connection.getsockname()
        )
        wait_for(
            lambda: any(it.flow.write_paused for it in list(cluster.frontends[0]._uvicorn.server_state.connections))
        )
        [unsent] = struct.unpack("i", fcntl.ioctl(ours.fileno(), termios.TIOCOUTQ, bytes(4)))
    assert 0 < unsent < 2**19


def test_a_long_prompt_counts_while_it_waits_and_not_while_it_runs(tmp_path):
    folder = make_checkpoint(tmp_path, "qwen3", QWEN)
    body = {"prompt": [65] * 40_000, "max_tokens": 5000, "ignore_eos": True, "stream": True}
    flags = {"sim_token_ms": 5, "sim_prefill_tokens_per_s": 10**6, "max_num_seqs": 1, "kv_blocks": 8000}
    with sim_cluster(folder, prefill=0, **flags) as cluster:
        ledger = cluster.frontends[0].replica.budget
        with send(cluster, "/v1/completions", body) as running:
            assert status(running) == 200 and any(b"data:" in line for line in running.makefile("rb"))
            assert ledger.held == 0
            with send(cluster, "/v1/completions", body) as waiting:
                assert status(waiting) == 200 and ledger.held == 40 * (40_000 - 2**14)


@pytest.mark.parametrize("fields", [{}, {"logprobs": True, "top_logprobs": 1}, {"return_token_ids": True}])
def test_a_reply_is_the_same_however_often_it_is_folded(cluster, monkeypatch, fields):
    body = {"messages": HI, "tools": [TIDE], "sim_output": f"<think>Hm, é.</think>So it is.{CALL}", "seed": 1} | fields

    def choice():
        [it] = httpx.post(f"{cluster.url}/v1/chat/completions", json=body, verify=False).json()["choices"]
        del it["message"]["tool_calls"][0]["id"]
        return it

    once = choice()
    monkeypatch.setattr(delivery, "_UNFOLDED_DELTAS", 2)
    assert choice() == once


def test_large_replies_arrive_whole_with_no_keep_alive_inside_an_event(server):
    with httpx.Client(base_url=server.url, timeout=60, verify=False) as http:
        assert http.post("/v1/responses", json=LARGE).json()["metadata"] == LARGE["metadata"]
        lines = http.post("/v1/responses", json=LARGE | {"stream": True}).text.split("\n")
    events = [json.loads(line[6:]) for line in lines if line.startswith("data: {")]
    assert [event["response"]["metadata"] for event in events if "response" in event] == [LARGE["metadata"]] * 3
    wait_for(lambda: server.budget.held == 0)


def test_a_request_is_cancelled_though_another_was_sent_behind_it(cluster):
    body = json.dumps({"prompt": "a", "max_tokens": 45_000, "ignore_eos": True}).encode()
    states = cluster.frontends[0].replica.routers.dispatchers[0].states
    with send(cluster, "/v1/completions", body) as connection:
        wait_for(lambda: states)
        connection.sendall(head("/tokenize", 0))
        wait_for(lambda: any(it.pipeline for it in list(cluster.frontends[0]._uvicorn.server_state.connections)))
    wait_until_idle(cluster)


def test_choices_that_wait_for_each_other_keep_their_reasoning_calls_and_ids(cluster):
    body = {"messages": HI, "tools": [TIDE], "sim_output": f"<think>Hm.</think>So.{CALL}", "return_token_ids": True}

    def choices(n):
        reply = httpx.post(f"{cluster.url}/v1/chat/completions", json=body | {"n": n}, verify=False).json()
        for choice in reply["choices"]:
            del choice["index"], choice["message"]["tool_calls"][0]["id"]
        return reply["choices"]

    assert choices(2) == choices(1) * 2


@pytest.mark.parametrize(
    ("limit", "body", "param"),
    [
        ("_MAX_ECHOED_BYTES", {"prompt": "a" * 10, "n": 10, "echo": True}, "echo"),
        ("_MAX_BATCH_TOKENS", {"prompt": ["a" * 10] * 11}, "prompt"),
    ],
)
def test_a_request_that_alone_would_hold_too_much_is_refused(cluster, monkeypatch, limit, body, param):
    monkeypatch.setattr(preprocessor, limit, 100)
    response = httpx.post(f"{cluster.url}/v1/completions", json=body, verify=False)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)


def test_the_frontends_time_runs_from_the_first_byte_of_the_head(cluster):
    body = b'{"prompt": "a", "max_tokens": 1}'
    data = head("/v1/completions", len(body)).replace(b"host", b"connection: close\r\nhost", 1) + body
    connections = cluster.frontends[0]._uvicorn.server_state.connections
    with socket.create_connection(("127.0.0.1", cluster.port), timeout=60) as connection:
        connection.sendall(data[:10])
        wait_for(lambda: any(it._first_byte_at for it in list(connections)))
        time.sleep(0.1)
        connection.sendall(data[10:])
        reply = json.loads(connection.makefile("rb").read().partition(b"\r\n\r\n")[2])
    assert reply["kvrelay"]["frontend_ms"] >= 100
