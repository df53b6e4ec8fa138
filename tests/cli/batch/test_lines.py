"""What each kind of line and file gives."""

import json
import os
import random

import pytest
from openai.types.chat import ChatCompletion

from tests.cli.batch.jobs import line, numbered
from tests.cli.scripted import kvrelay
from tests.support.checkpoints import QWEN, make_checkpoint
from tests.support.threads import sim_cluster

TURNS = [{"role": "user", "content": "When is high water? " * 5}]


def test_every_generating_route_gives_a_whole_reply_and_counts_its_tokens(cluster, files):
    files.write(
        [
            line("chat", "/v1/chat/completions", messages=TURNS, max_tokens=3, stream=True, stream_options={}),
            line("text", prompt="High", max_tokens=4, stream=True),
            line("responses", "/v1/responses", input=TURNS, max_output_tokens=16, stream=True),
            line("messages", "/v1/messages", messages=TURNS, max_tokens=5, stream=True),
        ]
    )
    summary = files.run(cluster, "--max-concurrency", 1).stdout
    for result in files.results():
        assert list(result) == ["id", "custom_id", "response", "error"] and result["error"] is None
        assert result["response"]["status_code"] == 200 and result["response"]["request_id"].startswith("req_")
    bodies = {name: result["response"]["body"] for name, result in files.by_id().items()}
    chat = ChatCompletion.model_validate(bodies["chat"]).usage.prompt_tokens
    cached = sum(sum(body["kvrelay"]["cached_from"].values()) for body in bodies.values())
    prompt = 3 * chat + len("High")
    assert cached > 0
    assert f"{prompt} prompt ({cached / prompt:.0%} cached), 28 output" in summary
    assert "4 succeeded, 0 failed" in summary


def test_a_body_is_sent_as_it_is_but_at_the_lowest_class(server, files):
    body = {"prompt": "a", "seed": 2**63 + 1, "logit_bias": {"9": 0.5, "1": -1}, "model": "gpt-4o"}
    files.write([line(7, **body, service_tier="priority", stream=True)])
    files.run(server, "--model", "tiny")
    assert server.bodies == [body | {"service_tier": "flex", "model": "tiny"}]
    assert list(files.by_id()) == [7]


@pytest.mark.parametrize(
    ("text", "custom_id", "code", "cause"),
    [
        ('{"custom_id": "x", "url": ', None, "invalid_json_line", "truncated"),
        ('{"custom_id": "x", "body": {"top_p": NaN}}', None, "invalid_json_line", "byte 37"),
        pytest.param("[" * 100_000, None, "invalid_json_line", "nested too deeply", id="deep"),
        pytest.param(f'{{"body": {"[" * 300}{"]" * 300}}}', None, "invalid_json_line", "too deeply", id="deep body"),
        ("[]", None, "invalid_json_line", "not a JSON object"),
        ('{"url": "/v1/completions", "body": {}}', None, "missing_custom_id", "no custom_id"),
        (line(True), None, "invalid_custom_id", "string"),
        (line("x").replace("POST", "GET"), "x", "invalid_method", '"GET"'),
        (line("x", "/v1/embeddings"), "x", "invalid_url", "/v1/embeddings"),
        (line("x", "/v1/../cluster"), "x", "invalid_url", "one of /v1/chat/completions"),
        (line("x", ["a"]), "x", "invalid_url", '["a"]'),
        ('{"custom_id": "x", "url": "/v1/completions", "body": "{}"}', "x", "invalid_body", "not a JSON object"),
        (line("r0", prompt="again"), "r0", "duplicate_custom_id", "line 1"),
    ],
)
def test_a_bad_line_is_an_error_for_that_line_alone(server, files, text, custom_id, code, cause):
    files.write([line("r0"), "", text, line("r1")])
    summary = files.run(server, status=3).stdout
    bad, *good = files.results()
    assert (bad["custom_id"], bad["response"], bad["error"]["code"]) == (custom_id, None, code)
    assert bad["error"]["message"].startswith("Line 3 ") and cause in bad["error"]["message"]
    assert sorted(it["custom_id"] for it in good if not it["error"]) == sorted(server.prompts()) == ["r0", "r1"]
    assert f"1 with {code}. Line 3" in summary


def test_a_line_that_the_server_refuses_has_its_answer_and_its_number(cluster, files):
    files.write([line("r0"), line("hot", prompt="a", temperature=-1), line("other", prompt="a", model="other")])
    files.run(cluster, status=3)
    good, hot, other = (files.by_id()[name] for name in ("r0", "hot", "other"))
    assert good["error"] is None
    assert hot["response"]["status_code"] == 400 and hot["response"]["body"]["error"]["param"] == "temperature"
    assert hot["error"]["message"].startswith("Line 2: HTTP 400")
    assert other["error"]["code"] == "model_not_found"


@pytest.mark.parametrize(
    ("encoding", "ending"),
    [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-16-be", "\n"), ("utf-32", "\r")],
)
def test_files_read_the_same_however_they_were_saved(server, files, encoding, ending):
    # In UTF-16, U+0A0D has the bytes of a line's end. Lines of this length cross the reader's buffers anywhere.
    prompts = [f"{index} é\u2028\u2029\x85\u0a0d🌊" * 37 for index in range(20)]
    lines = [line(it, prompt=it) for it in prompts]
    files.source.write_bytes(ending.join([lines[0], "", " \t", "\ufeff" + lines[1], *lines[2:]]).encode(encoding))
    files.run(server)
    assert sorted(server.prompts()) == sorted(files.by_id()) == sorted(prompts)

    files.write(lines)
    assert "20 of 20 lines already" in files.run(server).stderr


@pytest.mark.parametrize(("encoding", "damage"), [("utf-8", b"\xe9"), ("utf-16-le", b"\x00\xd8")])
def test_bytes_that_are_not_text_fail_only_their_line(server, files, encoding, damage):
    text = "\n".join([line("r0"), line("x", prompt="caf?"), line("r1")])
    files.source.write_bytes(text.encode(encoding).replace("?".encode(encoding), damage))
    files.run(server, status=3)
    assert files.results()[0]["error"]["message"].startswith("Line 2 has bytes that are not text")
    assert sorted(server.prompts()) == ["r0", "r1"]


def test_an_empty_input_gives_an_empty_output(dead_url, files):
    files.write([""])
    assert "has no lines" in files.run(dead_url).stderr
    assert files.results() == []


@pytest.mark.parametrize(("name", "cause"), [("gone", "No such file"), (".", "a folder"), ("pipe", "read twice")])
def test_an_input_that_cannot_be_read_is_named(files, tmp_path, dead_url, name, cause):
    os.mkfifo(tmp_path / "pipe")
    result = kvrelay("batch", tmp_path / name, files.output, "--url", dead_url)
    assert result.exit_code == 1 and cause in result.stderr and not files.output.exists()


def test_an_input_that_changes_during_the_run_stops_it(server, files):
    lines = [line(f"r{index}", prompt="a" * 50_000) for index in range(3)]
    files.write(lines)
    answer = server.answer
    server.answer = lambda body: files.write(lines[::-1][:1] * 3) or answer(body)
    assert "was changed during the run" in files.run(server, "--max-concurrency", 1, status=1).stderr
    assert list(files.by_id()) == ["r0"]


def test_lines_that_share_a_prefix_find_it_in_a_small_cache(files, tmp_path):
    rules, draw = "Answer from the log. " * 10, random.Random(0)
    logs = [draw.randbytes(300).hex() for _ in range(4)]
    lines = [
        line(f"{log[:8]} {index}", prompt=f"{rules}{log} Question {index}?", max_tokens=1)
        for index in range(4)
        for log in logs
    ]

    def cached_share(*flags):
        files.output.unlink(missing_ok=True)
        files.run(cluster, "--max-concurrency", 1, *flags)
        usages = [it["response"]["body"]["usage"] for it in files.results()]
        cached = sum(it["prompt_tokens_details"]["cached_tokens"] for it in usages)
        return cached / sum(it["prompt_tokens"] for it in usages)

    files.write(lines)
    with sim_cluster(make_checkpoint(tmp_path, "qwen3", QWEN), prefill=0, kv_blocks=80, max_model_len=1024) as cluster:
        assert cached_share("--no-group-prefixes") < 0.3
        assert cached_share() > 0.75


def test_the_order_of_a_messages_keys_does_not_part_a_group(server, files):
    def chat(name, text, order):
        turn = dict([("role", "user"), ("content", text * 300)][::order])
        return line(name, "/v1/chat/completions", messages=[turn], prompt=name)

    files.write(chat(f"{text}{order}", text, order) for order in (1, -1) for text in "abcd")
    files.run(server, "--max-concurrency", 1)
    texts = [name[0] for name in server.prompts()]
    assert texts[::2] == texts[1::2]


def test_without_grouping_one_slot_keeps_the_files_order(server, files):
    files.write(numbered(12))
    files.run(server, "--no-group-prefixes", "--max-concurrency", 1)
    assert list(files.by_id()) == [json.loads(it)["custom_id"] for it in numbered(12)]
