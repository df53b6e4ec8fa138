"""`kvrelay status`."""

import io
import json
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
from rich.console import Console
from typer.testing import CliRunner

from kvrelay.cli.app import app
from kvrelay.cli.commands import status as command
from kvrelay.cli.flags.status_settings import StatusSettings
from kvrelay.core.protocol.membership import Link
from tests.frontend.monitoring.scrapes import through
from tests.frontend.monitoring.tenants import TENANTS, ask
from tests.support.checkpoints import QWEN, make_checkpoint
from tests.support.clients import wait_for
from tests.support.threads import sim_cluster
from tests.support.tiers import SMALL_POOL, evict_to_host


def status(url, *flags):
    return CliRunner().invoke(app, ["status", "--url", url, *flags])


@pytest.mark.usefixtures("patient_monitors")
def test_it_prints_the_pools_and_requests_and_says_loudly_what_is_wrong(tmp_path):
    flags = {"api_key": "k", "disagg": "always", "frontends": 2, "served_model_name": "[bold]m\x1b[2J"}
    with sim_cluster(make_checkpoint(tmp_path, "qwen3", QWEN), **flags) as cluster:
        through(cluster, 1, "/v1/completions", {"prompt": "x" * 1234, "max_tokens": 7}, **{"x-api-key": "k"})
        well = status(cluster.url, "--api-key", "k")
        rows = [" ".join(line.split()) for line in well.stdout.splitlines()]
        assert well.exit_code == 0 and rows[0].startswith(r"[bold]m\x1b[2J ready")
        for words in ("w0 prefill ready 127.0.0.1 sim", "w1 decode ready", "f1 ready on", "ok w0 -> w1 1,234 7"):
            assert any(words in row for row in rows), words

        membership = cluster.membership
        membership.warning, membership.unfit = "KV moves slowly.", "Fast transfer is required."
        membership.links = [Link("w0", "w1", "tcp", 0.4, "it is TCP")]
        membership.workers[0].state, membership.workers[0].problem = "lost", "[red]a.bin\x1b[2J has changed"
        membership.frontends[1].problem = "its process died"
        cluster.publish()
        ill = status(cluster.url, "--api-key", "k")
        assert ill.stdout.splitlines()[1:3] == [f"NOT READY: {membership.unfit}", f"WARNING: {membership.warning}"]
        assert ill.stdout.splitlines()[3:6] == [
            "Lost: w0.",
            r"w0: [red]a.bin\x1b[2J has changed",
            "f1: its process died",
        ]
        assert ill.exit_code == 1 and "0.40 GB/s by tcp. SLOW: it is TCP" in ill.stdout
        assert json.loads(status(cluster.url, "--api-key", "k", "--json").stdout)["problem"] == membership.unfit
        assert "needs an API key" in status(cluster.url).stderr


@pytest.mark.usefixtures("patient_monitors")
def test_it_prints_a_row_for_each_source_of_cached_tokens_that_is_on(tmp_path, cluster):
    with sim_cluster(make_checkpoint(tmp_path, "qwen3", QWEN), **SMALL_POOL) as tiered:
        evict_to_host(tiered, "a" * 200)
        through(tiered, 0, "/v1/completions", {"prompt": "a" * 200, "max_tokens": 1})
        row = r"\nhost +[1-9]\d*% +\d+% of 256 B +12 at [\d.]+ \w+/s +\d+ at "
        shown = wait_for(lambda: re.search(row, text := status(tiered.url).stdout) and text)
    assert "\ndisk" not in shown and "\nhost" not in status(cluster.url).stdout


@pytest.mark.parametrize(
    ("path", "flags", "words"),
    [
        ("/elsewhere", [], "gives no status that this kvrelay can read"),
        ("", ["--watch"], "--watch needs a terminal"),
        ("", ["--timeout-s", "0"], "Bad value for --timeout-s"),
        ("", ["--request", "../status?"], "Bad value for --request"),
        ("", ["--request", ""], "Bad value for --request"),
        ("/elsewhere", ["--request", "a"], "gives no status that this kvrelay can read"),
    ],
)
def test_a_mistake_is_one_line(cluster, path, flags, words):
    result = status(cluster.url + path, *flags)
    assert result.exit_code == 1 and words in result.stderr and result.stderr.count("\n") == 1


def test_watching_a_server_that_stands_still_takes_its_verdict_off_the_screen(cluster, monkeypatch):
    console = Console(file=io.StringIO(), force_terminal=True)
    answers = [command._fetch(settings := StatusSettings(url=cluster.url))]

    def fetch(_):
        if answers:
            return answers.pop()
        wait_for(lambda: "The server does not answer." in console.file.getvalue())
        raise KeyboardInterrupt

    monkeypatch.setattr(command, "_fetch", fetch)
    monkeypatch.setattr(command, "_STALE_S", 0.01)
    monkeypatch.setattr(command, "time", SimpleNamespace(sleep=lambda _: None))
    command._watch(settings, console)
    assert console.file.getvalue().rindex("does not answer") > console.file.getvalue().rindex("ready")


def test_a_server_that_is_down_is_named(dead_url):
    assert f"Cannot connect to {dead_url}" in status(dead_url).stderr


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shared")
    (tenants := folder / "tenants.yaml").write_text(TENANTS)
    with sim_cluster(make_checkpoint(folder, "qwen3", QWEN), tenants_file=str(tenants), prefill=0) as cluster:
        yield cluster


def rows_of(result):
    return [" ".join(line.split()) for line in result.stdout.splitlines()]


def test_an_admin_sees_each_tenants_usage_and_a_refused_file(shared):
    ask(shared, "evals"), ask(shared, "evals", max_tokens=[])
    text = "\n".join(rows_of(status(shared.url, "--api-key", "ops-key")))
    assert (
        re.search(r"\nevals batch x1 0 1 ok, 1 invalid [\d.]+ 0% [\d.]+ p50 ", text) and " s evals ok w0 40 5" in text
    )
    (file := Path(shared.launch.config.tenants_file)).write_text("version: 7")
    refused = wait_for(lambda: [it for it in rows_of(status(shared.url, "--api-key", "ops-key")) if "REFUSED" in it])
    file.write_text(TENANTS)
    assert "line 1: this kvrelay reads version 1" in refused[0]


def test_another_key_is_told_that_it_needs_an_admins_and_still_finds_its_own_request(shared):
    own = "--api-key", "coding-key"
    refused = status(shared.url, *own)
    assert refused.exit_code == 1 and "not an admin's" in refused.stderr and refused.stderr.count("\n") == 1
    reply_id = ask(shared, "coding", id="a//b").json()["id"]
    ask(shared, "coding", id="a//b", model="other"), ask(shared, "ops", id="theirs")
    both = rows_of(status(shared.url, *own, "--request", "a//b"))
    assert {f"Reply {reply_id}", "Tenant coding, interactive", "Tokens 40 in (0 cached), 5 out"} < {*both}
    assert any(row.startswith("Outcome invalid, unknown-model, HTTP 404") for row in both)
    as_json = status(shared.url, *own, "--request", reply_id, "--json")
    assert as_json.exit_code == 0 and [it["id"] for it in json.loads(as_json.stdout)["requests"]] == ["a//b"]
    missing = status(shared.url, *own, "--request", "theirs")
    assert missing.exit_code == 1 and "No recent request of the tenant coding" in missing.stderr


@pytest.mark.parametrize(
    "command",
    ["chat --quick Hi --max-tokens 3", "bench --requests 2 --input-tokens 20 --output-tokens 3"],
    ids=["chat", "bench"],
)
def test_the_clients_need_no_admin(shared, command):
    result = CliRunner().invoke(app, [*command.split(), "--url", shared.url, "--api-key", "coding-key"])
    assert result.exit_code == 0 and "403" not in result.stderr, result.output


@pytest.mark.parametrize("command", ["scale --decode 2", "apply --undo", "doctor"])
def test_the_commands_that_change_a_cluster_say_that_no_key_will_do(shared, command):
    result = CliRunner().invoke(app, [*command.split(), "--url", shared.url], env={"KVRELAY_API_KEY": "coding-key"})
    assert result.exit_code == 1 and "needs Ray's credentials, which no API key replaces" in result.stderr


@pytest.mark.usefixtures("patient_monitors")
def test_it_prints_the_acceptance_of_drafts_or_why_there_are_none(tmp_path):
    flags = {"prefill": 0, "speculative_method": "ngram", "sim_token_ms": 1}
    with sim_cluster(make_checkpoint(tmp_path, "qwen3", QWEN), **flags) as cluster:
        through(cluster, 0, "/v1/completions", {"prompt": "Hi", "max_tokens": 400})
        wait_for(lambda: re.search(r"from context +\d+ +\d+ +\d+%", status(cluster.url).stdout))
        assert "Speculation: ngram\n" in status(cluster.url).stdout
        limits = cluster.membership.versions[0].limits
        limits.speculation, limits.speculation_obstacle = "off", "it has recurrent layers"
        cluster.publish()
        assert "Speculation: off (it has recurrent layers)" in status(cluster.url).stdout
