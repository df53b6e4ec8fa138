import asyncio
import itertools
import json
import os
import signal
import subprocess
import sys
import threading
import time

import pytest

from kvrelay.benchmarks.bench.measure import measure
from kvrelay.benchmarks.bench.settings import BenchSettings
from kvrelay.benchmarks.bench.workloads import make_conversations
from tests.cli.scripted import CUT, delta, event, kvrelay, says
from tests.support.checkpoints import QWEN, make_checkpoint
from tests.support.threads import sim_cluster

PROBES = 2


def bench(server, flags, *more):
    result = kvrelay("bench", "--url", server.url, "--json", "--output-tokens", 8, *flags.split(), *more)
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)


def after_the_probes(server, script):
    server.script = lambda body: says("Hi") if body.get("max_tokens") == 2 else script(body)


def write_trace(path, *rows):
    keys = ("timestamp", "input_length", "output_length", "hash_ids")
    path.write_text("\n".join(json.dumps(dict(zip(keys, row, strict=True))) for row in rows))
    return path


@pytest.mark.parametrize("api", ["chat", "completions"])
def test_prompts_have_the_asked_length_in_the_servers_own_tokens(cluster, api):
    run = bench(cluster, f"--api {api} --requests 5 --concurrency 2 --input-tokens 300 --ttft-target-ms 1e9")
    assert [request["output_tokens"] for request in run["requests"]] == [8] * 5
    assert [request["prompt_tokens"] for request in run["requests"]] == pytest.approx([300] * 5, abs=3)
    assert run["summary"]["goodput_per_s"] == run["summary"]["requests_per_s"] > 0


def test_only_a_repeated_salt_finds_the_previous_runs_cache(cluster):
    first = bench(cluster, "--requests 2 --seed 7")
    assert bench(cluster, "--requests 2 --seed 7")["summary"]["cached_token_ratio"] < 0.1
    again = bench(cluster, "--requests 2 --seed 7 --salt", first["settings"]["salt"])
    assert again["summary"]["cached_token_ratio"] > 0.9


def test_a_shared_prefix_is_reusable_from_its_second_use(cluster):
    run = bench(cluster, "--workload shared-prefix --prefix-tokens 512 --prefixes 2 --requests 10 --concurrency 1")
    assert sorted(request["reusable_tokens"] for request in run["requests"]) == [0] * 2 + [512] * 8
    assert run["summary"]["reusable_cached_ratio"] > 0.97
    assert run["summary"]["cached_token_ratio"] == pytest.approx(0.8 * 512 / 768, abs=0.02)


def test_hits_are_divided_by_source(tmp_path):
    with sim_cluster(make_checkpoint(tmp_path, "qwen3", QWEN), prefill=0, decode=2, router="round-robin") as cluster:
        run = bench(cluster, "--workload shared-prefix --prefix-tokens 512 --requests 4 --concurrency 1")
    assert all(sum(request["cached_from"].values()) == request["cached_tokens"] for request in run["requests"])
    shares = run["summary"]["cached_ratio_by_source"]
    assert sum(shares.values()) == pytest.approx(run["summary"]["cached_token_ratio"]) and shares["device"] > 0


@pytest.mark.parametrize("given", [None, [1], {"device": 1}, {"device": "1", "host": 0, "disk": 0, "peer": 0}])
def test_a_server_that_names_no_sources_has_none_in_the_run(server, given):
    server.script = lambda body: [event(choices=[], kvrelay={"cached_from": given}), *says("Hi")]
    assert bench(server, "--requests 1")["summary"]["cached_ratio_by_source"] is None


def test_later_turns_find_the_conversation_in_cache(cluster):
    run = bench(cluster, "--api completions --workload multi-turn --turns 3 --requests 3 --output-tokens 200")
    first, second, _ = run["requests"]
    assert second["reusable_tokens"] == first["prompt_tokens"] + 199
    assert run["summary"]["reusable_cached_ratio"] > 0.97


def test_a_trace_keeps_its_times_lengths_and_sharing(cluster, tmp_path):
    rows = [(5000, 1100, 3, [1, 2, 3]), (5100, 1500, 5, [1, 2, 4]), (5200, 700, 1, [1])]
    flags = ["--trace", write_trace(tmp_path / "t.jsonl", *rows), "--speed", 10, "--concurrency", 1]
    requests = json.loads(kvrelay("bench", "--url", cluster.url, "--json", *flags).stdout)["requests"]
    assert [(r["scheduled_ms"], r["output_tokens"], r["reusable_tokens"]) for r in requests] == [
        (0, 3, 0),
        (10, 5, 1024),
        (20, 1, 512),
    ]
    assert [r["prompt_tokens"] for r in requests] == pytest.approx([1100, 1500, 700], abs=3)
    assert [r["cached_tokens"] for r in requests] == pytest.approx([0, 1024, 512], abs=16)


def test_conversations_carry_the_servers_own_replies_but_not_its_reasoning(server):
    numbers = itertools.count()
    after_the_probes(server, lambda body: [delta(reasoning="Hmm"), *says("Reply ", str(next(numbers)))])
    run = bench(server, "--workload multi-turn --turns 3 --requests 4 --concurrency 1 --think-ms 5")
    assert [len(body["messages"]) for body in server.bodies[PROBES:]] == [1, 3, 5, 1]
    assert [message["content"] for message in server.bodies[-2]["messages"][1::2]] == ["Reply 0", "Reply 1"]
    first, second = run["requests"][:2]
    assert second["scheduled_ms"] == pytest.approx(first["end_ms"] + 5, abs=0.01)
    assert second["reusable_tokens"] == first["prompt_tokens"]


def test_an_open_loop_does_not_wait_for_replies(server):
    all_open = threading.Barrier(110, timeout=60)  # More than HTTP clients allow by default.
    after_the_probes(server, lambda body: [all_open.wait(), says("Hi")][1])
    assert bench(server, "--rate 5000 --requests 110")["summary"]["completed"] == 110


def test_the_wait_for_a_free_slot_counts_as_latency(server):
    requests = bench(server, "--rate 1e9 --requests 4 --concurrency 1")["requests"]
    assert all(request["scheduled_ms"] < 0.01 for request in requests)
    requests.sort(key=lambda request: request["end_ms"])
    assert all(one["end_ms"] <= following["first_token_ms"] for one, following in itertools.pairwise(requests))


def test_a_server_that_refuses_every_optional_field_is_measured_with_warnings(server):
    refused = {"ignore_eos", "stream_options", "max_tokens"}
    server.script = lambda body: (400, "Bad request.") if refused & body.keys() else says("one two", " three")
    run = bench(server, "--requests 2")
    assert server.bodies[-1]["max_completion_tokens"] == 8
    assert [request["output_tokens"] for request in run["requests"]] == [3, 3]
    assert run["summary"]["cached_token_ratio"] is None
    assert "2 replies were shorter than asked, as the server refuses ignore_eos." in run["warnings"]
    assert "2 replies had no usage, so their token counts are estimates." in run["warnings"]


def test_broken_streams_are_errors_and_end_their_conversations(server):
    answers = iter([says("Hi"), says("Hi"), [delta(content="Hi"), CUT], (429, "Full.")])
    after_the_probes(server, lambda body: next(answers))
    run = bench(server, "--workload multi-turn --turns 2 --requests 6 --concurrency 1")
    assert [request["error"] for request in run["requests"]] == [
        None,
        None,
        "The connection broke off before the reply ended.",
        "HTTP 429: Full.",
    ]
    assert (run["summary"]["errors"], run["summary"]["good_ratio"]) == (2, 0.5)
    assert "2 turns were not sent, because an earlier turn had failed." in run["warnings"]


def test_the_key_is_written_nowhere_even_if_the_server_quotes_it(server, tmp_path):
    server.key, saved, page = "sk-Zq81", tmp_path / "run.json", tmp_path / "run.html"
    after_the_probes(server, lambda body: (403, "The key 'sk-Zq81' is over its quota."))
    result = server.run("bench", "--api-key", server.key, "--requests", 2, "--save", saved, "--html", page)
    assert result.exit_code == 1
    for text in (result.output, saved.read_text(), page.read_text()):
        assert "over its quota" in text and "Zq81" not in text


def test_a_server_that_cannot_be_measured_stops_the_run_before_it_starts(server, dead_url):
    assert "Connection refused" in kvrelay("bench", "--url", dead_url).stderr
    server.script = lambda body: (400, "This model has no chat template.")
    result = server.run("bench")
    assert result.exit_code == 1 and "--api completions" in result.stderr and not result.stdout


def test_a_stalled_generator_says_so(server):
    settings = BenchSettings(url=server.url, requests=2, rate=1000)
    stalls = iter([0.05])
    run = asyncio.run(measure(settings, make_conversations(settings), lambda _: time.sleep(next(stalls, 0))))
    assert run.generator.lag_p99_ms > 30 and "fell behind" in run.warnings[0]


def test_ctrl_c_keeps_the_requests_that_had_ended(server):
    def script(body):
        if len(server.bodies) > PROBES + 3:
            stuck.set()
            server.closing.wait()
        return says("Hi")

    server.script, stuck = script, threading.Event()
    command = [sys.executable, "-m", "kvrelay", "bench", "--url", server.url, "--concurrency", "1", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        try:
            assert b"/100 requests" in os.read(process.stderr.fileno(), 4096) and stuck.wait(60)
            process.send_signal(signal.SIGINT)
            run = json.loads(process.communicate(timeout=60)[0])
        finally:
            process.kill()
    assert (process.returncode, run["summary"]["completed"]) == (130, 3)
    assert "interrupted" in run["warnings"][0]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--turns 3", "--turns does not apply to --workload fixed"),
        ("--speed 2", "--speed does not apply to --workload fixed"),
        ("--trace t --input-tokens 5", "--input-tokens does not apply to --workload trace"),
        ("--trace t --rate 1 --speed 2", "Give one of them"),
        ("--trace absent.jsonl", "Cannot read the trace absent.jsonl"),
        ("--workload trace", "needs --trace FILE"),
        ("--workload multi-turn --prefixes 3", "need --prefix-tokens"),
        ("--rate nan", "Bad value for --rate"),
        ("--label \udcff", "Bad value for --label"),
        ("--extra-body [1]", "Bad value for --extra-body"),
        ('--extra-body {"n":2}', "the command sets n itself"),
        ("--url http://me:hunter2@127.0.0.1", "no user name, password or query"),
        ("--url ftp://127.0.0.1", "Bad value for --url"),
        ("--save absent/run.json", "there is no folder absent"),
        ("--trace t --save t", "already reads or writes that file"),
        ("compare run.json", "takes no flag before it"),
    ],
)
def test_bad_flags_are_named_before_anything_is_sent(server, flags, message):
    result = server.run("bench", *flags.split())
    assert (result.exit_code, server.bodies) == (1, [])
    assert message in result.stderr and "hunter2" not in result.stderr


def test_the_commands_load_without_what_they_run():
    heavy = {"aiohttp", "jinja2", "numpy", "ray", "torch"}
    check = f"import sys, kvrelay.cli.app; print(sorted({heavy} & sys.modules.keys()))"
    assert subprocess.check_output([sys.executable, "-c", check]) == b"[]\n"
