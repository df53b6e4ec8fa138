"""How traces reach a collector, and what one that fails costs."""

import logging
import socket
import subprocess
import sys
import threading
import time
from base64 import b64encode

import pytest

from kvrelay.core.errors import StartupError
from kvrelay.core.protocol.membership import Version
from kvrelay.frontend.preprocessing.served_model import ServedModel
from kvrelay.frontend.tracing import sender
from tests.support.clients import wait_for
from tests.support.otlp import otlp_receiver
from tests.support.paths import ROOT

both_protocols = pytest.mark.parametrize("protocol", ["http", "grpc"])


def apply(cluster, endpoint, **variables):
    """As `kvrelay apply` ends for a frontend."""
    launch, (old,) = cluster.launch, cluster.membership.versions
    config = launch.config.model_copy(update={"otlp_traces_endpoint": endpoint})
    model = ServedModel(config, launch.checkpoint, launch.tokenizer_folder)
    cluster.frontends[0].replica.add_version(old.number + 1, model, variables)
    cluster.membership.versions = [Version(old.number + 1, old.worker_set, old.limits)]
    cluster.publish()


def test_the_path_the_login_the_headers_and_the_compression_are_used(traced, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_HEADERS", "X-Team=a%20b")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TRACES_COMPRESSION", "gzip")
    cluster = traced("http://me:p%2Fw@{}/otlp/v1/traces?token=t")
    cluster.ask("a")
    cluster.receiver.trace_of("a")
    (call,), login = cluster.receiver.calls, b64encode(b"me:p/w").decode()
    assert call.path == "/otlp/v1/traces?token=t"
    assert call.headers.items() >= {"x-team": "a b", "content-encoding": "gzip"}.items()
    assert call.headers["authorization"] == f"Basic {login}"


@pytest.mark.parametrize(("endpoint", "protocol"), [("https://{}", "http"), ("grpc://{}", "grpc")])
def test_tls_with_a_certificate_of_ones_own(traced, tmp_path, monkeypatch, endpoint, protocol):
    files = tmp_path / "certificate.pem", tmp_path / "key.pem"
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=collector -addext"
    arguments = ["subjectAltName=IP:127.0.0.1", "-out", files[0], "-keyout", files[1]]
    subprocess.run([*command.split(), *arguments], check=True, capture_output=True)
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_CERTIFICATE", str(files[0]))
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(tmp_path / "not-this-one.pem"))
    cluster = traced(endpoint, protocol, files)
    cluster.ask("a")
    assert cluster.receiver.trace_of("a").name == "text_completion tiny"


@both_protocols
def test_a_change_turns_it_on_sends_it_elsewhere_with_other_headers_and_turns_it_off(
    traced, stack, monkeypatch, protocol
):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_HEADERS", "x-key=first")
    before = set(threading.enumerate())
    cluster, second = traced(None, protocol), stack.enter_context(otlp_receiver(protocol))
    first = cluster.receiver

    def ask(request_id):
        cluster.ask(request_id)
        cluster.http.get("/health")  # On the same connection, so that request has ended.

    ask("off")
    apply(cluster, f"{protocol}://127.0.0.1:{first.port}")
    ask("on")
    with pytest.raises(StartupError, match="OTEL_TRACES_SAMPLER"):
        apply(cluster, f"{protocol}://127.0.0.1:{second.port}", OTEL_TRACES_SAMPLER="xray")
    apply(cluster, f"{protocol}://127.0.0.1:{second.port}", OTEL_EXPORTER_OTLP_HEADERS="")
    ask("elsewhere")
    apply(cluster, None)
    ask("off again")
    wait_for(lambda: not any(thread.name == "traces" for thread in set(threading.enumerate()) - before))
    assert (first.servers().keys(), second.servers().keys()) == ({"on"}, {"elsewhere"})
    assert [it.calls[0].headers.get("x-key") for it in (first, second)] == ["first", None]


def test_a_shutdown_sends_what_is_queued(traced, monkeypatch):
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "600000")
    monkeypatch.setattr(sender, "FLUSH_S", 60)
    cluster = traced()
    cluster.ask("a")
    assert not cluster.receiver.spans
    cluster.on_loop(cluster.frontends.pop().drain())
    assert cluster.receiver.servers().keys() == {"a"}


@both_protocols
def test_a_collector_that_hangs_delays_no_request_and_no_shutdown(traced, monkeypatch, log, protocol):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TIMEOUT", "600000")
    monkeypatch.setenv("OTEL_BSP_MAX_QUEUE_SIZE", "30")
    monkeypatch.setattr(sender, "FLUSH_S", 0.1)
    cluster = traced(protocol + "://{}", protocol)
    receiver = cluster.receiver
    receiver.answers.clear()
    cluster.ask("hangs")
    wait_for(lambda: receiver.calls)
    assert {cluster.ask(f"r{number}").status_code for number in range(20)} == {200}
    began = time.monotonic()
    cluster.on_loop(cluster.frontends[0].replica.finish_requests())
    cluster.on_loop(cluster.frontends.pop().drain())
    assert time.monotonic() - began < 10
    ((level, message),) = log
    assert level == "WARNING" and "faster than it takes" in message

    receiver.answers.set()
    receiver.trace_of("r4")
    assert receiver.servers().keys() == {"hangs", "r0", "r1", "r2", "r3", "r4"}


@both_protocols
def test_a_dead_collector_gets_one_warning_with_the_cause_and_no_password(traced, stack, monkeypatch, log, protocol):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TIMEOUT", "0.7")  # Too short for a second try.
    monkeypatch.setattr(sender, "PAUSE_S", 0)
    (closed := stack.enter_context(socket.socket())).bind(("127.0.0.1", 0))
    address = f"127.0.0.1:{closed.getsockname()[1]}"
    cluster = traced(f"{protocol}://me:sesame@{address}" + "/v1/traces?key=sesame" * (protocol == "http"))
    for number in range(5):
        cluster.ask(f"r{number}").raise_for_status()
    wait_for(lambda: cluster.frontends[0].replica._tracer._sender._dropped == 5)
    ((level, message),) = log
    assert level == "WARNING" and address in message and "sesame" not in message


def test_a_collector_that_comes_and_goes_gets_one_warning_and_one_line_when_it_is_back(traced, monkeypatch, log):
    monkeypatch.setattr(sender, "PAUSE_S", 0)
    cluster = traced()
    receiver, state = cluster.receiver, cluster.frontends[0].replica._tracer._sender
    for outage in range(3):
        receiver.status = 401
        cluster.ask(f"lost{outage}")
        wait_for(lambda: state._dropped)
        receiver.status = 200
        cluster.ask(f"kept{outage}")
        wait_for(lambda: not state._dropped)
    assert receiver.servers().keys() == {"kept0", "kept1", "kept2"}
    (level, warning), (_, relief) = log
    assert level == "WARNING" and "401" in warning and "again. Those of 1 request(s)" in relief


def test_what_the_sdk_logs_for_others_still_reaches_the_log(traced, log):
    cluster = traced()
    cluster.ask("a")
    cluster.receiver.trace_of("a")
    logging.getLogger("opentelemetry.sdk.metrics").warning("Of Ray's.")
    assert ("WARNING", "Of Ray's.") in log


def test_the_standard_switch_turns_it_off(traced, monkeypatch, log):
    monkeypatch.setenv("OTEL_SDK_DISABLED", "TRUE")
    cluster = traced()
    cluster.ask("a")
    cluster.on_loop(cluster.frontends.pop().drain())
    assert not cluster.receiver.calls and "OTEL_SDK_DISABLED turns tracing off" in log[0][1]


def test_with_no_flag_nothing_imports_the_sdk(folder):
    script = (
        "import sys, httpx; from tests.support.threads import sim_cluster\n"
        "with sim_cluster(sys.argv[1]) as cluster:\n"
        "    httpx.post(cluster.url + '/v1/completions', json={'prompt': 'Hi'}).raise_for_status()\n"
        "print([name for name in sys.modules if name.startswith(('opentelemetry', 'grpc'))])"
    )
    assert subprocess.check_output([sys.executable, "-c", script, folder], text=True, cwd=ROOT).strip() == "[]"
