"""`kvrelay replay` and `kvrelay profile`."""

import sys
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec
from rich import box
from rich.table import Column, Table

from kvrelay.benchmarks.replay.profile import encode_profile, read_profile
from kvrelay.benchmarks.replay.settings import SIM_FLAGS, ReplaySettings
from kvrelay.benchmarks.replay.sweep import Outcome, evaluate, ranked, sweep
from kvrelay.benchmarks.replay.timing import Rates, Timing
from kvrelay.benchmarks.results import Targets
from kvrelay.benchmarks.traces import read_trace
from kvrelay.cli.output import check_outputs, plain_console, write_output
from kvrelay.cli.terminal import one_line
from kvrelay.core import hub
from kvrelay.core.config import ServeConfig, flag_name, load_config
from kvrelay.core.errors import StartupError
from kvrelay.workers.models.support import check_supported

# The table's columns: a key of the JSON, and its format.
_COLUMNS = {
    "Completed": ("completed", "d"),
    "Cached": ("cached_token_ratio", ".1%"),
    "Remote prefills": ("remote_prefills", "d"),
    "TTFT mean": ("ttft_mean_ms", ".0f"),
    "TTFT p99": ("ttft_p99_ms", ".0f"),
    "ITL mean": ("itl_mean_ms", ".1f"),
    "ITL p99": ("itl_p99_ms", ".1f"),
    "On target": ("good_ratio", ".1%"),
    "Goodput/s": ("goodput_per_s", ".3f"),
}


def run_replay(settings: ReplaySettings, flags: Mapping[str, Any], file: Path | None, as_json: bool) -> int:
    """`flags` are those of `serve`. Returns the exit status."""
    config, timing = _configure(settings, flags, file)
    targets = Targets(settings.ttft_target_ms, settings.itl_target_ms)
    trace = read_trace(settings.trace)[: settings.requests]
    trace = [replace(request, timestamp_ms=request.timestamp_ms / settings.speed) for request in trace]
    if settings.sweep is None:
        _say(f"Replaying {len(trace)} requests")
        outcomes = [evaluate(trace, timing, targets, config)]
    else:
        devices, outcomes = settings.sweep or config.prefill + config.decode, []
        _say(f"Replaying {len(trace)} requests on {devices} split(s)")
        for outcome in sweep(trace, timing, targets, config, devices):
            outcomes.append(outcome)
            _say(f"{len(outcomes)} of {devices} done")
        outcomes = ranked(outcomes)
    if as_json:
        splits = [outcome.as_json() for outcome in outcomes]
        head = {"simulated": True, "router": config.router, "disagg": config.disagg, "targets": targets}
        print(msgspec.json.encode(head | splits[0] | ({} if settings.sweep is None else {"splits": splits})).decode())
    else:
        _print_table(outcomes, config, targets)
    for cause, count in outcomes[0].failures.items():
        print(f"warning: {count} request(s) failed: {cause}", file=sys.stderr)
    return 0 if outcomes[0].summary.completed else 1


def run_profile(config: ServeConfig, save: Path) -> None:
    check_outputs([save], [])
    checkpoint = hub.fetch_checkpoint(config.model, config.revision, with_code=config.trust_remote_code)
    check_supported(checkpoint)
    if config.load_format != "dummy":
        hub.fetch_weights(checkpoint)
    from kvrelay.benchmarks.replay.profiler import measure_profile  # It loads torch.

    write_output(save, encode_profile(measure_profile(config, checkpoint, _say)))


def _configure(settings: ReplaySettings, flags: Mapping[str, Any], file: Path | None) -> tuple[ServeConfig, Timing]:
    config = load_config({**flags, "model": "replay"}, {}, file)
    if settings.sweep and (pool := next((name for name in ("prefill", "decode") if flags[name] is not None), None)):
        raise StartupError(f"--sweep {settings.sweep} tries every split, so {flag_name(pool)} does not apply.")
    if settings.profile is None:
        if not config.sim_token_ms and flags["sim_prefill_tokens_per_s"] is not None:
            raise StartupError("--sim-token-ms 0 means no delay at all, so --sim-prefill-tokens-per-s does not apply.")
        return config, Rates(config.sim_token_ms, config.sim_prefill_tokens_per_s)
    if rate := next((name for name in SIM_FLAGS if flags[name] is not None), None):
        raise StartupError(f"--profile and {flag_name(rate)} each set the timing. Give one of them.")
    profile = read_profile(settings.profile)
    measured = {
        "kv_blocks": config.kv_blocks or max(1, profile.pool_tokens // config.block_size),
        "max_num_seqs": config.max_num_seqs or profile.max_num_seqs,
        "max_num_batched_tokens": config.max_num_batched_tokens or profile.max_num_batched_tokens,
    }
    return config.model_copy(update=measured), profile


def _print_table(outcomes: list[Outcome], config: ServeConfig, targets: Targets) -> None:
    columns = (Column(title, justify="right", overflow="fold") for title in ["P:D", *_COLUMNS])
    table = Table(*columns, box=box.SIMPLE_HEAD, padding=0)
    for outcome in outcomes:
        figures = outcome.as_json()
        cells = ("-" if figures[key] is None else format(figures[key], shape) for key, shape in _COLUMNS.values())
        table.add_row(f"{outcome.prefill}:{outcome.decode}", *cells)
    plain_console(stderr=False).print(
        table,
        f"Simulated, with --router {config.router} --disagg {config.disagg}. Times are in ms. "
        f"The targets are {targets.ttft_ms:g} to the first token and {targets.itl_ms:g} between tokens.",
    )


def _say(text: str) -> None:
    print(one_line(f"{text} ..."), file=sys.stderr, flush=True)
