"""The planner against every fixed split of the same devices, in replay, on loads that shift and loads that do not.

    python -m kvrelay.benchmarks.planner

Arrivals are Poisson and lengths log-normal. At the default rate either mix needs about three quarters of the devices.
The planner starts from the even split. A figure is the share of the requests that met both targets.
"""

import argparse
from collections.abc import Iterator, Sequence
from dataclasses import replace
from statistics import fmean

from kvrelay.benchmarks.disaggregation import Mix
from kvrelay.benchmarks.records.results import Targets
from kvrelay.benchmarks.records.traces import TraceRequest
from kvrelay.benchmarks.replay.sweep import Outcome, sweep
from kvrelay.benchmarks.replay.timing import Rates
from kvrelay.core.config import ServeConfig
from kvrelay.router.policy import Disagg

TIMING = Rates(token_ms=20, prefill_tokens_per_s=10_000)
TARGETS = Targets(ttft_ms=2000, itl_ms=50)
_MODES: tuple[Disagg, ...] = "auto", "always"
_DEVICES = 4
_RATE = 0.75  # Requests a second, for each device.
_PHASE_S = 300.0

# Mean tokens in and out.
_PROMPT_HEAVY = 8000, 150
_OUTPUT_HEAVY = 500, 750
# The phases of each load. The mixes of a phase share its rate.
LOADS = {
    "shift": [[_PROMPT_HEAVY], [_OUTPUT_HEAVY]],
    "reverse": [[_OUTPUT_HEAVY], [_PROMPT_HEAVY]],
    "steady-prompts": [[_PROMPT_HEAVY]] * 2,
    "steady-mixed": [[_PROMPT_HEAVY, _OUTPUT_HEAVY]] * 2,
}


def build_config(disagg: Disagg, devices: int = _DEVICES) -> ServeConfig:
    return ServeConfig(
        model="replay",
        prefill=devices // 2,
        decode=devices - devices // 2,
        disagg=disagg,
        planner=True,
        ttft_target_ms=2000,
        itl_target_ms=50,
        block_size=256,
        kv_blocks=1024,
        max_num_seqs=16,
    )


def build_trace(load: str, seed: int, rate: float = _RATE * _DEVICES, phase_s: float = _PHASE_S) -> list[TraceRequest]:
    trace: list[TraceRequest] = []
    for phase, mixes in enumerate(LOADS[load]):
        for index, lengths in enumerate(mixes):
            mix = Mix(*lengths, rate / len(mixes), TARGETS)
            drawn = mix.trace(round(2 * rate * phase_s) + 20, seed=100 * seed + 10 * phase + index)
            trace += [
                replace(request, timestamp_ms=request.timestamp_ms + phase * phase_s * 1000)
                for request in drawn
                if request.timestamp_ms < phase_s * 1000
            ]
    return sorted(trace, key=lambda request: request.timestamp_ms)


def report(runs: Sequence[Sequence[Outcome]]) -> Iterator[str]:
    """Takes a sweep for each seed. Compares the planner with that seed's best fixed split, and with aggregated."""
    ordered = [sorted(run, key=lambda it: (it.planner, it.prefill)) for run in runs]
    for outcomes in zip(*ordered, strict=True):
        first, shares = outcomes[0], [outcome.summary.good_ratio for outcome in outcomes]
        name = "planner" if first.planner else f"{first.prefill}:{first.decode}" if first.prefill else "aggregated"
        yield f"{name:10} {fmean(shares):6.1%}  ({min(shares):.1%} to {max(shares):.1%})"
    for seed, (aggregated, *splits, planner) in enumerate(ordered):
        best = max(splits, key=lambda it: it.summary.good_ratio)
        leads = [100 * (planner.summary.good_ratio - it.summary.good_ratio) for it in (best, aggregated)]
        steps = ", ".join(f"{it.prefill}:{it.decode} at {it.at_s:.0f} s" for it in planner.changes)
        yield (
            f"seed {seed}: {leads[0]:+.1f} points over {best.prefill}:{best.decode}, "
            f"{leads[1]:+.1f} over aggregated; {steps or 'no change'}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", choices=LOADS)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--devices", type=int, default=_DEVICES)
    parser.add_argument("--rate", type=float, default=_RATE, help="requests a second, for each device")
    parser.add_argument("--phase-s", type=float, default=_PHASE_S, help="the length of each of the two phases")
    args = parser.parse_args()
    rate = args.rate * args.devices
    if args.seeds < 1 or args.devices < 2:
        parser.error("--seeds must be at least 1, and --devices at least 2")
    if not (rate > 0 and 10 <= rate * args.phase_s <= 1e6):
        parser.error("--rate and --phase-s must give a phase between 10 and a million requests")
    for load in [args.only] if args.only else LOADS:
        traces = [build_trace(load, seed, rate, args.phase_s) for seed in range(args.seeds)]
        for disagg in _MODES:
            config = build_config(disagg, args.devices)
            runs = [list(sweep(trace, TIMING, TARGETS, config, None)) for trace in traces]
            print(f"{load}, --disagg {disagg}", *report(runs), sep="\n  ", flush=True)


if __name__ == "__main__":
    main()
