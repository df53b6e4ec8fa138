"""What proxies, gateways and health checks send."""

import json
import socket
import time

import httpx
import pytest

from kvrelay.frontend.http import uvicorn_internals
from tests.cli.scripted import kvrelay
from tests.support.checkpoints import HI, QWEN, make_checkpoint
from tests.support.threads import sim_cluster

STREAM = json.dumps({"prompt": "a", "max_tokens": 40, "stream": True}).encode()


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = make_checkpoint(tmp_path_factory.mktemp("proxies"), "qwen3", QWEN)
    flags = {"api_key": ["k", "a,b"], "served_model_name": ["/models/tiny/", "Other"], "prefill": 0, "sim_token_ms": 1}
    with sim_cluster(folder, **flags) as running:
        yield running


@pytest.fixture(scope="module")
def http(server):
    with httpx.Client(headers={"x-api-key": "k"}, timeout=60) as session:
        yield lambda method, path, **options: session.request(method, server.url + path, **options)


def exchange(server, line, headers=(), body=b""):
    """The response's head, and all that follows until the server closes."""
    with socket.create_connection(("127.0.0.1", server.port), timeout=30) as connection:
        connection.sendall("\r\n".join([line, f"content-length: {len(body)}", *headers, "", ""]).encode() + body)
        head, _, rest = connection.makefile("rb").read().decode().partition("\r\n\r\n")
    return head, rest


@pytest.mark.parametrize(("key", "status"), [("k", 200), ("a,b", 200), ("a", 401), ("k,a,b", 401)])
def test_each_key_works(http, key, status):
    assert http("GET", "/v1/models", headers={"x-api-key": key}).status_code == status


def test_a_further_served_name_works_and_chat_still_finds_the_model(server, http):
    statuses = [http("POST", "/tokenize", json={"model": it, "prompt": "a"}).status_code for it in ("Other", "other")]
    assert statuses == [200, 404]
    assert kvrelay("chat", "--url", server.url, "--api-key", "a,b", "--quick", "Hi", "--max-tokens", 1).exit_code == 0


def test_every_route_is_served_with_stray_slashes(http):
    request_id = http("GET", "/v1/models").headers["x-request-id"]
    for path, operations in http("GET", "/openapi.json").json()["paths"].items():
        plain = path.replace("{name}", "/models/tiny/").replace("{id}", request_id)
        for method, operation in operations.items():
            examples = operation.get("requestBody", {}).get("content", {}).get("application/json", {}).get("examples")
            body = examples and next(iter(examples.values()))["value"]
            for stray in (plain, f"{plain}/", plain.replace("/", "//")):
                assert http(method, stray, json=body).status_code == 200, stray
    assert http("GET", "/v1/models/").json()["object"] == "list"


def test_a_stray_slash_changes_neither_an_errors_shape_nor_its_count(http):
    def counted():
        lines = http("GET", "/metrics").text.splitlines()
        return sum(float(it.split()[-1]) for it in lines if "requests_total" in it and 'api="messages"' in it)

    before = counted()
    assert http("POST", "//v1//messages/", json={}).json()["type"] == "error"
    assert http("POST", "/v1/messages/", json={"messages": HI, "max_tokens": 1}).json()["type"] == "message"
    assert counted() == before + 2


@pytest.mark.parametrize(
    "headers",
    [
        [],
        ["connection: keep-alive"],
        ["expect: 100-continue"],
        ["connection: upgrade", "upgrade: h2c"],
        ["content-encoding: identity"],
        ["content-encoding: UTF-8"],
    ],
    ids=str,
)
def test_a_stream_to_http_1_0_has_no_chunks_and_ends_with_the_connection(server, headers):
    head, body = exchange(server, "POST /v1/completions HTTP/1.0", ["x-api-key: k", *headers], STREAM)
    assert head.startswith("HTTP/1.1 200") and "transfer-encoding" not in head
    *events, done, end = body.split("\n\n")
    assert (done, end) == ("data: [DONE]", "")
    assert json.loads(events[-1].removeprefix("data: ")) and all(event.startswith("data: {") for event in events)


@pytest.mark.parametrize(
    ("line", "header"),
    [("HTTP/1.0", "accept: */*"), ("HTTP/1.1", "connection: close"), ("HTTP/1.1", "expect: 100-continue")],
)
def test_a_refusal_reaches_a_client_that_is_still_sending(server, line, header):
    head, body = exchange(server, f"POST /v1/messages {line}", [header], b" " * 2**24)
    assert head.startswith("HTTP/1.1 401") and "connection: close" in head
    assert json.loads(body)["error"]["type"] == "authentication_error"


@pytest.mark.parametrize(
    "line",
    [
        "OPTIONS / HTTP/1.0",
        "OPTIONS * HTTP/1.1",
        "OPTIONS /health HTTP/1.0",
        "HEAD /health/ HTTP/1.0",
        "GET http://llm.example/health HTTP/1.1",
        "GET http://llm.example HTTP/1.1",
    ],
)
def test_health_checks_need_no_key(server, line):
    assert exchange(server, line, ["connection: close"])[0].startswith("HTTP/1.1 200")


def test_options_tells_a_routes_methods(http):
    response = http("OPTIONS", "/v1/messages")
    assert (response.status_code, response.headers["allow"]) == (204, "POST")


def test_a_websocket_is_declined_with_the_status_that_makes_clients_use_http(http):
    offer = {"connection": "Upgrade", "upgrade": "websocket", "sec-websocket-key": "AAAA"}
    response = http("GET", "/v1/responses", headers=offer)
    assert response.status_code == 426 and "no WebSocket" in response.json()["error"]["message"]


def test_an_idle_connection_outlasts_the_time_for_a_head(server, monkeypatch):
    monkeypatch.setattr(uvicorn_internals, "_HEAD_TIMEOUT_S", 0.05)
    with socket.create_connection(("127.0.0.1", server.port), timeout=30) as connection:
        for _ in range(2):
            time.sleep(0.15)
            connection.sendall(b"HEAD /live HTTP/1.1\r\n\r\n")
            assert connection.recv(4096).startswith(b"HTTP/1.1 200")
        connection.sendall(b"HEAD /li")
        assert connection.recv(4096) == b""
