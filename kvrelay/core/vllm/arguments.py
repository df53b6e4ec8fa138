"""Reads the arguments that `--vllm-args` passes on to vLLM."""

from collections.abc import Sequence
from math import prod

_SHORT = {"dp": "data-parallel-size", "pp": "pipeline-parallel-size", "pcp": "prefill-context-parallel-size"}


def flags_in(words: Sequence[str]) -> dict[str, list[str]]:
    """By each flag's long name, without its dashes: the words after its last use."""
    flags: dict[str, list[str]] = {}
    values: list[str] = []
    for word in words:
        if word.startswith("-") and word.lstrip("-")[:1].isalpha():
            written, equals, value = word.lstrip("-").partition("=")
            name = written.partition(".")[0].replace("_", "-")
            flags[_SHORT.get(name, name)] = values = [value] if equals else []
        else:
            values.append(word)
    return flags


def data_parallel_size(words: Sequence[str]) -> int:
    return _size(flags_in(words), "data-parallel-size")


def count_tensor_groups(words: Sequence[str]) -> int:
    """How many tensor-parallel groups a worker has."""
    flags = flags_in(words)
    return prod(_size(flags, name) for name in _SHORT.values())


def _size(flags: dict[str, list[str]], name: str) -> int:
    return int(flags[name][0]) if name in flags else 1
