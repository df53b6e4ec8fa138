"""A checkpoint as it was at the cluster's start: the model, or its draft model."""

from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from kvrelay.core.checkpoints import hub, other_formats
from kvrelay.core.checkpoints.checkpoint import Checkpoint
from kvrelay.core.config import ServeConfig
from kvrelay.deploy.launch.pinned_files import PinnedFiles


@dataclass(frozen=True, slots=True)
class PinnedCheckpoint:
    checkpoint: Checkpoint
    files: PinnedFiles

    @classmethod
    def of(cls, config: ServeConfig, name: str, revision: str | None) -> Self:
        """Fetches all but the weights."""
        checkpoint = _fetch_checkpoint(config, name, revision)
        # vLLM chooses among the weights that it finds, so it must find only those that are checked.
        never_linked = other_formats.WEIGHT_SUFFIXES if checkpoint.takes_other_formats else ()
        more = hub.model_files(checkpoint)
        return cls(checkpoint, pin_folder(config, checkpoint.path, name, *more, never_linked=never_linked))

    @property
    def identity(self) -> str:
        return f"{self.checkpoint.revision or self.files.folder} {self.files.digest}"

    def kept(self, config: ServeConfig, running: ServeConfig) -> Self:
        """For a change that leaves it. Another engine, or another --trust-remote-code, reads other files of it."""
        if (running.engine, running.trust_remote_code) == (config.engine, config.trust_remote_code):
            return self
        name, commit = self.checkpoint.name, self.checkpoint.revision
        # A folder's name may be relative to another folder.
        again = self.of(config, name if commit else str(self.files.folder), commit or None)
        return replace(again, checkpoint=replace(again.checkpoint, name=name))

    def fetched(self, config: ServeConfig) -> Self:
        """With a hub's files in this machine's cache, all but the weights."""
        if not self.checkpoint.revision:
            return self
        path = _fetch_checkpoint(config, self.checkpoint.name, self.checkpoint.revision).path
        return replace(self, checkpoint=replace(self.checkpoint, path=path), files=replace(self.files, folder=path))

    def copied(self, scratch: Path, node: str, *, with_weights: bool) -> Self:
        """In the node's copy, where links stand for the weights."""
        origin, copy = self.files.folder, self.files.copy_to(scratch, node)
        checkpoint = replace(self.checkpoint, path=copy)
        if with_weights:
            # A folder's choice of files was pinned with its index. In other cases, only the files themselves show it.
            is_pinned = not (checkpoint.revision or checkpoint.takes_other_formats)
            for name in (checkpoint if is_pinned else replace(checkpoint, path=origin)).weight_files():
                (copy / name).parent.mkdir(parents=True, exist_ok=True)
                with suppress(FileExistsError):
                    (copy / name).symlink_to(origin / name)
        return replace(self, checkpoint=checkpoint)


def pin_folder(
    config: ServeConfig, folder: Path, name: str, *more: str, never_linked: tuple[str, ...] = ()
) -> PinnedFiles:
    trusted, is_from_hub = config.trust_remote_code, hub.commit_of(name, folder) is not None
    names = hub.small_files(folder, with_code=trusted, is_from_hub=is_from_hub)
    return PinnedFiles.of(folder, {*names, *more}, link_rest=trusted and not is_from_hub, never_linked=never_linked)


def _fetch_checkpoint(config: ServeConfig, name: str, revision: str | None) -> Checkpoint:
    abilities = config.abilities
    return hub.fetch_checkpoint(
        name,
        revision,
        with_code=config.trust_remote_code,
        needs_config=abilities.loads_model,
        takes_other_formats=abilities.loads_model and not abilities.is_native,
    )
