"""The launch config, which is settled before any actor starts, and the summary of a cluster that has started."""

import logging
import secrets
import socket
from collections.abc import Container, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from kvrelay.core.checkpoints import hub
from kvrelay.core.checkpoints.checkpoint import Checkpoint
from kvrelay.core.config import ServeConfig
from kvrelay.core.config_checks import check_adapters, check_images, check_planner, check_speculation, check_tiers
from kvrelay.core.errors import StartupError, naming_draft
from kvrelay.core.protocol.membership import Role, Speculation
from kvrelay.core.protocol.wire import Adapter
from kvrelay.core.tokenization.files import check_tokenizer
from kvrelay.deploy.launch.draft_tokenizer import check_same_tokens
from kvrelay.deploy.launch.pinned_adapters import PinnedAdapter, pin_adapters
from kvrelay.deploy.launch.pinned_checkpoint import PinnedCheckpoint, pin_folder
from kvrelay.deploy.launch.pinned_files import PinnedFiles
from kvrelay.deploy.launch.ram_check import check_headroom
from kvrelay.deploy.launch.setting_scopes import worker_settings
from kvrelay.deploy.launch.trace_variables import trace_variables
from kvrelay.deploy.launch.weights_download import fetch_weights
from kvrelay.frontend.families.selection import check_names
from kvrelay.workers.models.adapters.refusals import check_takes_adapters
from kvrelay.workers.models.refusals import check_draft, check_dtype, check_parallel, check_supported
from kvrelay.workers.tensors.shard import WHOLE, Shard

logger = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class LaunchConfig:
    config: ServeConfig
    checkpoint: Checkpoint
    tokenizer_folder: Path
    model_files: PinnedFiles
    tokenizer_files: PinnedFiles | None  # Of `--tokenizer`.
    template_file: PinnedFiles | None  # Of `--chat-template`.
    # The command's OTEL_ variables, as an existing Ray gives its actors only those of their nodes.
    trace_variables: dict[str, str] = field(default_factory=dict, repr=False)
    draft: PinnedCheckpoint | None = None  # Of `--speculative-model`. Only the workers' nodes need it.
    pinned_adapters: tuple[PinnedAdapter, ...] = ()
    lora_room: tuple[int, int] | None = None  # The workers' slots for adapters and their rank, if they have any.
    # The machine that made a change had only one of the two tokenizers, so it is left to the workers to compare them.
    is_draft_unchecked: bool = field(default=False, compare=False)
    secret: bytes = field(default_factory=lambda: secrets.token_bytes(32), repr=False, compare=False)
    host: str = field(default_factory=socket.gethostname, compare=False)  # The machine whose paths it has.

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
        return self.config.abilities.loads_model and self.config.load_format != "dummy"

    @property
    def pinned(self) -> list[PinnedFiles]:
        draft = self.draft.files if self.draft else None
        return [files for files in (self.model_files, self.tokenizer_files, self.template_file, draft) if files]

    @property
    def model(self) -> PinnedCheckpoint:
        return PinnedCheckpoint(self.checkpoint, self.model_files)

    @property
    def draft_checkpoint(self) -> Checkpoint | None:
        return self.draft.checkpoint if self.draft else None

    @property
    def adapters(self) -> list[Adapter]:
        return [it.adapter for it in self.pinned_adapters]

    @property
    def worker_config(self) -> ServeConfig:
        """With the slots and the rank that the defaults came to."""
        if self.lora_room is None:
            return self.config
        return self.config.model_copy(update=dict(zip(("max_loras", "max_lora_rank"), self.lora_room, strict=True)))

    @property
    def identity(self) -> str:
        """Equal for launch configs that can take over each other's workers, if the weights are equal too."""
        tokenizer = self.tokenizer_files.digest if self.tokenizer_files else ""
        return f"{worker_settings(self.worker_config)} {self.model_identity} {tokenizer} {self.draft_identity}"

    @property
    def model_identity(self) -> str:
        return self.model.identity

    @property
    def draft_identity(self) -> str:
        return self.draft.identity if self.draft else ""

    def check_draft_tokenizer(self) -> None:
        if draft := self.draft_checkpoint:
            trusted, is_dummy = self.config.trust_remote_code, not self.reads_weights
            check_same_tokens(
                self.tokenizer_folder, draft.path, draft.name, trust_remote_code=trusted, is_dummy=is_dummy
            )

    def changed_files(self) -> list[Path]:
        return [file for pinned in self.pinned for file in pinned.changed()]

    def shipping(self) -> "LaunchConfig":
        """A copy that carries the model's files, for a made-up model that no node has."""
        return replace(self, model_files=PinnedFiles.shipping(self.model_files.folder, self.model_files.digests))

    def fetch_files(self, *, with_weights: bool, shard: Shard = WHOLE) -> "LaunchConfig":
        """With the originals on the machine that this runs on, which downloads the same commit if it must."""
        config, tokenizer, draft = self.config, self.tokenizer_files, self.draft
        if self.is_private:
            return self
        model = self.model.fetched(config)
        if draft and with_weights:
            with naming_draft():
                draft = draft.fetched(config)
        if with_weights and self.reads_weights:
            fetch_weights(config, model.checkpoint, [shard], draft.checkpoint if draft else None, checks_folders=False)
        if tokenizer and config.tokenizer and (commit := hub.commit_of(config.tokenizer, tokenizer.folder)):
            folder = hub.fetch_tokenizer(config.tokenizer, commit, with_code=config.trust_remote_code)
            tokenizer = replace(tokenizer, folder=folder)
        return replace(self, model_files=model.files, tokenizer_files=tokenizer, draft=draft)

    def copy_files(self, scratch: Path, node: str, *, with_weights: bool) -> "LaunchConfig":
        """With every path leading into the node's copies, where links stand for the weights."""
        config, draft = self.config, self.draft
        checkpoint = self.model.copied(scratch, node, with_weights=with_weights and self.reads_weights).checkpoint
        if draft and with_weights:
            with naming_draft():
                draft = draft.copied(scratch, node, with_weights=self.reads_weights)
        tokenizer_folder = self.tokenizer_files.copy_to(scratch, node) if self.tokenizer_files else checkpoint.path
        if template := self.template_file:
            file = template.copy_to(scratch, node).joinpath(*template.digests)
            config = config.model_copy(update={"chat_template": str(file)})
        elif _template_path(config):
            raise StartupError(f"--chat-template {config.chat_template} must be on the node that starts the cluster.")
        return replace(self, config=config, checkpoint=checkpoint, tokenizer_folder=tokenizer_folder, draft=draft)


@dataclass(frozen=True, slots=True)
class ClusterSummary:
    config: ServeConfig  # An adopted cluster's may have been changed since it started.
    device: str
    dtype: str
    transport: str | None
    kv_blocks: int  # In the smallest pool.
    block_size: int
    max_model_len: int
    family: dict[str, str | None]  # What was chosen for the model: its template, parsers and extension.
    prefill: int = 0
    decode: int = 0
    gb_per_s: float | None = None  # Of the slowest link.
    warning: str | None = None
    speculation: Speculation = "off"  # These two are as in `Limits`.
    speculation_obstacle: str = ""
    lora_room: tuple[int, int] | None = None  # As in `LaunchConfig`.
    takes_images: bool = False  # These two are as in `Limits`.
    image_obstacle: str = ""


def prepare(config: ServeConfig, running: Sequence[LaunchConfig] = (), named: Container[str] = ()) -> LaunchConfig:
    """Does all that can fail without a cluster, the cheapest first. On one machine, it downloads the model.

    For a change, it keeps a `running` launch config's files where their settings are the same. Only a folder or a file
    whose setting is `named` is read again. A hub's commit stays, or each change would bring the newest weights.
    """
    check_planner(config)
    check_tiers(config)
    check_speculation(config)
    given = named if running else config.model_fields_set
    check_adapters(config, given)
    check_images(config, given)
    if config.ray_address is None and not running:
        check_headroom(config)
    check_names(config)
    variables = trace_variables(config, running[0].trace_variables if running else None, named)

    def kept(*fields: str) -> LaunchConfig | None:
        return next((it for it in running if all(getattr(config, f) == getattr(it.config, f) for f in fields)), None)

    model = _pin_model(config, kept("model", "revision"), "model" in named)
    checkpoint, model_files = model.checkpoint, model.files
    check_dtype(checkpoint, config)
    check_parallel(checkpoint, config)
    check_takes_adapters(checkpoint, config)
    tokenizer_files = _pin_tokenizer(config, kept("tokenizer"), "tokenizer" in named) if config.tokenizer else None
    tokenizer_folder = (tokenizer_files or model_files).folder
    if not running:  # In a change the frontends check the tokenizer, as this machine may not have it.
        check_tokenizer(tokenizer_folder, config.tokenizer or config.model, config.trust_remote_code)
    if "chat_template" not in named and (same := kept("chat_template")):
        template = same.template_file
    else:
        template = PinnedFiles.shipping(file.parent, [file.name]) if (file := _template_path(config)) else None
    launch = LaunchConfig(config, checkpoint, tokenizer_folder, model_files, tokenizer_files, template, variables)
    if config.speculative_model:
        draft = _pin_draft(config, config.speculative_model, kept("speculative_model"), "speculative_model" in named)
        is_elsewhere = bool(running and (draft.files.changed() or (tokenizer_files or model_files).changed()))
        launch = replace(launch, draft=draft, is_draft_unchecked=is_elsewhere)
        if not is_elsewhere:
            launch.check_draft_tokenizer()
    launch = _with_room(_with_adapters(launch, running, "lora_modules" in named), running)
    if launch.is_private and launch.reads_weights and all(it.identity != launch.identity for it in running):
        sizes = [config.devices_of(role) for role in launch.roles]
        sizes = [max(sizes)] if running else sizes  # A change replaces workers, which have taken their room already.
        shards = [Shard(rank, size) for size in sizes for rank in range(size)]
        fetch_weights(launch.worker_config, checkpoint, shards, launch.draft_checkpoint)
    return launch


def _with_adapters(launch: LaunchConfig, running: Sequence[LaunchConfig], is_named: bool) -> LaunchConfig:
    def checked_against(it: LaunchConfig) -> tuple[str, str]:
        return it.model_identity, it.config.engine

    kept = [adapter for it in running for adapter in it.pinned_adapters]
    rechecks = any(checked_against(it) != checked_against(launch) for it in running)
    pinned = pin_adapters(launch.config, launch.checkpoint, kept, rereads=is_named, rechecks=rechecks)
    return replace(launch, pinned_adapters=pinned)


def _with_room(launch: LaunchConfig, running: Sequence[LaunchConfig]) -> LaunchConfig:
    """No worker is replaced only because a default now comes to less."""
    config = launch.config
    rank = config.max_lora_rank or max([config.lora_rank, *(it.rank for it in launch.pinned_adapters)])
    for other in running:
        if (room := other.lora_room) is None:
            continue
        has_slots = config.max_loras == other.config.max_loras or config.lora_slots == room[0]
        has_rank = rank <= room[1] if config.max_lora_rank == other.config.max_lora_rank else rank == room[1]
        if has_slots and has_rank and (same := replace(launch, lora_room=room)).identity == other.identity:
            return same
    return replace(launch, lora_room=(config.lora_slots, rank) if config.lora_slots else None)


def _pin_model(config: ServeConfig, running: LaunchConfig | None, is_named: bool) -> PinnedCheckpoint:
    if running and (running.checkpoint.revision or not is_named):
        model = running.model.kept(config, running.config)
        if model.checkpoint is running.checkpoint:
            return model
    else:
        model = PinnedCheckpoint.of(config, config.model, config.revision)
    if config.abilities.is_native:
        check_supported(model.checkpoint, config.trust_remote_code, config.quantization)
    for warning in model.checkpoint.warnings():
        logger.warning("%s", warning)
    return model


def _pin_draft(config: ServeConfig, name: str, running: LaunchConfig | None, is_named: bool) -> PinnedCheckpoint:
    with naming_draft():
        if running and running.draft and (running.draft.checkpoint.revision or not is_named):
            draft = running.draft.kept(config, running.config)
        else:
            draft = PinnedCheckpoint.of(config, name, None)
        if config.abilities.is_native:
            check_draft(draft.checkpoint, config)
    return draft


def _pin_tokenizer(config: ServeConfig, running: LaunchConfig | None, is_named: bool) -> PinnedFiles:
    name, files = config.tokenizer or "", running.tokenizer_files if running else None
    commit = hub.commit_of(name, files.folder) if files else None
    if running and files and (commit or not is_named):
        if running.config.trust_remote_code == config.trust_remote_code:
            return files
        name = name if commit else str(files.folder)
    return pin_folder(config, hub.fetch_tokenizer(name, commit, with_code=config.trust_remote_code), name)


def _template_path(config: ServeConfig) -> Path | None:
    """None unless `--chat-template` names a file. It may also be Jinja text, or a template's name."""
    with suppress(OSError, RuntimeError):  # Too long a name, or an unknown user's home.
        if (flag := config.chat_template) and flag != "none" and (path := Path(flag).expanduser()).is_file():
            return path.absolute()
    return None
