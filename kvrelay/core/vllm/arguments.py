"""Reads the arguments that `--vllm-args` passes on to vLLM."""

import json
import re
import shlex
from collections.abc import Sequence
from math import prod

from kvrelay.core.config_values import as_list
from kvrelay.core.vllm.engine_flags import SHORT, arity, long_name

_GROUP_SIZES = ("data-parallel-size", "pipeline-parallel-size", "prefill-context-parallel-size")
_SIZES = (*_GROUP_SIZES, "decode-context-parallel-size")  # The last one divides a group's devices, and adds none.
# Comment lines, and a backslash that continues a line. YAML may have folded the line break after it into a space.
_LAYOUT = re.compile(r"^[ \t]*#.*$|\\\r?\n|(?<!\S)\\(?!\S)", re.MULTILINE)
_TYPOGRAPHIC = re.compile("(?:^-?|^-[\\w.-]+=)([\u2010-\u2015\u2018-\u201f\u2212])")


def normalized(value: object) -> str | None:
    """A setting's text or list, checked, as one line for a shell. Raises ValueError."""
    if isinstance(value, str):
        words = _split(value)
    else:  # An item is one word, unless it is a flag with more after a space.
        words = [it for item in as_list(value) for it in (_split(item) if re.match(r"-[\w.+-]+\s", item) else [item])]
    for word in words:
        if found := _TYPOGRAPHIC.match(word):
            raise ValueError(f"it has the typographic character {found[1]}. Type plain quotes and dashes")
        if "\0" in word:
            raise ValueError("it has a NUL character")
    for flag, *values in _groups(words):
        _check(flag, values)
    return shlex.join(words) or None


def is_flag(word: str) -> bool:
    """A negative number is not one."""
    return bool(re.match(r"--?[A-Za-z]", word))


def flags_in(words: Sequence[str]) -> dict[str, list[str]]:
    """By each flag's long name, without its dashes: the words after its last use."""
    return {long_name(flag): [*flag.split("=", 1)[1:], *values] for flag, *values in _groups(words)}


def overridden(earlier: Sequence[str], later: Sequence[str]) -> list[str]:
    """The flags of both. A later one takes an earlier one's place, so that giving it again changes nothing."""
    groups = {}
    for group in (*_groups(earlier), *_groups(later)):
        key = group[0].partition("=")[0].partition(".")[2]  # Of a JSON value.
        key += str(group) if key.endswith("+") else ""  # This form adds to a list.
        groups[long_name(group[0]).removeprefix("no-"), key] = group
    return [word for group in groups.values() for word in group]


def without(words: Sequence[str], name: str) -> list[str]:
    return [word for group in _groups(words) if long_name(group[0]).removeprefix("no-") != name for word in group]


def data_parallel_size(words: Sequence[str]) -> int:
    return _size(flags_in(words), "data-parallel-size")


def count_tensor_groups(words: Sequence[str]) -> int:
    """How many tensor-parallel groups a worker has."""
    flags = flags_in(words)
    return prod(_size(flags, name) for name in _GROUP_SIZES)


def _size(flags: dict[str, list[str]], name: str) -> int:
    return int(flags[name][0]) if name in flags else 1


def _split(text: str) -> list[str]:
    try:
        return shlex.split(_LAYOUT.sub("", text))
    except ValueError:
        raise ValueError("it has a quote that is not closed, or ends with a backslash") from None


def _groups(words: Sequence[str]) -> list[list[str]]:
    """Each flag with the words after it."""
    groups: list[list[str]] = []
    for word in words:
        if is_flag(word) or not groups:
            groups.append([])
        groups[-1].append(word)
    return groups


def _check(word: str, values: list[str]) -> None:
    flag, *attached = word.split("=", 1)
    name, values = long_name(flag), attached + values
    if not re.fullmatch(r"--?[A-Za-z][\w.+-]*", flag):
        raise ValueError(f"{flag!r} is not a flag. Give only flags, without `vllm serve` and the model")
    if not flag.startswith("--") and flag[1:].partition(".")[0] not in SHORT:  # vLLM would read -n2 as -n 2.
        raise ValueError(f"{flag} is not one of vLLM's short flags. Write its long name, with two dashes")
    if values and values[0].startswith("{"):
        try:
            json.loads(values[0])
        except (ValueError, RecursionError):
            raise ValueError(f"the value of {flag} is not JSON. Put it in single quotes, to keep its own") from None
    if any(re.search(r'(^|: *")\.\.?/', value) for value in values):
        raise ValueError(f"{flag} has a relative path, and vLLM runs in a folder of its own. Give an absolute one")
    if name in _SIZES and not (values and re.fullmatch(r"[1-9][0-9]{0,3}", values[0])):
        raise ValueError(f"{flag} takes a whole number from 1 to 9999")
    kind = "switch" if re.fullmatch(r"-O\d", flag) else arity(name)
    if kind in ("value", "list") and not values:
        raise ValueError(f"{flag} needs a value")
    if stray := values if kind == "switch" else values[1:] if kind == "value" else []:
        raise ValueError(
            f"{stray[0]!r} belongs to no flag, since {flag} takes {'no' if kind == 'switch' else 'one'} value"
        )
