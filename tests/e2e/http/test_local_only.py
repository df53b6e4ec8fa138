"""A server on loopback with no key answers this machine's programs, and not the pages in its browser."""

import httpx
import pytest

from tests.support.checkpoints import HI, QWEN, make_checkpoint
from tests.support.threads import sim_cluster

CHAT = {"model": "tiny", "messages": HI, "max_tokens": 2}
STRANGER = {"host": "other.example", "origin": "https://other.example"}


@pytest.fixture(scope="module")
def http(tmp_path_factory):
    folder = make_checkpoint(tmp_path_factory.mktemp("local"), "qwen3", QWEN)
    flags = {"allowed_origins": "https://app.example", "allowed_hosts": "llm.example,one.example:8443"}
    with (
        sim_cluster(folder, served_model_name="tiny", prefill=0, **flags) as server,
        httpx.Client(base_url=server.url, timeout=60) as session,
    ):
        yield session


def ask(http, headers, path="/v1/chat/completions"):
    headers = {name: value.format(port=http.base_url.port).encode() for name, value in headers.items()}
    return http.post(path, json=CHAT, headers=headers)


@pytest.mark.parametrize(
    "headers",
    [
        {},
        *({"host": it} for it in ("LocalHost:1", "[::1]:80", "127.1.2.3", "0.0.0.0:8000", "app.localhost")),
        *({"host": it} for it in ("llm.example", "llm.example:443", "one.example:8443")),
        *({"origin": it} for it in ("http://127.0.0.1:{port}", "http://localhost:{port}", "https://app.example")),
        {"host": "llm.example", "origin": "https://llm.example"},  # The status page, behind a reverse proxy.
        {"host": "localhost:9", "origin": "http://localhost:9"},  # And through a tunnel.
    ],
    ids=str,
)
def test_local_clients_and_those_that_are_listed_get_in(http, headers):
    assert ask(http, headers).status_code == 200


@pytest.mark.parametrize(
    ("headers", "flag"),
    [
        *(({"origin": it}, "--allowed-origins") for it in ("https://other.example", "null", "http://localhost:9", "é")),
        *(({"host": it}, "--allowed-hosts") for it in ("localhost.example", "127.0.0.1.example", "one.example", "[")),
        (STRANGER, "--allowed-hosts"),  # A page whose name now leads here is its own origin.
    ],
    ids=str,
)
def test_others_get_a_403_that_names_the_flag(http, headers, flag):
    response = ask(http, headers)
    assert response.status_code == 403 and flag in response.json()["error"]["message"]


def test_the_refusal_has_anthropics_shape_under_messages(http):
    body = ask(http, {"origin": "https://other.example"}, "/v1/messages").json()
    assert (body["type"], body["error"]["type"]) == ("error", "permission_error")


def test_only_the_probes_answer_to_any_name(http):
    paths = http.get("/openapi.json").json()["paths"]
    assert {path for path in paths if http.get(path, headers=STRANGER).status_code != 403} - {"/"} == {
        "/live",
        "/health",
    }


@pytest.mark.parametrize("flags", [{"api_key": "k"}, {"allowed_hosts": "*", "allowed_origins": "*"}], ids=str)
def test_a_key_or_a_star_lets_any_name_in(serve, flags):
    server = serve("qwen3", QWEN, prefill=0, **flags)
    headers = {"host": "one.example", "origin": "https://two.example", "x-api-key": "k"}
    assert httpx.get(f"{server.url}/v1/models", headers=headers).status_code == 200
