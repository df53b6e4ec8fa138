"""`kvrelay serve`: progress, the banner, and a clean end."""

import json
import shlex
import time
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

from rich.console import Console

from kvrelay.cli.terminal.progress import Progress
from kvrelay.cli.terminal.signals import StopSignals
from kvrelay.core.config import ServeConfig
from kvrelay.core.ports import api_url, held_port, is_loopback
from kvrelay.deploy.cluster import Cluster, open_cluster
from kvrelay.deploy.launch.launch_config import ClusterSummary, prepare
from kvrelay.frontend.http.api_keys import ApiKeys

_NAMED_ADAPTERS = 6


def run_cluster(config: ServeConfig) -> int:
    """Returns the exit status."""
    started = time.monotonic()
    with StopSignals() as signals, suppress(KeyboardInterrupt), ExitStack() as stack, Progress() as progress:
        console = progress.console
        if config.ray_address is None:
            ApiKeys(config)  # The frontends will be on this machine, so a bad file can be refused before the download.
        config = stack.enter_context(held_port(config))
        console.print(f"Fetching {' and '.join(filter(None, [config.model, config.speculative_model]))} ...")
        launch = signals.interruptible(partial(prepare, config))
        progress.show("Joining Ray" if config.ray_address else "Starting Ray")
        cluster = stack.enter_context(open_cluster(launch, console.print, signals.interruptible))
        summary = signals.interruptible(partial(cluster.start, progress.show))
        progress.stop()
        print(banner(summary.config, summary, time.monotonic() - started, cluster.key_file), flush=True)
        return _serve(cluster, console, signals)
    return 130


def _serve(cluster: Cluster, console: Console, signals: StopSignals) -> int:
    try:
        status, words = 1, f"error: {signals.interruptible(cluster.wait)}"
    except KeyboardInterrupt:
        status, words = 0, "Finishing the open requests. Press Ctrl-C again to stop at once."
    console.print(words)
    with suppress(KeyboardInterrupt):
        signals.interruptible(cluster.drain, by_signal=2)
    return status


def banner(config: ServeConfig, summary: ClusterSummary, seconds: float, key_file: Path | None = None) -> str:
    url = api_url(config.host, config.port)
    route, body = "completions", json.dumps({"model": config.model_name, "prompt": "The sky is blue because"})
    if summary.family["template"]:
        messages, most = [{"role": "user", "content": "Why is the sky blue?"}], min(64, summary.max_model_len // 4)
        route = "chat/completions"
        body = json.dumps({"model": config.model_name, "messages": messages, "max_tokens": most})
    has_several_keys = len(config.api_keys) > 1 or config.api_key_file or config.tenants_file
    variable = "ONE_OF_THE_KEYS" if has_several_keys else "KVRELAY_API_KEY"
    key = f' -H "Authorization: Bearer ${variable}"' if config.has_api_key else ""
    chosen = " (chosen by --transfer auto)" if config.transfer == "auto" and config.abilities.moves_kv else ""
    is_used = summary.prefill or (summary.decode > 1 and config.abilities.moves_kv)  # For hand-offs, or for pulls.
    transport = f"{summary.transport}{chosen}" if summary.transport and is_used else None
    if config.abilities.moves_kv and not config.may_hand_off and summary.prefill + summary.decode > 1:
        transport = f"{'tcp' if config.transfer == 'auto' else config.transfer}, only for pulls of cached blocks"
    speed = f", measured at {summary.gb_per_s:.2f} GB/s or more" if summary.gb_per_s else ""
    sizes = config.devices_of("prefill"), config.devices_of("decode")
    ranks = " of {} and {} devices".format(*sizes) if sizes != (1, 1) else ""
    hosted = " on Ray Serve" if config.uses_serve else ""
    weights = f", {config.quantization} weights" if config.quantization else ""
    kv = f", {config.kv_cache_dtype} KV" if config.kv_cache_dtype != "auto" else ""
    lines = [
        "",
        f"kvrelay is ready at {url}  ({seconds:.1f} s)",
        "",
        f"  model      {config.model_name}, {summary.dtype} on {summary.device}{weights}{kv}, "
        f"up to {summary.max_model_len} tokens",
        f"  pools      {summary.prefill} prefill + {summary.decode} decode{ranks}, "
        f"{summary.kv_blocks} KV blocks of {summary.block_size} tokens each; {config.frontends} frontend(s){hosted}",
        f"  transport  {transport + speed if transport else 'none: decode workers compute prompts'}",
        f"  drafts     {_describe_speculation(config, summary)}",
    ]
    if summary.lora_room:
        slots = "{} slot(s) of rank {} on each worker".format(*summary.lora_room)
        lines.append(f"  adapters   {_name_adapters(config)}; {slots}")
    if summary.takes_images:
        urls = f"URLs from {', '.join(config.media_domains)}" if config.media_domains else "no URL is fetched"
        lines.append(f"  images     up to {config.max_images} in a request; {urls}")
    elif summary.image_obstacle:
        lines.append(f"  images     off: {summary.image_obstacle}")
    lines += [f"  {part:10} {choice or 'none'}" for part, choice in summary.family.items()]
    lines.append(f"  status     {url}/ in a browser, and /metrics for Prometheus")
    if config.api_key_file:
        lines.append(f"  API keys   {config.api_key_file}, which is read again when it changes")
    if config.tenants_file:
        lines.append(f"  tenants    {config.tenants_file}, which is read again when it changes")
    if key_file:
        lines += [
            f"  API key    The API listens on {config.host}, so it needs the key in {key_file} (or --no-api-key).",
            "             For curl, and for kvrelay status, chat and bench:",
            f"             export KVRELAY_API_KEY=$(cat {shlex.quote(str(key_file))})",
        ]
    if not summary.family["template"]:
        lines.append("  note       This model has no chat template, so only /v1/completions works.")
    if config.disagg == "never" and summary.prefill:
        lines.append("  note       With --disagg never, prefill workers are only spares. Use --prefill 0.")
    if not config.has_api_key and not is_loopback(config.host):
        lines.append(f"  WARNING    Anyone who can reach {config.host} can use this server. Set --api-key.")
    if summary.warning:
        unready = " /health fails until that is mended." if config.require_fast_transfer else ""
        lines.append(f"  WARNING    {summary.warning}{unready}")
    curl = f"curl {url}/v1/{route}{key} -H 'Content-Type: application/json' -d {shlex.quote(body)}"
    return "\n".join([*lines, "", f"  {curl}", ""])


def _name_adapters(config: ServeConfig) -> str:
    names = list(config.lora_modules)
    more = f" and {len(names) - _NAMED_ADAPTERS} more" if len(names) > _NAMED_ADAPTERS else ""
    return ", ".join(names[:_NAMED_ADAPTERS]) + more or "none yet (`kvrelay apply` adds them)"


def _describe_speculation(config: ServeConfig, summary: ClusterSummary) -> str:
    if summary.speculation == "off":
        obstacle = summary.speculation_obstacle
        return f"speculation is off: {obstacle}" if obstacle else "speculation is off"
    # vLLM's own flags may name a draft model that ours do not.
    source = (config.speculative_model or "a draft model") if summary.speculation == "draft" else "the context"
    most = f", with a bound of {config.num_speculative_tokens} a step" if config.num_speculative_tokens else ""
    return f"speculation from {source} ({summary.speculation}){most}"
