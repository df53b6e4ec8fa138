"""Downloads a hub model's weights, once it is known that they fit."""

import logging
import pickle
import subprocess
import sys
from contextlib import suppress

from kvrelay.core.checkpoints import hub
from kvrelay.core.checkpoints.checkpoint import Checkpoint
from kvrelay.core.config import ServeConfig
from kvrelay.core.errors import StartupError, naming_draft
from kvrelay.workers.tensors.shard import Shard

logger = logging.getLogger(__name__)

_REFUSED = 3  # The check's exit status when it has printed a reason.


def fetch_weights(
    config: ServeConfig,
    checkpoint: Checkpoint,
    shards: list[Shard],
    draft: Checkpoint | None = None,
    *,
    checks_folders: bool = True,
) -> None:
    """`shards` are the ranks that this machine must hold. With `checks_folders`, a folder must have its weights."""
    if config.abilities.is_native and any(it and it.revision and not _has_weights(it) for it in (checkpoint, draft)):
        check_fit(config, checkpoint, shards, draft)
    if draft and (draft.revision or checks_folders):  # The smaller comes first, so that its faults show early.
        with naming_draft():
            hub.fetch_weights(draft)
    if checkpoint.revision or checks_folders:
        hub.fetch_weights(checkpoint)


def check_fit(config: ServeConfig, checkpoint: Checkpoint, shards: list[Shard], draft: Checkpoint | None) -> None:
    """In a process of its own, so that this one keeps neither torch nor a share of a GPU."""
    command = [sys.executable, "-m", "kvrelay.workers.startup.weights_fit"]
    arguments = pickle.dumps((config, checkpoint, shards, draft))
    ended = subprocess.run(command, input=arguments, capture_output=True, check=False)
    if ended.returncode == _REFUSED:
        raise StartupError(f"{ended.stdout.decode().strip()} No weights were downloaded.")
    if ended.returncode:  # Each worker checks again before it loads, and reports the failure in full.
        cause = ended.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        logger.warning("Could not work out whether %s fits before downloading it: %s", checkpoint.name, cause)


def _has_weights(checkpoint: Checkpoint) -> bool:
    with suppress(StartupError):  # A damaged index is named later, if no whole file takes its place.
        return all((checkpoint.path / file).is_file() for file in checkpoint.weight_files())
    return False
