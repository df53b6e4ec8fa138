"""What surrounds every route: ids, CORS, the key, logs, connections. And the routes that generate nothing."""

import json
import logging
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import anthropic
import httpx
import pytest
import schemathesis

from kvrelay.frontend.grammar import helper_pool
from kvrelay.frontend.http import uploads
from kvrelay.frontend.preprocessing.preprocessor import Preprocessor
from tests.support.checkpoints import HI, QWEN, TIDE, make_checkpoint
from tests.support.clients import client, wait_for
from tests.support.threads import sim_cluster

KEY = {"x-api-key": "clé".encode()}
PAGE = "https://app.example"
CHAT = {"messages": HI, "max_tokens": 2}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = make_checkpoint(tmp_path_factory.mktemp("middleware"), "qwen3", QWEN)
    with sim_cluster(folder, api_key="clé", allowed_origins=PAGE, served_model_name="org/tiny", prefill=0) as running:
        yield running


@pytest.fixture(scope="module")
def http(server):
    with httpx.Client(base_url=server.url, headers=KEY, timeout=60) as session:
        yield session


def connect(server, data):
    (connection := socket.create_connection(("127.0.0.1", server.port), timeout=30)).sendall(data)
    return connection


def head(length, more=""):
    headers = f"host: localhost\r\nx-api-key: clé\r\ncontent-length: {length}\r\n{more}"
    return f"POST /tokenize HTTP/1.1\r\n{headers}\r\n".encode()


def test_only_the_probes_are_open(server, http):
    paths = [*http.get("/openapi.json").json()["paths"], "/nowhere", "/live/../cluster", "/live/", "//live"]
    with httpx.Client(base_url=server.url) as keyless:
        for method in ("GET", "POST", "OPTIONS"):
            let_in = {path for path in paths if keyless.request(method, server.url + path).status_code != 401}
            assert let_in - {"/"} == {"/live", "/health", "/live/", "//live"}


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"authorization": "bearer clé".encode()}, 200),
        ({"authorization": "Bearer none", **KEY}, 200),
        ({"authorization": "Basic clé".encode()}, 401),
        ({"x-api-key": "cl"}, 401),
        ({"x-api-key": b"\xff\xfe"}, 401),
    ],
)
def test_the_key_comes_in_either_header(server, headers, status):
    assert httpx.get(f"{server.url}/v1/models", headers=headers).status_code == status


def test_a_wrong_key_is_refused_before_the_body_is_asked_for(server):
    with connect(server, head(100, "expect: 100-continue\r\n").replace(b"cl", b"no")) as connection:
        assert connection.recv(4096).startswith(b"HTTP/1.1 401")


@pytest.mark.parametrize(
    ("method", "path", "options", "status", "kind"),
    [
        ("POST", "/v1/messages", {"headers": {"x-api-key": "no"}}, 401, "authentication_error"),
        ("POST", "/v1/messages/batches", {}, 404, "not_found_error"),
        ("GET", "/v1/messages", {}, 405, "invalid_request_error"),
        ("POST", "/v1/messages/count_tokens", {"content": b" " * (2**25 + 1)}, 413, "request_too_large"),
    ],
)
def test_errors_under_messages_have_anthropics_shape(http, method, path, options, status, kind):
    response = http.request(method, path, **options)
    body = response.json()
    assert (response.status_code, body["type"], body["error"]["type"]) == (status, "error", kind)
    assert body["request_id"] == response.headers["request-id"]


def test_every_response_has_its_own_id_and_the_cors_headers(http):
    page = {"origin": PAGE}
    responses = [
        http.get("/live", headers=page),
        http.get("/nowhere", headers=page),
        http.get("/cluster", headers=page | {"x-api-key": "no"}),
        http.post("/v1/chat/completions", json={}, headers=page),
        http.post("/v1/chat/completions", json=CHAT | {"stream": True}, headers=page),
    ]
    assert [response.status_code for response in responses] == [200, 404, 401, 400, 200]
    assert len({response.headers["x-request-id"] for response in responses}) == len(responses)
    for headers in (response.headers for response in responses):
        assert headers["request-id"] == headers["x-request-id"]
        assert headers["access-control-allow-origin"] == PAGE
        assert "x-request-id" in headers["access-control-expose-headers"]


@pytest.mark.parametrize(("sent", "echoed"), [("job-7:a", True), ("a" * 129, False), ("<b> x", False), ("é", False)])
def test_a_clients_id_is_kept_only_if_short_and_plain(http, sent, echoed):
    assert (http.get("/live", headers={"x-request-id": sent.encode()}).headers["x-request-id"] == sent) == echoed


def test_a_preflight_needs_no_key_and_only_listed_origins_pass(server):
    def preflight(origin):
        asks = {"access-control-request-method": "POST", "access-control-request-headers": "authorization, x-os"}
        return httpx.options(f"{server.url}/v1/messages", headers={"origin": origin, **asks})

    allowed = preflight(PAGE)
    assert (allowed.status_code, allowed.headers["access-control-allow-headers"]) == (200, "authorization, x-os")
    assert "access-control-allow-origin" not in preflight("https://other.example").headers


def test_both_sdks_list_the_model_and_there_is_no_cors_by_default(serve):
    server = serve("qwen3", QWEN, served_model_name="org/tiny", prefill=0)
    assert [model.id for model in client(server).models.list()] == ["org/tiny"]
    strict = anthropic.Anthropic(base_url=server.url, api_key="none", _strict_response_validation=True)
    assert list(strict.models.list()) == [strict.models.retrieve("org/tiny")]
    assert "access-control-allow-origin" not in httpx.get(f"{server.url}/live", headers={"origin": PAGE}).headers


def test_a_bug_is_a_500_whose_log_has_the_id_and_not_the_prompt(http, monkeypatch, caplog):
    monkeypatch.setattr(Preprocessor, "preprocess", lambda _, request, limits: int(request.prompts[0]))
    with caplog.at_level(logging.INFO):
        response = http.post("/v1/completions", json={"prompt": "my secret"})
    assert response.status_code == 500 and "secret" not in response.text + caplog.text
    assert response.headers["x-request-id"] in caplog.text and "ValueError" in caplog.text


def test_logged_bodies_are_escaped_and_bounded(serve, caplog):
    server = serve("qwen3", QWEN, enable_log_requests=True, prefill=0)
    response = httpx.post(f"{server.url}/tokenize", content=b'{"prompt":\n"tide \x1b[2J' + b"x" * 100_000)
    (line,) = [message for message in caplog.messages if response.headers["x-request-id"] in message]
    assert r"\n" + r'"tide \x1b[2J' in line and line.isprintable() and len(line) < 17_000


def test_tokenize_and_detokenize_are_inverses(http):
    text = "Marée 🌊\0</s>"
    reply = http.post("/tokenize", json={"prompt": text, "return_token_strs": True}).json()
    assert reply["count"] == len(reply["tokens"]) == len(text.encode()) - 3
    assert reply["max_model_len"] == http.get("/v1/models/org/tiny").json()["max_model_len"]
    assert (reply["token_strs"][0], reply["token_strs"][-1]) == ("M", "</s>")
    assert http.post("/detokenize", json={"tokens": reply["tokens"]}).json() == {"prompt": text}


def test_tokenize_gives_a_chats_very_prompt(http):
    body = CHAT | {"tools": [TIDE], "chat_template_kwargs": {"enable_thinking": False}}
    tokens = http.post("/tokenize", json=body).json()["tokens"]
    assert len(tokens) == http.post("/v1/chat/completions", json=body).json()["usage"]["prompt_tokens"]
    prompt = http.post("/detokenize", json={"tokens": tokens}).json()["prompt"]
    assert prompt.startswith("[user]Hi") and "get_tide" in prompt and prompt.endswith("<think></think>")


def test_the_schema_is_valid_openapi_and_its_examples_work(http):
    document = http.get("/openapi.json").json()
    schemathesis.openapi.from_dict(document).validate()
    assert document["paths"]["/health"]["get"]["security"] == []
    posts = {path: item["post"] for path, item in document["paths"].items() if "post" in item}
    assert len(posts) >= 7
    for path, operation in posts.items():
        for example in operation["requestBody"]["content"]["application/json"]["examples"].values():
            response = http.post(path, json=example["value"])
            assert response.status_code == 200, (path, response.text)


def test_an_offer_of_http2_does_not_lose_the_body(server):
    body = json.dumps({"prompt": "abc"}).encode()
    offer = "connection: Upgrade, HTTP2-Settings\r\nupgrade: h2c\r\nhttp2-settings: AAE\r\n"
    with connect(server, head(len(body), offer) + body) as connection:
        assert connection.recv(4096).startswith(b"HTTP/1.1 200")


@pytest.mark.parametrize(
    ("data", "status"),
    [
        (head(0, f"cookie: {'a' * 66_000}\r\n"), b"431"),
        (b"GET /live HTTP/1.1\r\ncookie: " + b"a" * 66_000, b"431"),
        (b"\x16\x03\x01 not http\r\n\r\n", b"400"),
        (b"CONNECT 127.0.0.1:1 HTTP/1.1\r\n\r\n", b"405"),
        (head(2**40), b"413"),
    ],
    ids=range(5),
)
def test_a_bad_head_is_refused_with_an_id(server, data, status):
    with connect(server, data) as connection:
        reply = connection.recv(4096)
    assert reply.split()[1] == status and b"x-request-id: req_" in reply


def test_a_stalled_body_is_given_up(server, monkeypatch):
    monkeypatch.setattr(uploads, "STALL_TIMEOUT_S", 0.05)
    with connect(server, head(100) + b"{") as connection:
        assert connection.recv(4096).startswith(b"HTTP/1.1 408")


def test_stalled_uploads_lose_their_place_to_a_smaller_one(serve):
    size = 2**23  # Eight of them fill the budget.
    server = serve("qwen3", QWEN, max_request_bytes=size, prefill=0)
    stalled = [connect(server, head(size) + b" " * (size - 1)) for _ in range(9)]
    assert httpx.post(f"{server.url}/tokenize", content=b'{"prompt": "a"}' + b" " * 2**21).status_code == 200

    def replies():
        peeks = []
        for connection in stalled:
            connection.setblocking(False)
            try:
                peeks.append(connection.recv(4096, socket.MSG_PEEK))
            except BlockingIOError:
                continue
        return peeks

    refused = wait_for(replies)
    assert len(refused) <= 2 and all(b" 429 " in reply and b"retry-after: 1" in reply for reply in refused)
    for connection in stalled:
        connection.close()


def test_slow_grammars_hold_up_no_request_that_needs_none(server, http, monkeypatch):
    waiting, release = [], threading.Event()

    def ask(_, pickled):
        waiting.append(pickled)
        release.wait(60)
        return helper_pool.GrammarError("it takes too long to compile")

    monkeypatch.setattr(helper_pool.HelperPool, "_ask", ask)
    with ThreadPoolExecutor(40) as pool:
        bodies = [CHAT | {"structured_outputs": {"regex": f"a{index}"}} for index in range(40)]
        # Each has its own client, since httpx's pool may close a connection that another thread has just taken.
        post = partial(httpx.post, f"{server.url}/v1/chat/completions", headers=KEY, timeout=60, verify=False)
        slow = [pool.submit(post, json=body) for body in bodies]
        try:
            wait_for(lambda: len(waiting) == helper_pool.MAX_PROCESSES)
            assert http.post("/v1/chat/completions", json=CHAT | {"tools": [TIDE]}).status_code == 200
            assert not any(future.done() for future in slow)
        finally:
            release.set()
    assert {future.result().status_code for future in slow} == {400}
