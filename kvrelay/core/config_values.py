"""The forms in which a setting's value may be written, in a flag, a variable or a file."""

import re

import msgspec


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
