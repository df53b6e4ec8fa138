"""Merges a config file into a running cluster's settings, for `kvrelay apply`."""

from collections.abc import Iterator
from typing import Any

from kvrelay.core.config import KEY_FIELDS, PLANNER_FIELDS, VLLM_FIELDS, ServeConfig, flag_name
from kvrelay.core.config_sources import Given, validate
from kvrelay.core.errors import StartupError
from kvrelay.core.otlp_endpoint import parse_endpoint

_SHOWN_CHARS = 60
# By the method of speculation: the running settings that a change to it leaves with no effect, and so resets.
_IDLE_FIELDS = {"off": ["speculative_model", "num_speculative_tokens"], "ngram": ["speculative_model"], "draft": []}


def change_config(running: ServeConfig, sizes: tuple[int, int], named: Given) -> ServeConfig:
    """A setting that is not `named` keeps its running value, and null resets one. `sizes` are the pools' now."""
    if "model" in named and named["model"][0] is None:
        raise StartupError(f"{named['model'][1]} is empty. Name a model, or leave the key out.")
    wanted = {field: given for field, given in named.items() if given[0] is not None}
    kept = {field: value for field, value in running.model_dump(exclude_unset=True).items() if field not in named}
    if any(field in wanted for field in KEY_FIELDS):
        kept.pop("no_api_key", None)
    if "engine" in named and named["engine"][0] != "vllm":
        kept = {field: value for field, value in kept.items() if field not in VLLM_FIELDS}

    def merged(*dropped: str) -> ServeConfig:
        values = {field: (value, f"the running {flag_name(field)}") for field, value in kept.items()}
        return validate(
            {field: given for field, given in (values | wanted).items() if field not in dropped or field in wanted}
        )

    # These two switches decide which other settings are kept, so they are parsed first.
    switches = validate(
        {"model": (running.model, "")} | {it: wanted[it] for it in ("no_api_key", "planner") if it in wanted}
    )
    has_planner = switches.planner if "planner" in named else running.planner
    if not (has_planner and running.planner):  # A planner's bounds come from the sizes that it started with.
        kept |= {field: size for field, size in zip(("prefill", "decode"), sizes, strict=True) if field not in named}
    dropped = [*(KEY_FIELDS if switches.no_api_key else ()), *(() if has_planner else PLANNER_FIELDS)]
    config = merged(*dropped, *_IDLE_FIELDS[merged(*dropped).speculation])
    if running.has_api_key and not (config.has_api_key or config.no_api_key):
        raise StartupError("This would leave the API with no key. Give another, or say `no-api-key: true`.")
    return config


def describe_changes(old: ServeConfig, new: ServeConfig) -> Iterator[tuple[str, str]]:
    """Each key whose value differs, and how. No API key or password is shown."""
    for field in ServeConfig.model_fields:
        if (before := _value(old, field)) != (after := _value(new, field)):
            if field == "api_key":
                yield "api-key", "removed" if not after else "changed" if before else "added"
            elif field == "lora_modules":  # Their content counts too, so the launch configs are compared.
                continue
            elif field == "limit_mm_per_prompt":
                yield "limit-mm-per-prompt", f"image={old.max_images} -> image={new.max_images}"
            elif field == "otlp_traces_endpoint":
                yield "otlp-traces-endpoint", " -> ".join(_shown(it and parse_endpoint(it)) for it in (before, after))
            else:
                yield field.replace("_", "-"), f"{_shown(before)} -> {_shown(after)}"


def _value(config: ServeConfig, field: str) -> Any:
    return None if field == "block_size" and config.leaves_block_size else getattr(config, field)


def _shown(value: Any) -> str:
    text = "default" if value is None else " ".join(str(value).split())
    text = text.lower() if isinstance(value, bool) else text
    return text if len(text) <= _SHOWN_CHARS else f"...{text[-_SHOWN_CHARS:]}"
