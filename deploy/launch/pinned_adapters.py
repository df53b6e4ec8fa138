"""The LoRA adapters of `--lora-modules`, each as it was when it was named."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from kvrelay.core.checkpoints import hub
from kvrelay.core.checkpoints.adapter import (
    ADAPTER_FILES,
    AdapterFiles,
    check_adapter,
    check_rank,
    check_values,
    read_adapter,
)
from kvrelay.core.checkpoints.adapter_config import adapter_refusal
from kvrelay.core.checkpoints.checkpoint import Checkpoint
from kvrelay.core.config import MAX_LORA_RANK, ServeConfig
from kvrelay.core.errors import StartupError
from kvrelay.core.protocol.wire import Adapter


@dataclass(frozen=True, slots=True)
class PinnedAdapter:
    adapter: Adapter
    given: str  # Its folder or hub name, as the setting has it.
    rank: int

    @property
    def name(self) -> str:
        return self.adapter.name


def pin_adapters(
    config: ServeConfig, checkpoint: Checkpoint, running: Sequence[PinnedAdapter], *, rereads: bool, rechecks: bool
) -> tuple[PinnedAdapter, ...]:
    """A `running` one keeps its commit, and also its folder's old content unless it `rereads` the folders.

    With `rechecks`, the model or the engine is not the one that those were checked against.
    """
    known = {(it.name, it.given): it for it in reversed(running)}
    pinned = []
    for name, given in config.lora_modules.items():
        kept = known.get((name, given))
        if kept is None or (rereads and not kept.adapter.revision):
            kept = _pin(name, given, checkpoint, config)
        elif rechecks:
            check_adapter(_read_unchanged(kept.adapter), checkpoint, config)
        check_rank(kept, config.max_lora_rank or MAX_LORA_RANK)
        pinned.append(kept)
    return tuple(pinned)


def describe_adapter_changes(old: Sequence[Adapter], new: Sequence[Adapter]) -> Iterator[tuple[str, str]]:
    """Each name whose content differs, and how."""
    before, after = ({it.name: it for it in adapters} for adapters in (old, new))
    for name, adapter in after.items():
        source = f"{adapter.source}@{adapter.revision[:12]}" if adapter.revision else adapter.source
        if name not in before:
            yield name, f"added, from {source}"
        elif before[name].digest != adapter.digest:
            yield name, f"replaced, from {source}"
        elif before[name] != adapter:
            yield name, f"the same content, from {source}"
    yield from ((name, "removed") for name in before if name not in after)


def removal_warnings(old: ServeConfig, new: ServeConfig) -> Iterator[str]:
    """For each adapter that goes, and whose name then gets no 404."""
    for name in old.lora_modules:
        if name not in new.lora_modules and any(fnmatchcase(name, pattern) for pattern in new.model_names):
            yield f"Requests that name {name!r} will get the base model, since one of its names covers that."


def _pin(name: str, given: str, checkpoint: Checkpoint, config: ServeConfig) -> PinnedAdapter:
    if folder := _local_folder(name, given):
        source, commit = str(folder), ""
    else:
        source, _, revision = given.partition("@")
        folder = _fetch(name, source, revision)
        if not (commit := hub.commit_of(source, folder) or ""):
            raise adapter_refusal(name, f"@{revision} applies to a hub name, and {source} is a folder")
        if not all((folder / file).is_file() for file in ADAPTER_FILES):
            reason = f"{source} does not have both {' and '.join(ADAPTER_FILES)} at its top level"
            raise adapter_refusal(name, reason, "Weights in a .bin file are not read, since that is a pickle.")
    files = read_adapter(folder, name)
    check_adapter(files, checkpoint, config)
    digest = files.digest()  # First, so that no node copies what is written after the check.
    check_values(files)
    return PinnedAdapter(Adapter(name, digest, source, commit), given, files.rank)


def _local_folder(name: str, given: str) -> Path | None:
    """None if it may be a hub name."""
    with suppress(OSError, RuntimeError):  # Too long a name, or an unknown user's home.
        if (path := Path(given).expanduser()).is_dir():
            return path.resolve()
        if path.is_file():
            raise adapter_refusal(name, f"{given} is a file", "Give the folder that PEFT saved.")
    if given.startswith(("/", "~", ".")) or given.partition("@")[0].count("/") > 1:
        raise adapter_refusal(name, f"there is no folder {given} on this machine")
    return None


def _fetch(name: str, source: str, revision: str) -> Path:
    try:
        return hub.fetch_adapter(source, revision or None)
    except StartupError as error:
        raise StartupError(f"--lora-modules {name}: {error}") from None


def _read_unchanged(adapter: Adapter) -> AdapterFiles:
    if adapter.revision:
        return read_adapter(_fetch(adapter.name, adapter.source, adapter.revision), adapter.name)
    with suppress(StartupError):
        if (files := read_adapter(Path(adapter.source), adapter.name)).digest() == adapter.digest:
            return files
    reason = f"{adapter.source} has changed or is not on this machine, so it cannot be checked against the new model"
    raise adapter_refusal(adapter.name, reason, "Give lora-modules in the same file.")
