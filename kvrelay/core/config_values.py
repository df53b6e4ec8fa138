"""The forms in which a setting's value may be written, in a flag, a variable or a file."""

import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TypeVar

import msgspec
from pydantic import ValidationInfo

from kvrelay.core.media_domains import Domain
from kvrelay.core.otlp_endpoint import parse_endpoint

T = TypeVar("T")

VLLM_VALUES: dict[tuple[str | None, str], str] = {
    ("dtype", "half"): "float16",
    ("dtype", "float"): "float32",
    ("kv_cache_dtype", "fp8_e4m3"): "fp8",
    ("load_format", "hf"): "auto",
    ("load_format", "safetensors"): "auto",
}
_MAX_ADAPTER_NAME = 256
_ADAPTER_FORMS = 'it should look like NAME=PATH,NAME=PATH, or like {"name": "NAME", "path": "PATH"}'
_LIMIT_FORM = "it should look like image=4"
# A comma or a blank ends a path only if another name follows.
_NEXT_ADAPTER = re.compile(r"\s*,\s*(?=[^,=]*=|$)|\s+(?=[^\s,=/]+=)")


def as_list(value: object) -> list[str]:
    items = value if isinstance(value, list | tuple) else [] if value is None else [value]
    if not all(isinstance(item, str | int | float) for item in items):
        raise ValueError("it should be text, or a list of texts")
    return list(map(str, items))


def json_list(text: str) -> list[str]:
    """A JSON list's texts, which is how a variable gives several. Any other text is one value, commas and all."""
    try:
        return msgspec.json.decode(text, type=list[str])
    except ValueError:
        return [text]


def one_or_several(value: object) -> str | list[str] | None:
    if value is None:
        return None
    items = list(dict.fromkeys(item for text in as_list(value) for item in json_list(text)))
    if not (items and all(items)):
        raise ValueError("it cannot be empty")
    return items if len(items) > 1 else items[0]


def comma_separated(value: object) -> list[str]:
    """From text with commas, or from a list, as YAML or, like vLLM, as JSON."""
    items: list[str] = []
    for text in as_list(value):
        is_list = re.fullmatch(r"\[\s*([\"'].*|.*://.*)\]\s*", text, re.DOTALL)  # An IPv6 address has brackets too.
        items += (part.strip().strip("\"'").strip() for part in (is_list[1] if is_list else text).split(","))
    return items


def pairs(value: object) -> object:
    """From a mapping or KEY=VALUE,... A comma inside brackets is part of its value, as in Ray's `in(a,b)`."""
    if isinstance(value, dict):
        return value
    found: dict[str, str] = {}
    for part in (part for text in as_list(value) for part in re.split(r",(?![^(]*\))", text)):
        key, equals, item = map(str.strip, part.partition("="))
        if not (key and equals):
            raise ValueError("it should look like KEY=VALUE,KEY=VALUE")
        if found.setdefault(key, item) != item:
            raise ValueError(f"it gives {key} two values")
    return found


def token_count(value: object) -> object:
    """As vLLM reads one: 32k is 32,000, 32K is 32,768, and auto or -1 leaves it to the server."""
    if value in ("auto", "-1", -1):
        return None
    if parts := re.fullmatch(r"(\d{1,9}(?:\.\d+)?)([kKmM])", str(value)):
        return round(float(parts[1]) * {"k": 10**3, "K": 2**10, "m": 10**6, "M": 2**20}[parts[2]])
    return value


def absolute_path(value: str | None) -> str | None:
    """Actors have another working folder. Links stay, since Kubernetes changes a Secret by moving one."""
    try:
        return value and str(Path(value).expanduser().absolute())
    except RuntimeError:
        raise ValueError("its ~ names no home folder") from None


def traces_endpoint(value: str | None) -> str | None:
    if value is not None:
        parse_endpoint(value)
    return value and value.strip()


def quantization(value: object) -> object:
    if value not in (None, "fp8", "int8"):
        raise ValueError(
            "plain weights are quantised to fp8 or int8, and a quantised checkpoint needs no flag. "
            "With --engine vllm, it takes vLLM's values"
        )
    return value


def false_as_off(value: object) -> object:
    """Helm and Ray Serve read YAML's bare `off` as false, and a program that rewrites a file may write it so."""
    return "off" if str(value).lower() == "false" else value


def in_our_spelling(value: object, about: ValidationInfo) -> object:
    return VLLM_VALUES.get((about.field_name, str(value)), value)


def names(value: object) -> str | None:
    return ",".join(filter(None, comma_separated(value))) or None


def origins(value: object) -> str | None:
    found = [origin.lower().rstrip("/") for origin in comma_separated(value)]
    if not all(re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[!-.0-~]+", origin) for origin in found):
        raise ValueError("an origin is * or looks like https://app.example:8443")
    return ",".join(found) or None


def hosts(value: object) -> str | None:
    found = [host.lower() for host in comma_separated(value)]
    if not all(re.fullmatch(r"\*|([a-z0-9_.-]+|\[[0-9a-f:.]+\])(:\d+)?", host) for host in found):
        raise ValueError("a host is * or looks like llm.example or llm.example:8443")
    return ",".join(found) or None


def media_domains(value: object) -> str | None:
    found = [domain.lower() for part in comma_separated(value) for domain in part.split() if part != "[]"]
    for domain in found:
        Domain.parse(domain)
    return ",".join(dict.fromkeys(found)) or None


def image_limit(value: object) -> dict[str, object]:
    """From image=N, or from vLLM's JSON, in which N may be a mapping with a `count`."""
    found: dict[str, object] = {}
    for item in value if isinstance(value, list | tuple) else [value]:
        limits = _parsed(item)
        if not isinstance(limits := pairs(limits) if "=" in str(limits) else limits, dict):
            raise ValueError(_LIMIT_FORM)
        for kind, limit in limits.items():
            count = limit.get("count") if isinstance(limit, dict) else limit
            if kind == "image":
                if isinstance(limit, dict) and (others := sorted(map(str, limit.keys() - {"count"}))):
                    raise ValueError(f"kvrelay takes only an image's count, so remove {' and '.join(others)}")
                found[kind] = count
            elif kind not in ("video", "audio"):
                raise ValueError(_LIMIT_FORM)
            elif str(count) != "0":
                raise ValueError(f"kvrelay takes no {kind}, so that can only be 0")
    return found


def adapter_sources(value: object) -> dict[str, str]:
    """By name. From a mapping, NAME=PATH,... or vLLM's JSON, or from a list of those."""
    return without_repeats(_checked_adapter(name, source) for name, source in _adapters_in(value))


def without_repeats(items: Iterable[tuple[str, T]]) -> dict[str, T]:
    found: dict[str, T] = {}
    for name, item in items:
        if name in found:
            raise ValueError(f"it names {name!r} twice")
        found[name] = item
    return found


def _checked_adapter(name: object, source: object) -> tuple[str, str]:
    if not all(isinstance(it, str | int | float) for it in (name, source)):
        raise ValueError(_ADAPTER_FORMS)
    name, source = str(name).strip(), str(source).strip()
    if not (0 < len(name) <= _MAX_ADAPTER_NAME and name.isprintable() and "*" not in name):
        raise ValueError(f"an adapter's name has 1 to {_MAX_ADAPTER_NAME} printable characters, and no *")
    if name in ("name", "path"):  # As keys of a mapping, these mean vLLM's form.
        raise ValueError(f"no adapter can be named {name!r}. Write NAME=PATH with the adapter's own name")
    if not (source and source.isprintable()):
        raise ValueError(f"the adapter {name!r} needs a folder or a hub name")
    return name, source


def _adapters_in(value: object) -> Iterator[tuple[object, object]]:
    value = _parsed(value)
    if isinstance(value, list | tuple):
        for item in value:
            yield from _adapters_in(item)
    elif isinstance(value, dict) and value.keys() & {"name", "path"}:
        if not {"name", "path"} <= value.keys() <= {"name", "path", "base_model_name"}:
            raise ValueError(_ADAPTER_FORMS)
        yield value["name"], value["path"]
    elif isinstance(value, dict):
        yield from value.items()
    else:
        for part in (part for text in as_list(value) for part in _NEXT_ADAPTER.split(text.strip()) if part):
            name, equals, source = part.partition("=")
            if not equals:
                raise ValueError(_ADAPTER_FORMS)
            yield name, source


def _parsed(value: object) -> object:
    """Text that is meant as JSON becomes its value."""
    if not (isinstance(value, str) and value.lstrip().startswith(("{", "["))):
        return value
    try:
        return json.loads(value, object_pairs_hook=without_repeats)
    except (json.JSONDecodeError, RecursionError):
        raise ValueError("it is not valid JSON. In a shell, put single quotes around it") from None
