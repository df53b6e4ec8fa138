"""--access-log: one line for each request, and none of its text."""

import json
import logging
import random
import socket
from datetime import UTC, datetime

import httpx
import pytest

from kvrelay.core.process.logs import log_as, log_lines, timestamp
from kvrelay.core.process.ray_log_stream import PAGE_BYTES, RayLogStream
from kvrelay.frontend.monitoring.reply_models import STAGES
from kvrelay.frontend.preprocessing.preprocessor import Preprocessor
from tests.frontend.monitoring.scrapes import through
from tests.frontend.monitoring.tenants import TENANTS, TRIAL, ask, ask_until_limited, key, stalled_stream
from tests.support.clients import wait_for
from tests.support.held_steps import held_after

SECRET = "hush"
TURNS = [{"role": "user", "content": SECRET}]
BODIES = {
    "/v1/chat/completions": {"messages": TURNS, "max_tokens": 3},
    "/v1/completions": {"prompt": SECRET, "max_tokens": 3},
    "/v1/responses": {"input": SECRET, "max_output_tokens": 16},
    "/v1/messages": {"messages": TURNS, "max_tokens": 3},
}


def ended(lines, count):
    """The JSON lines of requests by their ids, once there are that many."""

    def written():
        found = [it for it in map(json.loads, lines()) if it["message"] == "The request has ended."]
        return len(found) >= count and found

    by_id = {line["request_id"]: line for line in wait_for(written)}
    assert len(by_id) == len(written()) == count
    return by_id


def reply_id(response):
    if not response.headers["content-type"].startswith("text/event-stream"):
        return response.json()["id"]
    first = json.loads(next(line[6:] for line in response.text.splitlines() if line.startswith("data: ")))
    return first.get("response", first.get("message", first))["id"]


@pytest.mark.parametrize("log_format", ["text", "json"])
def test_either_id_of_each_api_finds_its_one_line(shared, lines, log_format):
    cluster = shared(access_log=True, prefill=1, disagg="always", frontends=1)
    log_as("f0", log_format)
    replies = [
        through(cluster, 0, path, body | {"stream": stream}, **key("coding"))
        for path, body in BODIES.items()
        for stream in (False, True)
    ]
    wait_for(lambda: len(lines()) >= len(replies))
    for reply, line in zip(replies, lines(), strict=True):
        assert reply.headers["x-request-id"] in line and SECRET not in line
        fields = json.loads(line) if log_format == "json" else dict(it.split("=") for it in line.split()[7:])
        assert (fields["reply_id"], fields["route"]) == (reply_id(reply), reply.url.path)
        assert [str(fields[name]) for name in ("tenant", "priority", "status")] == ["coding", "interactive", "200"]
        assert abs((datetime.now(UTC) - datetime.fromisoformat(fields["time"])).total_seconds()) < 600
        assert sum(float(fields[f"{stage}_ms"]) for stage in STAGES) <= float(fields["duration_ms"]) + 0.4  # Rounding.
        if reply.headers["content-type"] == "application/json":
            report, usage = reply.json()["kvrelay"], reply.json()["usage"]
            assert all(str(fields[it]) == str(report[it]) for it in report if it.endswith(("_ms", "_worker")))
            assert int(fields["output_tokens"]) == usage.get("completion_tokens", usage.get("output_tokens"))


def test_each_refusal_has_a_line_whose_cause_is_a_fixed_word(shared, lines, tenants_file, monkeypatch):
    tenants_file.write_text(TENANTS + TRIAL)
    cluster, coding = shared(access_log=True, frontends=1, max_request_bytes=2**16, max_model_len=256), key("coding")
    log_as("f0", "json")
    *served, limited = ask_until_limited(cluster)
    with httpx.Client(base_url=cluster.url, headers=coding, verify=False) as http:
        refusals = {
            "no-key": through(cluster, 0, "/v1/messages", {}),
            "unknown-key": ask(cluster, SECRET),
            "forbidden": http.get("/metrics"),
            "not-found": http.get(f"/{SECRET}%0AINFO?{SECRET}"),
            "unknown-model": ask(cluster, "coding", model=SECRET),
            "wrong-method": http.request("PURGE", "/v1/completions"),
            "invalid-request": ask(cluster, "coding", id=f"{SECRET} !", response_format={"type": SECRET}),
            "context-length": ask(cluster, "coding", prompt=SECRET * 100),
            "body-too-large": ask(cluster, "coding", prompt=SECRET * 2**15),
            "content-encoding": http.post("/tokenize", headers={"content-encoding": SECRET}),
            "websocket": http.get("/v1/responses", headers={"sec-websocket-key": SECRET}),
            "requests-per-minute": limited,
            "head-too-large": http.get("/v1/models", headers={"x": SECRET * 17_000}),
        }
    monkeypatch.setattr(Preprocessor, "preprocess", None)
    refusals["server-error"] = ask(cluster, "coding")
    by_id = ended(lines, len(refusals) + len(served))
    for cause, reply in refusals.items():
        line = by_id[reply.headers["x-request-id"]]
        assert (line["cause"], line["status"]) == (cause, reply.status_code) and "prompt_tokens" not in line
        assert ("tenant" in line) == (reply.status_code not in (401, 431))
    assert SECRET not in "".join(lines()) and "PURGE" not in "".join(lines())


def test_each_route_has_its_name_and_what_is_polled_is_left_out(shared, lines):
    cluster, ops = shared(access_log=True, frontends=1), key("ops")
    log_as("f0", "json")
    paths = through(cluster, 0, "/openapi.json", **ops, **{"x-request-id": "first"}).json()["paths"]
    for path in "/", "/page/main.js", "/live", "/health", "/cluster", "/status", "/metrics", "/requests/first":
        assert through(cluster, 0, path, **ops).status_code == 200
    for path in paths:
        with httpx.Client(base_url=cluster.url, verify=False) as http:
            http.delete(path.format(name=SECRET, id=SECRET))
    assert [line["route"] for line in ended(lines, 1 + len(paths)).values()] == ["/openapi.json", *paths]


def test_a_client_that_leaves_is_cancelled_and_no_fault_of_the_servers(shared, lines):
    cluster = shared(access_log=True, frontends=1)
    log_as("f0", "json")
    with stalled_stream(cluster, "evals", tokens=2) as stream:
        next(stream.iter_bytes())
    ended(lines, 1)
    body = json.dumps({"prompt": "a", "max_tokens": 9000})
    head = f"POST /v1/completions HTTP/1.1\r\nx-api-key: evals-key\r\nx-request-id: gone\r\ncontent-length: {len(body)}"
    with held_after(0):
        with socket.create_connection(("127.0.0.1", cluster.port)) as client:
            client.sendall(f"{head}\r\n\r\n{body}".encode())
            wait_for(lambda: cluster.frontends[0].replica.routers.num_open_requests)
        streamed, whole = ended(lines, 2).values()
    assert {(line["outcome"], line["cause"]) for line in (streamed, whole)} == {("cancelled", "client-gone")}
    assert (streamed["status"], whole["status"]) == (200, 499) and streamed["output_tokens"] > 0


@pytest.mark.parametrize("logs_prompts", [False, True])
def test_a_request_that_was_logged_anyway_has_one_line(shared, lines, logs_prompts):
    cluster = shared(access_log=True, enable_log_requests=logs_prompts, frontends=1)
    log_as("f0", "json")
    ask(cluster, "coding")
    with stalled_stream(cluster, "evals", tokens=0):

        async def give_up():
            cluster.frontends[0].replica.give_up()

        cluster.on_loop(give_up())
        ended(lines, 2)
    cluster.restart_frontends()
    by_tenant = {line["tenant"]: line for line in ended(lines, 2).values()}
    assert [by_tenant[name]["level"] for name in ("coding", "evals")] == ["INFO", "WARNING"]
    assert (by_tenant["evals"]["status"], by_tenant["evals"]["cause"]) == (200, "unavailable")


def test_a_frontend_that_ends_writes_what_waits(shared, lines, monkeypatch):
    monkeypatch.setattr("kvrelay.frontend.monitoring.requests.log_lines._WAIT_S", 600)
    cluster = shared(access_log=True, frontends=1)
    log_as("f0")
    ask(cluster, "coding")
    assert lines() == []
    cluster.restart_frontends()
    assert len(lines()) == 1


@pytest.mark.parametrize("log_format", ["text", "json"])
@pytest.mark.parametrize("request_id", ["req_1", "a__ray_tqdm_magic_token__"])
def test_the_quick_way_writes_what_logging_would_and_nothing_that_ray_drops(lines, log_format, request_id):
    log_as("f0", log_format)
    (logger := logging.getLogger("kvrelay.quick")).setLevel(logging.INFO)
    figures = {"time": timestamp(86_400.0625), "route": "/100%s", "status": 200, "ms": 0.5, "by": {"host": 1}}
    log_lines(logger, "It ended.", [(request_id, figures)] * 2)
    logger.info("It ended.", extra={"request_id": request_id, "figures": figures})
    quick, again, plain = lines()
    assert quick == again == plain and "1970-01-02T00:00:00.062+00:00" in plain and "__ray_tqdm" not in plain
    assert log_format == "text" or json.loads(plain)["request_id"] == request_id


def test_a_reader_that_sees_the_file_grow_by_pages_gets_only_whole_lines(tmp_path):
    rng, written = random.Random(0), []
    with (path := tmp_path / "stderr").open("a", encoding="utf-8") as file:
        stream = RayLogStream(file)
        for _ in range(200):
            written += (batch := [rng.choice("xé") * rng.randint(1, 500) for _ in range(rng.choice([1, 2, 40]))])
            stream.write("".join(f"{line}\n" for line in batch))
    content = path.read_bytes()
    assert set(content[PAGE_BYTES - 1 :: PAGE_BYTES]) == {ord("\n")}
    assert [line.decode().rstrip("\r") for line in content.split(b"\n")[:-1]] == written
    assert content.count(b"\r") < len(content) / 8
