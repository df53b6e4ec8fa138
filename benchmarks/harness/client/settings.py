"""The flags that say which server to talk to."""

import re
from typing import Any
from urllib.parse import urlsplit

import msgspec
from pydantic import BaseModel, ConfigDict, Field, field_validator

_OUR_FIELDS = ("model", "messages", "prompt", "stream", "stream_options", "n", "max_tokens", "max_completion_tokens")


def api_root(url: str) -> str:
    parts = urlsplit(url if "://" in url else f"http://{url}")
    # The URL is printed and saved, so it may hold no secret.
    if "@" in parts.netloc or parts.query or parts.fragment:
        raise ValueError("it may hold no user name, password or query. Give a key with --api-key")
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0 or " " in parts.netloc:
        raise ValueError("it must look like http://127.0.0.1:8000")
    path = re.sub(r"(/chat)?/completions$", "", parts.path.rstrip("/"))
    return f"{parts.scheme}://{parts.netloc}{path}" + ("" if re.search(r"/v\d", path) else "/v1")


class ClientSettings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, validate_default=True, defer_build=True)

    url: str = Field(default="http://127.0.0.1:8000", description="The server, with or without /v1.")
    api_key: str | None = Field(
        default=None, repr=False, exclude=True, description="The server's key. Default: KVRELAY_API_KEY."
    )
    model: str | None = Field(default=None, min_length=1, description="Default: the one that the server lists.")
    extra_body: dict[str, Any] | None = Field(default=None, description="A JSON object of further request fields.")
    timeout_s: float = Field(default=1800, gt=0, le=10**6, description="The longest that a reply may take.")

    _api_root = field_validator("url")(api_root)

    @field_validator("api_key")
    @classmethod
    def _fits_a_header(cls, key: str | None) -> str | None:
        if key and not key.strip().isprintable():
            raise ValueError("it has a control character")
        return (key or "").strip() or None

    @field_validator("extra_body", mode="before")
    @classmethod
    def _parse_object(cls, value: object) -> object:
        if isinstance(value, str):
            value = msgspec.json.decode(value, type=dict[str, Any])
        if isinstance(value, dict) and (taken := [name for name in _OUR_FIELDS if name in value]):
            raise ValueError(f"the command sets {taken[0]} itself")
        return value
