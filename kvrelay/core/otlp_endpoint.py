"""The forms in which `--otlp-traces-endpoint` may be written. It may hold a password, so no message quotes it."""

import re
from dataclasses import dataclass, field
from urllib.parse import unquote, urlsplit

_FORMS = "it should look like http://HOST:4318 or grpc://HOST:4317"
_HOST = re.compile(r"([\w-]+(\.[\w-]+)*\.?|\[[0-9a-f:.]+\])(:\d+)?", re.ASCII | re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class OtlpEndpoint:
    scheme: str  # Empty for HOST:PORT.
    address: str  # HOST, or HOST:PORT.
    port: int | None
    path: str  # With no slash at its end.
    query: str = field(repr=False)
    credentials: str = field(repr=False)  # USER:PASSWORD, or empty.

    def __str__(self) -> str:
        scheme = f"{self.scheme}://" if self.scheme else ""
        return f"{scheme}{'***@' * bool(self.credentials)}{self.address}{self.path}{'?***' * bool(self.query)}"


def parse_endpoint(text: str) -> OtlpEndpoint:
    if not re.fullmatch(r"[!-~]+", text := text.strip()):
        raise ValueError(f"{_FORMS}, in ASCII with no blanks")
    try:
        parts = urlsplit(text if "://" in text else f"//{text}")
        is_cut = "@" in parts.path + parts.query + parts.fragment
        port = None if is_cut else parts.port
    except ValueError:
        raise ValueError(_FORMS) from None
    if is_cut:
        raise ValueError("in a password, write / as %2F, ? as %3F and # as %23")
    login, _, address = parts.netloc.rpartition("@")
    is_known = parts.scheme in ("http", "https", "grpc", "grpcs") or ("://" not in text and port)
    if not (is_known and _HOST.fullmatch(address)) or port == 0 or parts.fragment:
        raise ValueError(_FORMS)
    path = parts.path.rstrip("/")
    if parts.scheme.startswith("grpc") and (path or parts.query):
        raise ValueError("gRPC takes no path. For OTLP over HTTP, begin with http:// or https://")
    credentials = unquote(login) + ":" * (":" not in login) if login else ""
    return OtlpEndpoint(parts.scheme, address, port, path, parts.query, credentials)
