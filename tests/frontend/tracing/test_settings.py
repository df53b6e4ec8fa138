"""The endpoint's forms and the OTEL_ variables, from the command to the frontends."""

import sys

import pytest

from kvrelay.core.config import ServeConfig
from kvrelay.core.config_changes import describe_changes
from kvrelay.core.config_sources import load_config
from kvrelay.core.errors import StartupError
from kvrelay.deploy.launch.launch_config import prepare
from kvrelay.frontend.tracing.settings import check_node, read_settings

OTLP = "OTEL_EXPORTER_OTLP_"


@pytest.mark.parametrize(
    ("endpoint", "variables", "meant"),
    [
        ("http://c:4318", {}, "http://c:4318/v1/traces (HTTP)"),
        (" HTTP://c:4318/v1/traces/\n", {}, "http://c:4318/v1/traces (HTTP)"),
        ("https://c", {}, "https://c/v1/traces (HTTP)"),
        ("https://me:p@ss@c/v2/trace?token=t", {}, "https://c/v2/trace (HTTP)"),
        ("c:4318", {}, "http://c:4318/v1/traces (HTTP)"),
        ("c:80/v1/traces", {}, "http://c:80/v1/traces (HTTP)"),
        ("c:9000", {f"{OTLP}PROTOCOL": "http/protobuf"}, "http://c:9000/v1/traces (HTTP)"),
        ("grpc://c:4317", {}, "http://c:4317 (gRPC)"),
        ("grpc://c", {}, "http://c:4317 (gRPC)"),
        ("c:4317", {}, "http://c:4317 (gRPC)"),
        ("[::1]:9000", {}, "http://[::1]:9000 (gRPC)"),
        ("http://c:4317/", {}, "http://c:4317 (gRPC)"),
        ("https://c", {f"{OTLP}PROTOCOL": "http/protobuf", f"{OTLP}TRACES_PROTOCOL": "grpc"}, "https://c:443 (gRPC)"),
        ("grpcs://c:4317", {f"{OTLP}INSECURE": "true"}, "https://c:4317 (gRPC)"),
        ("c:443", {}, "https://c:443 (gRPC)"),
        ("c:443", {f"{OTLP}TRACES_INSECURE": "true"}, "http://c:443 (gRPC)"),
        ("grpc://c:4317", {f"{OTLP}INSECURE": "false"}, "https://c:4317 (gRPC)"),
        ("c:4317", {f"{OTLP}ENDPOINT": "http://other", f"{OTLP}PROTOCOL": ""}, "http://c:4317 (gRPC)"),
    ],
)
def test_endpoints_as_people_write_them(endpoint, variables, meant):
    config = load_config({"model": "m", "otlp_traces_endpoint": endpoint}, {})
    assert read_settings(config.otlp_traces_endpoint, variables).shown == meant


@pytest.mark.parametrize(
    "endpoint",
    ["c", "true", "4317", ":4317", "http://", "http:/c:4318", "://c:1", "ftp://c:1", "c:0", "c:99999", "c:port",
     "http://a b:1", "http://[::1:4318", "http://c:4318#x", "a:1,b:2", "grpc://c:4317/v1/traces", "http://é:1",
     "http://me:sesame@", "http://me:sesame/x@c:1", "http://me:1/sesame@c:1", "http://me:sesame#@c:1", " "],
)  # fmt: skip
def test_a_bad_endpoint_is_refused_and_not_quoted(endpoint):
    with pytest.raises(StartupError, match=r"^Bad value for --otlp-traces-endpoint: ") as refusal:
        load_config({"model": "m", "otlp_traces_endpoint": endpoint}, {})
    assert "sesame" not in str(refusal.value)


def test_no_description_shows_a_password_or_a_token():
    config = ServeConfig(model="m", otlp_traces_endpoint="https://me:sesame@c/v1/traces?token=sesame")
    assert dict(describe_changes(ServeConfig(model="m"), config)) == {
        "otlp-traces-endpoint": "default -> https://***@c/v1/traces?***"
    }
    settings = read_settings(config.otlp_traces_endpoint, {f"{OTLP}HEADERS": "key=sesame"})
    assert "sesame" not in f"{config!r} {settings!r}"


@pytest.mark.parametrize(
    ("name", "value"),
    [
        (f"{OTLP}PROTOCOL", "http/json"),
        (f"{OTLP}TRACES_PROTOCOL", "http/protobuf"),
        (f"{OTLP}HEADERS", "Authorization: Bearer sesame"),
        (f"{OTLP}TRACES_HEADERS", "key=sesame%0Aother: 1"),
        (f"{OTLP}TIMEOUT", "10s"),
        (f"{OTLP}COMPRESSION", "zstd"),
        (f"{OTLP}INSECURE", "perhaps"),
        (f"{OTLP}CLIENT_KEY", "key.pem"),
        (f"{OTLP}CERTIFICATE", "/no/such.pem"),
        (f"{OTLP}CLIENT_CERTIFICATE", __file__),
        ("OTEL_TRACES_SAMPLER", "jaeger_remote"),
        ("OTEL_TRACES_SAMPLER_ARG", "10"),
        ("OTEL_TRACES_SAMPLER_ARG", "nan"),
        ("OTEL_RESOURCE_ATTRIBUTES", "team"),
        ("OTEL_TRACES_EXPORTER", "zipkin"),
        ("OTEL_PROPAGATORS", "b3"),
        ("OTEL_BSP_MAX_QUEUE_SIZE", "0"),
        ("OTEL_ATTRIBUTE_COUNT_LIMIT", "-1"),
        ("OTEL_CONFIG_FILE", "otel.yaml"),
    ],
)
def test_a_variable_that_would_not_work_is_refused_by_name(name, value):
    with pytest.raises(StartupError, match=name) as refusal:
        check_node(read_settings("grpc://me:sesame@c:4317", {"OTEL_TRACES_SAMPLER": "traceidratio", name: value}))
    assert "sesame" not in str(refusal.value)


@pytest.mark.parametrize(("given", "seconds"), [("", 10), ("5", 5), ("2500", 2.5), ("0", 3600)])
def test_a_timeout_is_in_pythons_seconds_or_the_specifications_milliseconds(given, seconds):
    assert read_settings("c:4317", {f"{OTLP}TIMEOUT": given}).timeout_s == seconds


def test_without_the_extra_the_flag_is_refused_with_the_install_command(folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "opentelemetry.exporter.otlp.proto.grpc", None)
    with pytest.raises(StartupError, match=r"needs the traces extra.*pip install .*\[traces\]"):
        prepare(ServeConfig(model=str(folder), engine="sim", otlp_traces_endpoint="c:4317"))


def test_the_commands_variables_go_to_the_frontends_and_only_a_change_of_the_endpoint_brings_new_ones(
    folder, monkeypatch
):
    config = ServeConfig(model=str(folder), engine="sim", otlp_traces_endpoint="c:4317", ray_address="auto")
    monkeypatch.setenv("OTEL_SERVICE_NAME", "first")
    monkeypatch.setenv(f"{OTLP}HEADERS", "key=sesame")
    first = prepare(config)
    assert first.trace_variables["OTEL_SERVICE_NAME"] == "first" and "sesame" not in repr(first)
    monkeypatch.delenv(f"{OTLP}HEADERS")
    monkeypatch.setenv("OTEL_SERVICE_NAME", "second")
    assert prepare(config, [first], {"router"}) == first
    second = prepare(config, [first], {"otlp_traces_endpoint"})
    assert second != first and second.identity == first.identity
    assert second.trace_variables == first.trace_variables | {"OTEL_SERVICE_NAME": "second"}
