"""What is settled before any actor starts, and what is known once all have."""

import hashlib
import logging
import secrets
from contextlib import suppress
from dataclasses import dataclass, field, replace
from importlib.metadata import version
from pathlib import Path

from kvrelay.core import hub
from kvrelay.core.checkpoint import Checkpoint
from kvrelay.core.config import PLANNER_FIELDS, ServeConfig, check_planner
from kvrelay.core.errors import StartupError
from kvrelay.core.tokenizer_files import check_tokenizer
from kvrelay.core.wire import WIRE_VERSION, Role
from kvrelay.deploy.headroom import check_headroom
from kvrelay.deploy.pinned_files import PinnedFiles
from kvrelay.frontend.family import check_names
from kvrelay.workers.models.support import check_parallel, check_supported

logger = logging.getLogger(__name__)

# A running cluster can take new values of these.
_LIVE_FIELDS = {"prefill", "decode", "planner", *PLANNER_FIELDS, "placement_timeout_s"}
_SERVES_FIELDS = {"frontends", "frontend_labels", "host", "port"}


@dataclass(frozen=True, slots=True)
class ClusterPlan:
    config: ServeConfig
    checkpoint: Checkpoint
    tokenizer_folder: Path
    model_files: PinnedFiles
    tokenizer_files: PinnedFiles | None  # Of `--tokenizer`.
    template_file: PinnedFiles | None  # Of `--chat-template`.
    secret: bytes = field(default_factory=lambda: secrets.token_bytes(32), repr=False)

    @property
    def roles(self) -> list[Role]:
        prefill: list[Role] = ["prefill"] * self.config.prefill
        return prefill + ["decode"] * self.config.decode

    @property
    def is_private(self) -> bool:
        """On a Ray of its own, and so on one machine."""
        return self.config.ray_address is None

    @property
    def reads_weights(self) -> bool:
        return self.config.engine != "sim" and self.config.load_format != "dummy"

    @property
    def pinned(self) -> list[PinnedFiles]:
        return [files for files in (self.model_files, self.tokenizer_files, self.template_file) if files]

    @property
    def identity(self) -> str:
        """Equal for the plans that can take over each other's workers, if the weights are equal too."""
        return " ".join([settings_digest(self.config), self.checkpoint.revision, *(it.digest for it in self.pinned)])

    def changed_files(self) -> list[Path]:
        return [file for pinned in self.pinned for file in pinned.changed()]

    def shipping(self) -> "ClusterPlan":
        """For a made-up model, which no node has."""
        return replace(self, model_files=PinnedFiles.shipping(self.model_files.folder, self.model_files.digests))

    def fetch_files(self, *, with_weights: bool) -> "ClusterPlan":
        """With the originals on the machine that this runs on, which downloads the same commit if it must."""
        config, checkpoint, tokenizer = self.config, self.checkpoint, self.tokenizer_files
        if self.is_private:
            return self
        if checkpoint.revision:
            checkpoint = hub.fetch_checkpoint(
                checkpoint.name, checkpoint.revision, with_code=config.trust_remote_code, needs_config=False
            )
            if with_weights and self.reads_weights:
                hub.fetch_weights(checkpoint)
        if tokenizer and config.tokenizer and (commit := hub.commit_of(config.tokenizer, tokenizer.folder)):
            folder = hub.fetch_tokenizer(config.tokenizer, commit, with_code=config.trust_remote_code)
            tokenizer = replace(tokenizer, folder=folder)
        return replace(self, model_files=replace(self.model_files, folder=checkpoint.path), tokenizer_files=tokenizer)

    def copy_files(self, scratch: Path, node: str, *, with_weights: bool) -> "ClusterPlan":
        """With every path leading into the node's copies, where links stand for the weights."""
        config, origin = self.config, self.model_files.folder
        copy = self.model_files.copy_to(scratch, node)
        checkpoint = Checkpoint.from_folder(copy, self.checkpoint.name, self.checkpoint.revision, needs_config=False)
        if with_weights and self.reads_weights:
            # A folder's choice of files was pinned with its index. A commit's shows only once they are downloaded.
            for name in (replace(checkpoint, path=origin) if checkpoint.revision else checkpoint).weight_files():
                (copy / name).parent.mkdir(parents=True, exist_ok=True)
                with suppress(FileExistsError):
                    (copy / name).symlink_to(origin / name)
        tokenizer_folder = self.tokenizer_files.copy_to(scratch, node) if self.tokenizer_files else copy
        if template := self.template_file:
            file = template.copy_to(scratch, node).joinpath(*template.digests)
            config = config.model_copy(update={"chat_template": str(file)})
        elif _template_path(config):
            raise StartupError(f"--chat-template {config.chat_template} must be on the node that starts the cluster.")
        return replace(self, config=config, checkpoint=checkpoint, tokenizer_folder=tokenizer_folder)


@dataclass(frozen=True, slots=True)
class ClusterSummary:
    device: str
    dtype: str
    transport: str | None
    kv_blocks: int  # In the smallest pool.
    max_model_len: int
    family: dict[str, str | None]  # What was chosen for the model: its template, parsers and extension.
    prefill: int = 0
    decode: int = 0
    gb_per_s: float | None = None  # Of the slowest link.
    warning: str | None = None


def settings_digest(config: ServeConfig) -> str:
    settings = config.model_dump_json(exclude=_LIVE_FIELDS | (_SERVES_FIELDS if config.uses_serve else set()))
    return hashlib.sha256(f"{version('kvrelay')} {WIRE_VERSION} {settings}".encode()).hexdigest()


def prepare(config: ServeConfig) -> ClusterPlan:
    """Does all that can fail without a cluster, the cheapest first. On one machine, it downloads the model."""
    check_planner(config)
    if config.ray_address is None:
        check_headroom(config)
    check_names(config)
    real, trusted = config.engine != "sim", config.trust_remote_code
    checkpoint = hub.fetch_checkpoint(config.model, config.revision, with_code=trusted, needs_config=real)
    if real:
        check_supported(checkpoint)
        check_parallel(checkpoint, config)
    for warning in checkpoint.warnings():
        logger.warning("%s", warning)
    tokenizer_folder = hub.fetch_tokenizer(config.tokenizer, with_code=trusted) if config.tokenizer else checkpoint.path
    check_tokenizer(tokenizer_folder, config.tokenizer or config.model, trusted)

    def pin(folder: Path, name: str, *more: str) -> PinnedFiles:
        is_from_hub = hub.commit_of(name, folder) is not None
        names = hub.small_files(folder, with_code=trusted, is_from_hub=is_from_hub)
        return PinnedFiles.of(folder, {*names, *more}, link_rest=trusted and not is_from_hub)

    plan = ClusterPlan(
        config,
        checkpoint,
        tokenizer_folder,
        pin(checkpoint.path, config.model, *hub.model_files(checkpoint)),
        pin(tokenizer_folder, config.tokenizer) if config.tokenizer else None,
        PinnedFiles.shipping(file.parent, [file.name]) if (file := _template_path(config)) else None,
    )
    if plan.is_private and plan.reads_weights:
        hub.fetch_weights(checkpoint)
    return plan


def _template_path(config: ServeConfig) -> Path | None:
    """None unless `--chat-template` names a file. It may also be Jinja text, or a template's name."""
    with suppress(OSError, RuntimeError):  # Too long a name, or an unknown user's home.
        if (flag := config.chat_template) and flag != "none" and (path := Path(flag).expanduser()).is_file():
            return path.absolute()
    return None
