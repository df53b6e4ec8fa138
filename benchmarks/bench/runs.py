"""A finished run, and its file. Every later release must open every earlier version of the file.

A change to these types, or to those of `results.py`, needs a new version. A new field also needs a default, and any
other change a conversion from the old version here.
"""

from dataclasses import dataclass
from typing import Any

from kvrelay.benchmarks.records.results import RequestResult, Summary, Targets
from kvrelay.benchmarks.records.saved import SavedFormat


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


_FILE = SavedFormat(Run, "kvrelay-bench", version=2, description="a run that `kvrelay bench` saved")
encode_run, read_run = _FILE.encode, _FILE.read
