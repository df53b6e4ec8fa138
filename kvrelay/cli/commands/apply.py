"""`kvrelay apply`. The controller does the work, so interrupting the command does not stop it."""

import time
from pathlib import Path
from typing import Any

from kvrelay.cli.commands.find_cluster import find_controller, not_found
from kvrelay.cli.flags.admin_settings import ClusterChoice
from kvrelay.cli.flags.from_settings import warn
from kvrelay.cli.terminal.progress import Progress
from kvrelay.cli.terminal.safe_text import one_line
from kvrelay.core.config import ServeConfig, flag_name
from kvrelay.core.config_changes import change_config, describe_changes
from kvrelay.core.config_sources import Given, settle_vllm_keys
from kvrelay.core.errors import StartupError
from kvrelay.core.ports import is_loopback
from kvrelay.deploy.admin import ask, finish_change
from kvrelay.deploy.launch.launch_config import LaunchConfig, prepare
from kvrelay.deploy.launch.pinned_adapters import describe_adapter_changes, removal_warnings
from kvrelay.deploy.launch.setting_scopes import HOSTING_FIELDS


def run_apply(choice: ClusterChoice, file: Path | None, named: Given, allow_downtime: bool) -> None:
    """With no file it is `--undo`. `named` holds the settings that the file names."""
    with find_controller(choice) as controller, Progress() as progress:
        if controller is None:
            raise not_found(choice)
        began, now = time.monotonic(), ask(controller, "settings")
        named = settle_vllm_keys(named, warn, now.config)
        if file is None:
            begun = ask(controller, "undo_change", allow_downtime)
        elif (configs := keys_alone(now, named)) and ask(controller, "change_keys", now.version, configs):
            print("The keys have changed. The change that was under way goes on.")
            return
        else:
            progress.show("Checking the settings")
            begun = ask(controller, "begin_change", change_request(now, named, allow_downtime))
        progress.stop()
        _announce(now, begun)
        try:
            done = finish_change(now.config.name, begun.number, progress.show)
        except KeyboardInterrupt:
            way_back = ", or `kvrelay apply --undo`" if file else ""
            progress.console.print(f"The change goes on. Run this again to follow it{way_back}.")
            raise
    sizes = "{} prefill + {} decode".format(*done.sizes)
    print(f"{one_line(done.config.model_name)} has the settings, on {sizes}  ({time.monotonic() - began:.1f} s)")


def change_request(now: Any, named: Given, allow_downtime: bool) -> Any:
    from kvrelay.deploy.control.changes import ChangeRequest, declared_sizes

    running = now.config
    config = _changed(running, now.sizes, named)
    sizes = declared_sizes(config, running) if named.keys() & {"prefill", "decode"} else None
    launch = prepare(config, now.launches, named)
    return ChangeRequest(launch, now.version, sizes, allow_downtime, "model" in named, "speculative_model" in named)


def keys_alone(now: Any, named: Given) -> list[ServeConfig]:
    """Each version's config with the new keys, if the file names only keys and another change is under way.

    `api-key-file` does not count, because a key file must first be tested like any other setting.
    """
    if not (now.is_changing and named and named.keys() <= {"api_key", "no_api_key"}):
        return []
    return [_changed(launch.config, now.sizes, named) for launch in now.launches]


def _changed(running: ServeConfig, sizes: tuple[int, int], named: Given) -> ServeConfig:
    config = _keep_hosting_fields(change_config(running, sizes, named), running)
    if running.no_api_key and not (config.no_api_key or config.has_api_key or is_loopback(config.host)):
        raise StartupError(f"The API listens on {config.host}, so without `no-api-key: true` it needs an api-key.")
    return config


def _keep_hosting_fields(config: ServeConfig, running: ServeConfig) -> ServeConfig:
    """Refuses a change to a setting that needs a restart, unless the new value means the same (such as port 0)."""
    same = {"port": config.port == 0, "ingress": config.uses_serve == running.uses_serve}
    for field in HOSTING_FIELDS:
        if not (same.get(field) or getattr(config, field) == getattr(running, field)):
            way = "Start the cluster again" + (", or deploy a new Serve config" if running.uses_serve else "")
            raise StartupError(f"{flag_name(field)} cannot be applied: it is {getattr(running, field)!r}. {way}.")
    if (config.ray_address is None) != (running.ray_address is None):
        raise StartupError("--ray-address cannot be applied, since a cluster stays on its Ray.")
    fields = [it for it in (*HOSTING_FIELDS, "ray_address") if getattr(config, it) != getattr(running, it)]
    return config.model_copy(update={field: getattr(running, field) for field in fields})


def _announce(now: Any, begun: Any) -> None:
    old = now.config.model_copy(update=now.sizes._asdict())
    new = begun.config.model_copy(update=begun.sizes._asdict())
    changes = dict(describe_changes(old, new)) | _adapter_changes(now.launches[0], begun.launch)
    for key, change in changes.items():
        print(f"  {key:{max(map(len, changes))}}  {one_line(change)}")
    replaced = f"This replaces {begun.restarts} worker(s), one at a time, and no frontend."
    print(replaced if begun.restarts else "This restarts nothing.", flush=True)
    if old.model_name not in new.model_names and not any("*" in name for name in new.model_names):
        warn(
            f"Requests that name {old.model_name!r} will get 404. `served-model-name` or `model-aliases` keeps a name."
        )
    for warning in removal_warnings(old, new):
        warn(warning)


def _adapter_changes(old: LaunchConfig, new: LaunchConfig) -> dict[str, str]:
    changes = {f"adapter {name}": how for name, how in describe_adapter_changes(old.adapters, new.adapters)}
    if old.lora_room != new.lora_room:
        rooms = ("{} of rank {}".format(*it.lora_room) if it.lora_room else "none" for it in (old, new))
        changes["slots for adapters"] = " -> ".join(rooms)
    return changes
