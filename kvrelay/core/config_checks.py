"""Refuses settings that contradict each other, or that the engine would not obey."""

from collections.abc import Container

from kvrelay.core.config import IMAGE_FIELDS, PLANNER_FIELDS, TIER_FIELDS, ServeConfig, flag_name
from kvrelay.core.errors import StartupError


def check_speculation(config: ServeConfig) -> None:
    method, engine = config.speculative_method, f"--engine {config.engine}"
    if config.speculation == "draft" and not config.abilities.loads_model:
        given = "--speculative-model" if config.speculative_model else "--speculative-method draft"
        raise StartupError(f"{given} is refused with {engine}, which runs no model. Use --speculative-method ngram.")
    if config.speculation == "draft" and not config.speculative_model:
        raise StartupError("--speculative-method draft needs a draft model. Name one with --speculative-model.")
    if config.speculation != "draft" and config.speculative_model:
        raise StartupError(f"--speculative-model has no effect with --speculative-method {method}.")
    if config.speculation == "off" and config.num_speculative_tokens:
        cause = f", which is off with {engine}" if method == "auto" else ""
        raise StartupError(f"--num-speculative-tokens has no effect with --speculative-method {method}{cause}.")


def check_tiers(config: ServeConfig) -> None:
    """Refuses the settings of the cache's tiers that contradict each other, or that the engine would not obey."""
    given = [field for field in TIER_FIELDS if getattr(config, field) is not None]
    if refused := [field for field in given if field not in config.abilities.tier_fields and getattr(config, field)]:
        raise StartupError(
            f"{flag_name(refused[0])} is refused with --engine {config.engine}. {config.abilities.tier_advice}"
        )
    if {"kv_host_gb", "kv_host_blocks"} <= {*given}:
        raise StartupError("--kv-host-gb and --kv-host-blocks each size the host tier. Give one of them.")
    if config.kv_disk_gb and not config.kv_disk_dir:
        raise StartupError("--kv-disk-gb has no effect without --kv-disk-dir.")


def check_planner(config: ServeConfig) -> None:
    """Refuses the planner's settings without --planner, and pools that start outside the planner's bounds."""
    if not config.planner:
        if idle := [field for field in PLANNER_FIELDS if field in config.model_fields_set]:
            raise StartupError(f"{flag_name(idle[0])} has no effect without --planner.")
        return
    fewest, most = config.device_bounds
    if not fewest <= (at_start := config.count_devices(config.prefill, config.decode)) <= most:
        raise StartupError(
            f"The pools start with {at_start} device(s), which is not between --min-devices {fewest} "
            f"and --max-devices {most}."
        )
    for role in ("prefill", "decode"):
        if (size := getattr(config, role)) < (least := getattr(config, f"min_{role}")):
            raise StartupError(f"--{role} {size} is less than --min-{role} {least}.")


def check_adapters(config: ServeConfig, given: Container[str]) -> None:
    """A setting that a change only keeps is not `given`. It may lie idle, until the next adapter comes."""
    if name := next((name for name in config.lora_modules if name in config.model_names), None):
        raise StartupError(f"--lora-modules: {name!r} is a name of the base model. Give the adapter another.")
    if config.max_lora_rank and not config.lora_slots and "max_lora_rank" in given:
        raise StartupError("--max-lora-rank has no effect without --lora-modules or --max-loras.")


def check_images(config: ServeConfig, given: Container[str]) -> None:
    for field in IMAGE_FIELDS if config.max_images == 0 else ():
        if field in given and getattr(config, field) != ServeConfig.model_fields[field].default:
            raise StartupError(f"{flag_name(field)} has no effect with --limit-mm-per-prompt image=0.")
