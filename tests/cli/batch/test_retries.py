"""A server that is busy, fails, restarts or is the wrong one."""

import json
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from kvrelay.benchmarks.harness.client.endpoint import Answer
from kvrelay.cli.batch import progress, server_watch
from kvrelay.cli.batch.answers import asked_wait_s
from tests.cli.batch.jobs import OK, line, numbered, refusal
from tests.cli.scripted import CUT, kvrelay
from tests.support.checkpoints import QWEN, make_checkpoint
from tests.support.clients import wait_for
from tests.support.threads import sim_cluster

FAULTS = [refusal(500), refusal(503), refusal(408), (502, b"<h1>Bad\ngateway</h1>", {}), CUT]


def first_times(count, answer, prompt="r1"):
    """Gives that answer to one prompt, `count` times."""
    seen = Counter()

    def script(body):
        seen[body["prompt"]] += 1
        return answer if body["prompt"] == prompt and seen[prompt] <= count else OK

    return script


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_tried_again(server, files, fault):
    files.write(numbered(3))
    server.answer = first_times(6, fault)
    assert "6 after a fault" in files.run(server).stdout
    files.assert_each_succeeded_once(3)


@pytest.mark.parametrize("fault", FAULTS)
def test_a_line_that_always_fails_on_a_working_server_gets_its_error(server, files, fault):
    files.write(numbered(2))
    server.answer = first_times(100, fault)
    files.run(server, status=3)
    result = files.by_id()["r1"]
    assert result["error"]["message"].startswith("Line 2: ") and server.prompts().count("r1") == 7
    if fault is CUT:
        assert (result["response"], result["error"]["code"]) == (None, "no_reply")
    else:
        assert result["response"]["status_code"] == fault[0] and result["response"]["body"]["error"]["message"]


def test_any_number_of_429s_fails_no_line_and_each_is_waited_out(server, files):
    files.write(numbered(2))
    server.answer = first_times(20, refusal(429, retry_after="3600", retry_after_ms="15"))
    began = time.monotonic()
    assert "20 after a 429" in files.run(server, "--max-outage-s", 0).stdout
    assert time.monotonic() - began > 20 * 0.015
    files.assert_each_succeeded_once(2)


@pytest.mark.parametrize(
    ("headers", "wait_s"),
    [
        ({"retry-after": "7"}, 7),
        ({"retry-after": "1", "retry-after-ms": "250"}, 0.25),
        ({"retry-after": "0"}, 0.01),
        ({"retry-after": "inf"}, 300),
        *(({"retry-after": it}, 1) for it in ("nan", "-1", "Sat, 02 Jan 2027 08:00:00 GMT")),
        ({}, 1),
    ],
)
def test_the_wait_is_the_servers_within_bounds(headers, wait_s):
    assert asked_wait_s(Answer(429, headers, b"", "")) == wait_s


@pytest.mark.parametrize("status", [429, 503])
def test_a_request_that_could_never_pass_fails_at_once(server, files, status):
    files.write(numbered(2))
    server.answer = first_times(100, refusal(status, "Too many tokens.", x_should_retry="false"))
    files.run(server, status=3)
    assert files.by_id()["r1"]["error"]["message"] == f"Line 2: HTTP {status}: Too many tokens."
    assert len(server.bodies) == 2


def test_max_concurrency_is_reached_and_not_passed(server, files):
    files.write(numbered(12))
    together, places = threading.Barrier(3, timeout=20), threading.Semaphore(3)

    def answer(body):
        if not places.acquire(blocking=False):
            return refusal(400)
        together.wait()
        places.release()
        return OK

    server.answer = answer
    files.run(server, "--max-concurrency", 3)
    files.assert_each_succeeded_once(12)


@pytest.mark.parametrize("fault", [refusal(503, "No worker is ready."), CUT])
def test_an_outage_is_one_fault_however_long_it_lasts(server, files, fault):
    files.write(numbered(4))
    server.answer = lambda body: OK if len(server.bodies) > 30 else fault
    files.run(server)
    files.assert_each_succeeded_once(4)
    assert max(Counter(server.prompts()).values()) == 2


@pytest.mark.parametrize(
    ("answer", "words"),
    [
        (refusal(503, "No worker is ready."), "(--max-outage-s). HTTP 503: No worker is ready."),
        (CUT, "(--max-outage-s). The connection broke off"),
        (refusal(401), "refused the API key"),
        (refusal(403, "The key secret is barred."), "HTTP 403: The key [key] is barred."),
        (refusal(307, location="/elsewhere"), "redirect"),
        ((200, b"<html>", {}), "not a JSON object"),
    ],
)
def test_what_would_fail_every_line_stops_the_run_and_fails_none(server, files, answer, words):
    files.write(numbered(30))
    server.answer = lambda body: OK if len(server.bodies) <= 5 else answer
    result = files.run(server, "--max-outage-s", 0.05, "--max-concurrency", 1, "--api-key", "secret", status=1)
    assert words in result.stderr and "5 succeeded, 0 failed, 25 left" in result.stdout
    server.answer = lambda body: OK
    files.run(server)
    files.assert_each_succeeded_once(30)


def test_a_server_that_hangs_stops_the_run(server, files, monkeypatch):
    monkeypatch.setattr(server_watch, "_SILENCE_S", 0.01)

    def hang(body):
        monkeypatch.setattr(server_watch, "_MODELS_TIMEOUT_S", 0.02)
        server.models = server.hold
        return server.hold()

    files.write(numbered(1))
    server.answer = hang
    assert "has been down" in files.run(server, "--max-outage-s", 0.05, status=1).stderr
    assert files.results() == []


def test_a_long_wait_at_a_live_server_is_no_outage_and_a_pipe_gets_progress(server, files, monkeypatch):
    monkeypatch.setattr(server_watch, "_SILENCE_S", 0)
    monkeypatch.setattr(progress, "_LOG_LINE_S", 0)
    files.write(numbered(1))
    asked, models = [], server.models
    server.models = lambda: asked.append(1) or models()
    server.answer = lambda body: wait_for(lambda: len(asked) > 30) and OK
    assert "0/1 lines, 0 failed, 1 open" in files.run(server, "--max-outage-s", 0).stderr
    assert server.prompts() == ["r0"]


def test_no_server_is_said_at_once(dead_url, files):
    files.write([line("r0"), "junk"])
    assert files.run(dead_url, status=1).stderr == f"error: Cannot connect to {dead_url}/v1: Connection refused.\n"
    assert files.results() == []


def test_a_wrong_path_or_a_model_that_all_lines_name_fails_no_line(cluster, files):
    files.write(line(f"r{index}", prompt="a", max_tokens=1, model="gpt-4o") for index in range(3))
    assert "Check --url" in files.run(f"{cluster.url}/api", status=1).stderr
    errors = files.run(cluster, status=1).stderr
    assert "The server has no model gpt-4o" in errors
    files.run(cluster, "--model", errors.partition("one of: ")[2].removesuffix(".\n").split(", ")[0])
    files.assert_each_succeeded_once(3)


def test_a_real_server_with_a_key_and_a_short_queue_that_restarts(files, tmp_path):
    files.write(line(f"r{index}", prompt=f"r{index}", max_tokens=4) for index in range(150))
    flags = {"prefill": 0, "api_key": ["right"], "max_queued_requests": 32, "sim_token_ms": 1, "drain_timeout_s": 0}
    with sim_cluster(make_checkpoint(tmp_path, "qwen3", QWEN), max_num_seqs=4, **flags) as cluster:
        assert "refused the API key" in files.run(cluster, "--api-key", "wrong", status=1).stderr
        assert files.results() == []
        with ThreadPoolExecutor() as pool:
            restart = pool.submit(lambda: wait_for(files.count) and cluster.restart_frontends())
            files.run(cluster, "--api-key", "right")
            restart.result()
    files.assert_each_succeeded_once(150)


def test_a_tenant_with_limits_and_no_view_of_the_cluster_finishes_its_file(files, tmp_path):
    made = json.loads(kvrelay("key", "evals", "--json").stdout)
    settings = {"keys": [made["digest"]], "max-concurrent": 4, "tokens-per-minute": 3000}
    (tenants := tmp_path / "tenants.yaml").write_text(json.dumps({"version": 1, "tenants": {"evals": settings}}))
    lines = [line(f"r{index}", "/v1/responses", input="Hi", max_output_tokens=16) for index in range(12)]
    files.write([*lines, line("huge", prompt="a" * 3500, max_tokens=1)])
    flags = {"prefill": 0, "tenants_file": str(tenants), "sim_token_ms": 2}
    with sim_cluster(make_checkpoint(tmp_path, "qwen3", QWEN), **flags) as cluster:
        files.run(cluster, "--api-key", made["key"], status=3)
    results = files.by_id()
    assert results.pop("huge")["response"]["status_code"] == 429
    assert [it["response"]["body"]["service_tier"] for it in results.values()] == ["flex"] * 12
