"""What a chaos run found, and whether that is a pass."""

import re
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, Protocol

from kvrelay.benchmarks.chaos.calls import Call
from kvrelay.benchmarks.chaos.faults import Outage

MAX_GROWTH_MIB = 4.0
MIN_ANSWERED = 0.99  # Some workers are always up, so errors must be rare.
_MIN_OVERLOAD = 9.0
_SHOWN_PROBLEMS = 10
_SOURCES = "device", "host", "disk", "peer"


class Findings(Protocol):
    """Of one part of the run."""

    def failures(self) -> list[str]: ...

    def sections(self) -> dict[str, list[str]]:
        """The lines to print, by title."""


def hits_of(report: dict[str, Any] | None) -> Counter[str]:
    """1 for each source that gave a reply some of its prompt. `report` is the reply's `kvrelay` object."""
    return Counter(source for source, tokens in ((report or {}).get("cached_from") or {}).items() if tokens)


def describe_hits(hits: Counter[str]) -> str:
    return "replies with a hit: " + ", ".join(f"{hits[source]} {source}" for source in _SOURCES)


def missing_hits(hits: Counter[str], *sources: str) -> dict[str, bool]:
    return {f"no reply had a {source} hit, so that way was not tested": not hits[source] for source in sources}


@dataclass(slots=True)
class Counts:
    verdicts: Counter[str] = field(default_factory=Counter)
    errors: Counter[str] = field(default_factory=Counter)
    problems: list[str] = field(default_factory=list)
    migrated: int = 0
    hits: Counter[str] = field(default_factory=Counter)

    def add(self, call: Call, outages: list[Outage]) -> str:
        """A broken connection is `cut` if its frontend's death explains it, and otherwise `lost`."""
        verdict: str = call.verdict
        if verdict == "broken":
            verdict = "cut" if any(outage.explains(call) for outage in outages) else "lost"
        self.verdicts[verdict] += 1
        self.migrated += bool(call.reply.report and call.reply.report["migrations"])
        self.hits += hits_of(call.reply.report)
        if verdict == "error":
            self.errors[re.sub(r"\bw\d+", "W", call.detail)] += 1
        elif verdict in ("wrong", "hung", "lost"):
            self.problems.append(f"{verdict}, status {call.status}, {len(call.reply.text)} characters: {call.detail}")
        return verdict

    def lines(self) -> list[str]:
        names = ("right", "wrong", "hung", "lost", "error", "left", "cut")
        counts = ", ".join(f"{self.verdicts[name]} {name}" for name in names)
        errors = [f"  {count} x {error!r}" for error, count in self.errors.most_common()]
        return [f"{counts}; {self.migrated} migrated", *errors, *(f"  {it}" for it in self.problems[:_SHOWN_PROBLEMS])]


@dataclass(slots=True)
class Report:
    calm: Counts = field(default_factory=Counts)
    burst: Counts = field(default_factory=Counts)
    stormy: Counts = field(default_factory=Counts)
    faults: Counter[str] = field(default_factory=Counter)
    capacity: float = 0.0  # Requests a second, as is `offered`.
    offered: float = 0.0
    backlog_s: float = 0.0  # From the burst's last arrival to its last reply.
    first_token_ms: tuple[float, float] = (0.0, 0.0)  # Medians, before the burst and right after.
    memory_mib: dict[str, list[float]] = field(default_factory=dict)  # Of processes that are spared.
    pinned: int = 0
    unsettled: list[str] = field(default_factory=list)  # Members that are down or busy at the end.
    exit_status: int | None = 0

    def failures(self) -> list[str]:
        verdicts = self.calm.verdicts + self.burst.verdicts + self.stormy.verdicts
        stormy, (before_ms, after_ms) = self.stormy.verdicts, self.first_token_ms
        growing = [name for name, sizes in self.memory_mib.items() if sizes[-1] - sizes[0] > MAX_GROWTH_MIB]
        checks = {
            **{f"{verdicts[name]} replies were {name}": verdicts[name] for name in ("wrong", "hung", "lost")},
            "requests failed with no fault": self.calm.errors or any(it[:3] != "429" for it in self.burst.errors),
            "too many requests failed": stormy["right"] < MIN_ANSWERED * (stormy["right"] + stormy["error"]),
            "no request migrated, so the faults tested nothing": not self.stormy.migrated,
            **missing_hits(self.stormy.hits, "host", "peer"),
            "the burst fell short of ten times capacity": self.offered < _MIN_OVERLOAD * self.capacity,
            "the burst was never refused": not self.burst.errors,
            "latency stayed high after the burst": after_ms > 2 * before_ms + 10,
            f"{self.pinned} blocks stayed pinned": self.pinned,
            f"not ready and idle at the end: {', '.join(self.unsettled)}": self.unsettled,
            f"memory grew in {', '.join(growing)}": growing,
            f"kvrelay serve ended with status {self.exit_status}": self.exit_status != 0,
        }
        return [failure for failure, happened in checks.items() if happened]

    def sections(self) -> dict[str, list[str]]:
        return {
            "Undisturbed": [*self.calm.lines(), f"capacity {self.capacity:.0f} requests/s"],
            "Burst": [
                *self.burst.lines(),
                f"offered {self.offered:.0f} requests/s; the last reply came {self.backlog_s:.1f} s after the burst",
                "median first token {:.1f} ms before, {:.1f} ms right after".format(*self.first_token_ms),
            ],
            "Faults": [", ".join(f"{count} x {fault}" for fault, count in sorted(self.faults.items()))],
            "Under faults": [*self.stormy.lines(), describe_hits(self.stormy.hits)],
            "Memory in MiB, after each fifth of the requests": [
                f"{name:12}" + "".join(f"{size:8.1f}" for size in sizes) for name, sizes in self.memory_mib.items()
            ],
            "At the end": [f"{self.pinned} pinned blocks"],
        }
