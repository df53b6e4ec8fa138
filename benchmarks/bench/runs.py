"""A finished run, and its file. Every later release must open every earlier version of the file.

A new field needs a default. Any other change, to these types or to those of `results.py`, needs a new version,
and a conversion from the old one here.
"""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from kvrelay.benchmarks.results import RequestResult, Summary, Targets
from kvrelay.core.errors import StartupError

FORMAT = "kvrelay-bench"
VERSION = 1


@dataclass(frozen=True, slots=True)
class GeneratorLoad:
    cpu_share: float  # Of the one core that it can use.
    lag_p99_ms: float  # How late it got to things that were due.


@dataclass(frozen=True, slots=True)
class Run:
    label: str
    started: str  # ISO 8601.
    model: str
    settings: dict[str, Any]
    targets: Targets
    summary: Summary
    generator: GeneratorLoad
    warnings: list[str]
    requests: list[RequestResult]


def encode_run(run: Run) -> bytes:
    return msgspec.json.encode({"format": FORMAT, "version": VERSION} | msgspec.to_builtins(run)) + b"\n"


def read_run(path: Path) -> Run:
    try:
        raw = path.read_bytes()
        content = msgspec.json.decode(raw.decode(json.detect_encoding(raw)))
    except OSError as error:
        raise StartupError(f"Cannot read {path}: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise StartupError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(content, dict) or content.get("format") != FORMAT:
        raise StartupError(f"{path} is not a run that `kvrelay bench` saved.")
    if content.get("version") != VERSION:
        raise StartupError(
            f"{path} is in version {content.get('version')!r} of the format, and this kvrelay reads only "
            f"version {VERSION}. A newer kvrelay may open it."
        )
    try:
        return msgspec.convert(content, Run)
    except (ValueError, StartupError) as error:
        raise StartupError(f"{path} is damaged: {str(error).rstrip('.')}.") from None
