"""`kvrelay replay` and `kvrelay profile`."""

import sys
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec
from rich import box
from rich.table import Column, Table

from kvrelay.benchmarks.records.results import Targets, sources_with_hits
from kvrelay.benchmarks.records.traces import read_trace
from kvrelay.benchmarks.replay.profile import encode_profile, read_profile
from kvrelay.benchmarks.replay.settings import PLANNER_FLAGS, SIM_FLAGS, ReplaySettings
from kvrelay.benchmarks.replay.sweep import Outcome, contenders, evaluate, ranked, sweep
from kvrelay.benchmarks.replay.tier_sizes import size_tiers
from kvrelay.benchmarks.replay.timing import Hardware, Rates
from kvrelay.cli.flags.from_settings import warn
from kvrelay.cli.terminal.results import check_outputs, plain_console, write_output
from kvrelay.cli.terminal.safe_text import one_line
from kvrelay.core.checkpoints import hub
from kvrelay.core.config import ServeConfig, flag_name
from kvrelay.core.config_checks import check_planner, check_tiers
from kvrelay.core.config_sources import load_config
from kvrelay.core.errors import StartupError
from kvrelay.deploy.autoscaling.planner import keeps_workers
from kvrelay.workers.models.refusals import check_supported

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
    config = load_config({**flags, "model": "replay"}, {}, file)
    _refuse_unused_flags(settings, flags, config)
    config, hardware = _with_hardware(settings, flags, config)
    targets = Targets(config.ttft_target_ms, config.itl_target_ms)
    trace = read_trace(settings.trace)[: settings.requests]
    trace = [replace(request, timestamp_ms=request.timestamp_ms / settings.speed) for request in trace]
    if settings.sweep is None:
        if config.planner:
            check_planner(config)
        _say(f"Replaying {len(trace)} requests")
        outcomes = [evaluate(trace, hardware, targets, config)]
    else:
        runs, outcomes = len(contenders(config, settings.sweep)), []
        planner = " and the planner" if config.planner else ""
        _say(f"Replaying {len(trace)} requests on {runs - config.planner} split(s){planner}")
        for outcome in sweep(trace, hardware, targets, config, settings.sweep):
            outcomes.append(outcome)
            _say(f"{len(outcomes)} of {runs} done")
        outcomes = ranked(outcomes)
    if as_json:
        splits = [outcome.as_json(with_devices=config.planner or _is_tensor_parallel(config)) for outcome in outcomes]
        head = {"simulated": True, "router": config.router, "disagg": config.disagg, "targets": targets}
        print(msgspec.json.encode(head | splits[0] | ({} if settings.sweep is None else {"splits": splits})).decode())
    else:
        _print_table(outcomes, config, targets)
    if config.devices_of("prefill") != config.devices_of("decode") and not settings.prefill_profile:
        warn("The pools' workers differ in size, but were timed alike. See --prefill-profile.")
    for cause, count in outcomes[0].failures.items():
        warn(f"{count} request(s) failed: {cause}")
    return 0 if outcomes[0].summary.completed else 1


def run_profile(config: ServeConfig, save: Path) -> None:
    check_outputs([save], [])
    checkpoint = hub.fetch_checkpoint(config.model, config.revision, with_code=config.trust_remote_code)
    check_supported(checkpoint, config.trust_remote_code, config.quantization)
    if config.load_format != "dummy":
        hub.fetch_weights(checkpoint)
    from kvrelay.benchmarks.replay.profiler import measure_profile  # It loads torch.

    write_output(save, encode_profile(measure_profile(config, checkpoint, _say)))


def _refuse_unused_flags(settings: ReplaySettings, flags: Mapping[str, Any], config: ServeConfig) -> None:
    if config.engine == "vllm":
        raise StartupError(
            "A replay runs kvrelay's own scheduler, so it cannot predict `engine: vllm`. For a rough guide, give the "
            "pools and --sim-* rates as flags, without the config file."
        )
    if config.speculative_model or config.speculative_method not in ("auto", "off"):
        name = "speculative-model" if config.speculative_model else "speculative-method"
        raise StartupError(
            f"A trace has no text to draft from, so a replay cannot predict `{name}`. Take it out of the config file, "
            "for the figures with speculation off."
        )
    if settings.sweep and (pool := next((name for name in ("prefill", "decode") if flags[name] is not None), None)):
        raise StartupError(f"--sweep {settings.sweep} tries every split, so {flag_name(pool)} does not apply.")
    given = {name for name, value in flags.items() if value is not None} | settings.model_fields_set
    if not config.planner and (idle := [name for name in (*PLANNER_FLAGS, "worker_start_s") if name in given]):
        raise StartupError(f"{flag_name(idle[0])} has no effect without --planner.")
    has_host, has_disk = config.kv_host_gb or config.kv_host_blocks, config.kv_disk_gb or config.kv_disk_dir
    for name, needs, is_used in (
        ("host_gb_per_s", "a host or a disk tier", has_host or has_disk),
        ("disk_gb_per_s", "--kv-disk-gb", has_disk),
        ("kv_token_bytes", "a tier or --link-gb-per-s", has_host or has_disk or settings.link_gb_per_s),
    ):
        if name in given and not is_used:
            raise StartupError(f"{flag_name(name)} has no effect without {needs}.")
    check_tiers(config.model_copy(update={"engine": "torch", "kv_disk_gb": None}))  # A replay needs no folder.
    if settings.prefill_profile and not settings.profile:
        raise StartupError("--prefill-profile needs --profile, for the decode workers.")
    if settings.prefill_profile and keeps_workers(config):
        raise StartupError("--prefill-profile is for pools whose workers differ, as by --prefill-tensor-parallel-size.")


def _with_hardware(
    settings: ReplaySettings, flags: Mapping[str, Any], config: ServeConfig
) -> tuple[ServeConfig, Hardware]:
    if settings.profile is None:
        if not config.sim_token_ms and flags["sim_prefill_tokens_per_s"] is not None:
            raise StartupError("--sim-token-ms 0 means no delay at all, so --sim-prefill-tokens-per-s does not apply.")
        rates = Rates(config.sim_token_ms, config.sim_prefill_tokens_per_s)
        return config, Hardware(rates, settings.worker_start_s, tiers=size_tiers(settings, config, None, warn))
    if rate := next((name for name in SIM_FLAGS if flags[name] is not None), None):
        raise StartupError(f"--profile and {flag_name(rate)} each set the timing. Give one of them.")
    profile = read_profile(settings.profile)
    step_tokens = config.max_num_batched_tokens or profile.max_num_batched_tokens
    measured = {
        "kv_blocks": profile.pool_blocks(config.kv_blocks, config.block_size, step_tokens),
        "max_num_seqs": config.max_num_seqs or profile.max_num_seqs,
        "max_num_batched_tokens": step_tokens,
    }
    prefill = read_profile(settings.prefill_profile) if settings.prefill_profile else profile
    prefill_blocks = prefill.pool_blocks(config.kv_blocks, config.block_size, step_tokens)
    if (groups := profile.layer_groups(config.block_size)) != prefill.layer_groups(config.block_size):
        raise StartupError(
            "--profile and --prefill-profile differ in `windows` or `state_tokens`. Profile one model for both."
        )
    if profile.token_bytes and prefill.token_bytes and profile.token_bytes != prefill.token_bytes:
        raise StartupError("--profile and --prefill-profile differ in `token_bytes`. Profile one model for both.")
    tiers = size_tiers(settings, config, profile, warn)
    return config.model_copy(update=measured), Hardware(
        profile, settings.worker_start_s, prefill, prefill_blocks, groups, tiers
    )


def _is_tensor_parallel(config: ServeConfig) -> bool:
    return config.count_devices(1, 1) > 2


def _table(outcomes: list[Outcome], columns: Mapping[str, tuple[str, str]]) -> Table:
    headings = (Column(title, justify="right", overflow="fold") for title in ["P:D", *columns])
    table = Table(*headings, box=box.SIMPLE_HEAD, padding=0)
    for outcome in outcomes:
        figures = outcome.as_json()
        cells = ("-" if figures[key] is None else format(figures[key], shape) for key, shape in columns.values())
        table.add_row("plan" if outcome.planner else f"{outcome.prefill}:{outcome.decode}", *cells)
    return table


def _print_table(outcomes: list[Outcome], config: ServeConfig, targets: Targets) -> None:
    tables = [_table(outcomes, _COLUMNS)]
    if len(sources := sources_with_hits(outcome.summary for outcome in outcomes)) > 1:
        # A table of its own, as the first fills a terminal's 80 columns.
        tables.append(_table(outcomes, {f"From {it}": (f"cached_{it}_ratio", ".1%") for it in sources}))
    console = plain_console(stderr=False)
    console.print(
        *tables,
        f"Simulated, with --router {config.router} --disagg {config.disagg}. Times are in ms. "
        f"The targets are {targets.ttft_ms:g} to the first token and {targets.itl_ms:g} between tokens.",
    )
    if _is_tensor_parallel(config):
        console.print(
            f"P:D counts workers, of {config.devices_of('prefill')} and {config.devices_of('decode')} device(s). "
            "A timing is taken as that of a whole worker."
        )
    for outcome in outcomes:
        if outcome.planner:
            steps = "".join(f", {it.prefill}:{it.decode} at {it.at_s:.0f} s" for it in outcome.changes)
            console.print(
                f"The planner had {outcome.prefill}:{outcome.decode} at first{steps or ' and throughout'}. "
                f"It used {outcome.device_seconds:,.0f} device-seconds, where {outcome.devices} devices throughout "
                f"would be {outcome.devices * outcome.summary.duration_s:,.0f}."
            )


def _say(text: str) -> None:
    print(one_line(f"{text} ..."), file=sys.stderr, flush=True)
