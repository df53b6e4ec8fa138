"""Where traces go and how, from `--otlp-traces-endpoint` and the standard OTEL_ variables.

The SDK can read those itself, but only from its own process, and it passes over a bad value or quotes it in the log.
"""

import re
import ssl
from base64 import b64encode
from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib.util import find_spec
from math import inf, nan
from typing import NamedTuple
from urllib.parse import unquote

from kvrelay.core.errors import StartupError
from kvrelay.core.otlp_endpoint import OtlpEndpoint, parse_endpoint

FLAG = "--otlp-traces-endpoint"

_GRPC, _HTTP = "grpc", "http/protobuf"
_GRPC_PORT, _HTTP_PORT, _TLS_PORT = 4317, 4318, 443
_SAMPLERS = [base + kind for base in ("parentbased_", "") for kind in ("always_on", "always_off", "traceidratio")]
_UNSUPPORTED = ["OTEL_CONFIG_FILE", "OTEL_EXPERIMENTAL_CONFIG_FILE", "OTEL_EXPERIMENTAL_RESOURCE_DETECTORS"]
_LONGEST_MS = 3_600_000


class TlsFiles(NamedTuple):
    certificate: str | None
    client_key: str | None
    client_certificate: str | None


@dataclass(frozen=True, slots=True)
class TraceSettings:
    uses_grpc: bool
    url: str = field(repr=False)  # With no login. For gRPC too, it begins with https:// for TLS, or else http://.
    shown: str  # For the log.
    headers: dict[str, str] = field(repr=False)
    tls_files: TlsFiles
    compression: str
    timeout_s: float  # For one batch, with its retries.
    resource: dict[str, str]
    sampled_share: float
    follows_parent: bool  # A `traceparent` decides whether its request is sampled.
    delay_s: float
    queue_spans: int
    batch_spans: int
    max_attributes: int
    max_attribute_chars: int


def own_variables(environ: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in environ.items() if name.startswith("OTEL_")}


def disabled_by(environ: Mapping[str, str]) -> str | None:
    """The variable that turns tracing off, whatever the flag says."""
    switches = {"OTEL_SDK_DISABLED": "true", "OTEL_TRACES_EXPORTER": "none"}
    return next((name for name, off in switches.items() if environ.get(name, "").strip().lower() == off), None)


def read_settings(flag: str, environ: Mapping[str, str]) -> TraceSettings:
    """Raises `StartupError`, which names the variable and never quotes it."""
    endpoint, given = parse_endpoint(flag), _Variables(environ)
    if unsupported := next(filter(given.text, _UNSUPPORTED), None):
        raise StartupError(f"{unsupported} is not supported with {FLAG}. Unset it, and use the other OTEL_ variables.")
    for name, only in ("OTEL_TRACES_EXPORTER", "otlp"), ("OTEL_PROPAGATORS", "tracecontext"):
        if only not in map(str.strip, (given.text(name) or only).lower().split(",")):
            raise _bad(name, f"it must include {only}, which is the only one that kvrelay has")
    uses_grpc = _uses_grpc(endpoint, given)
    files = TlsFiles(*(given.text(given.otlp(name.upper())) or None for name in TlsFiles._fields))
    if files.client_key and not files.client_certificate:
        raise _bad(given.otlp("CLIENT_KEY"), f"it needs {given.otlp('CLIENT_CERTIFICATE')} too")
    url = f"{'https' if _uses_tls(endpoint, given, any(files)) else 'http'}://{endpoint.address}"
    if not uses_grpc:
        url += (endpoint.path or "/v1/traces") + (endpoint.query and f"?{endpoint.query}")
    elif not endpoint.port:
        url += f":{_TLS_PORT if url.startswith('https') else _GRPC_PORT}"
    sampler = given.choice("OTEL_TRACES_SAMPLER", _SAMPLERS)
    share = given.number("OTEL_TRACES_SAMPLER_ARG", 1, 0, 1) if "ratio" in sampler else float(sampler.endswith("on"))
    resource = given.pairs("OTEL_RESOURCE_ATTRIBUTES")
    if service := given.text("OTEL_SERVICE_NAME"):
        resource["service.name"] = service
    return TraceSettings(
        uses_grpc=uses_grpc,
        url=url,
        shown=f"{url.partition('?')[0]} ({'gRPC' if uses_grpc else 'HTTP'})",
        headers=_headers(endpoint, given),
        tls_files=files,
        compression=given.choice(given.otlp("COMPRESSION"), ["none", "gzip", "deflate"]),
        timeout_s=_timeout_s(given),
        resource=resource,
        sampled_share=share,
        follows_parent=sampler.startswith("parentbased"),
        delay_s=max(given.number("OTEL_BSP_SCHEDULE_DELAY", 1000, 0, _LONGEST_MS) / 1000, 0.01),
        queue_spans=int(given.number("OTEL_BSP_MAX_QUEUE_SIZE", 2**14, 1, 2**22)),
        batch_spans=int(given.number("OTEL_BSP_MAX_EXPORT_BATCH_SIZE", 512, 1, 2**22)),
        max_attributes=given.limit("ATTRIBUTE_COUNT_LIMIT", 128),
        max_attribute_chars=given.limit("ATTRIBUTE_VALUE_LENGTH_LIMIT", 2**20),
    )


def check_node(settings: TraceSettings) -> None:
    """Raises unless this machine has the exporter and the files for TLS. It imports none of the SDK."""
    try:
        is_installed = find_spec(f"opentelemetry.exporter.otlp.proto.{'grpc' if settings.uses_grpc else 'http'}")
    except ImportError:
        is_installed = None
    if not is_installed:
        raise StartupError(
            f"{FLAG} needs the traces extra. In kvrelay's checkout, run: pip install -c constraints.txt '.[traces]'"
        )
    files, variables = settings.tls_files, "OTEL_EXPORTER_OTLP_CERTIFICATE"
    try:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        if files.certificate:
            context.load_verify_locations(files.certificate)
        variables = "OTEL_EXPORTER_OTLP_CLIENT_CERTIFICATE and _CLIENT_KEY"
        if files.client_certificate:
            context.load_cert_chain(files.client_certificate, files.client_key, password="")  # Or it would prompt.
    except OSError as error:
        reason = "it is not PEM with no password" if isinstance(error, ssl.SSLError) else error.strerror
        raise StartupError(f"Cannot use the file in {variables} (or in the form with TRACES_): {reason}.") from None


class _Variables:
    """An empty one counts as unset."""

    def __init__(self, environ: Mapping[str, str]) -> None:
        self._environ = environ

    def text(self, name: str) -> str:
        return self._environ.get(name, "").strip()

    def otlp(self, setting: str) -> str:
        """The name that counts: the one for traces, if it is set, or else the one for all signals."""
        specific = f"OTEL_EXPORTER_OTLP_TRACES_{setting}"
        return specific if self.text(specific) else f"OTEL_EXPORTER_OTLP_{setting}"

    def choice(self, name: str, choices: list[str]) -> str:
        """The first is the default."""
        if (value := self.text(name).lower() or choices[0]) not in choices:
            raise _bad(name, f"it should be one of {', '.join(choices)}")
        return value

    def number(self, name: str, default: float, least: int, most: int) -> float:
        try:
            value = float(self.text(name) or default)
        except ValueError:
            value = nan
        if not least <= value <= most:
            raise _bad(name, f"it should be a number from {least} to {most}")
        return value

    def limit(self, setting: str, default: int) -> int:
        return int(self.number(f"OTEL_SPAN_{setting}", self.number(f"OTEL_{setting}", default, 0, 2**31), 0, 2**31))

    def pairs(self, name: str) -> dict[str, str]:
        items = [item.partition("=") for item in self.text(name).split(",") if item.strip()]
        if not all(key.strip() and equals for key, equals, _ in items):
            raise _bad(name, "it should look like NAME=VALUE,NAME=VALUE, with %2C for a comma in a value")
        return {unquote(key.strip()): unquote(value.strip()) for key, _, value in items}


def _uses_grpc(endpoint: OtlpEndpoint, given: _Variables) -> bool:
    name = given.otlp("PROTOCOL")
    asked = given.text(name) and given.choice(name, [_GRPC, _HTTP])
    implied = _GRPC if endpoint.scheme.startswith("grpc") else _HTTP if endpoint.path or endpoint.query else ""
    if asked and implied and asked != implied:
        raise StartupError(f"{name} is {asked}, but {FLAG} {endpoint} is an address for {implied}.")
    if protocol := asked or implied:
        return protocol == _GRPC
    return endpoint.port == _GRPC_PORT or not (endpoint.scheme or endpoint.port == _HTTP_PORT)


def _uses_tls(endpoint: OtlpEndpoint, given: _Variables, has_files: bool) -> bool:
    if endpoint.scheme not in ("", "grpc"):
        return endpoint.scheme != "http"
    if given.text(name := given.otlp("INSECURE")):
        return given.choice(name, ["true", "false"]) == "false"
    return has_files or endpoint.port == _TLS_PORT


def _headers(endpoint: OtlpEndpoint, given: _Variables) -> dict[str, str]:
    name = given.otlp("HEADERS")
    headers = {key.lower(): value.strip() for key, value in given.pairs(name).items()}
    if not all(re.fullmatch(r"[a-z0-9_.-]+", key) and re.fullmatch(r"[ -~]*", it) for key, it in headers.items()):
        raise _bad(name, "a header's name has letters, digits, dots, dashes and underscores, and its value is ASCII")
    if endpoint.credentials:
        headers["authorization"] = f"Basic {b64encode(endpoint.credentials.encode()).decode()}"
    return headers


def _timeout_s(given: _Variables) -> float:
    """The specification has milliseconds and Python's SDK has seconds, so people write both."""
    timeout = given.number(given.otlp("TIMEOUT"), 10, 0, _LONGEST_MS) or inf
    batch_ms = given.number("OTEL_BSP_EXPORT_TIMEOUT", _LONGEST_MS, 0, _LONGEST_MS) or _LONGEST_MS
    return min(timeout if timeout < 100 else timeout / 1000, batch_ms / 1000)


def _bad(name: str, rule: str) -> StartupError:
    return StartupError(f"Bad value for {name}: {rule}.")
