"""What is settled before any actor starts, and what is known once all have."""

import hashlib
import secrets
from dataclasses import dataclass, field, replace
from importlib.metadata import version
from pathlib import Path

from kvrelay.core import hub
from kvrelay.core.checkpoint import Checkpoint
from kvrelay.core.config import PLANNER_FIELDS, ServeConfig, check_planner
from kvrelay.core.errors import StartupError
from kvrelay.core.tokenizer import check_tokenizer
from kvrelay.core.wire import WIRE_VERSION, Role
from kvrelay.frontend.family import check_names
from kvrelay.workers.models.support import check_parallel, check_supported

# A running cluster can take new values of these.
_LIVE_FIELDS = {"prefill", "decode", "planner", *PLANNER_FIELDS, "placement_timeout_s"}
_SERVES_FIELDS = {"frontends", "frontend_labels", "host", "port"}


@dataclass(frozen=True, slots=True)
class ClusterPlan:
    config: ServeConfig
    checkpoint: Checkpoint
    tokenizer_folder: Path
    secret: bytes = field(default_factory=lambda: secrets.token_bytes(32), repr=False)
    shipped: dict[str, bytes] = field(default_factory=dict, repr=False)  # A made-up model's files, which no node has.

    @property
    def roles(self) -> list[Role]:
        prefill: list[Role] = ["prefill"] * self.config.prefill
        return prefill + ["decode"] * self.config.decode

    @property
    def is_private(self) -> bool:
        """On a Ray of its own, and so on one machine."""
        return self.config.ray_address is None

    @property
    def identity(self) -> str:
        """Equal for the plans that can take over each other's workers."""
        return f"{settings_digest(self.config)} {self.checkpoint.revision} {self.tokenizer_folder.name}"

    def on_node(self, node: str, scratch: Path, *, with_weights: bool) -> "ClusterPlan":
        """With the paths of the machine that this runs on, which downloads the same commit if it must."""
        if self.is_private:
            return self
        config, checkpoint, trusted = self.config, self.checkpoint, self.config.trust_remote_code
        if self.shipped:
            folder = scratch / secrets.token_hex(8)
            folder.mkdir()
            for name, content in self.shipped.items():
                (folder / name).write_bytes(content)
            return replace(self, checkpoint=replace(checkpoint, path=folder), tokenizer_folder=folder)
        if checkpoint.revision:
            checkpoint = hub.fetch_checkpoint(
                checkpoint.name, checkpoint.revision, with_code=trusted, needs_config=False
            )
        tokenizer = self.tokenizer_folder if config.tokenizer else checkpoint.path
        if config.tokenizer and (commit := hub.commit_of(config.tokenizer, tokenizer)):
            tokenizer = hub.fetch_tokenizer(config.tokenizer, commit, with_code=trusted)
        for folder in checkpoint.path, tokenizer:
            if not folder.is_dir():
                raise StartupError(f"The node {node} has no folder {folder}. Put it on every node, or use a hub name.")
        if with_weights and _reads_weights(config):
            hub.fetch_weights(checkpoint)
        return replace(self, checkpoint=checkpoint, tokenizer_folder=tokenizer)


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
    private = config.ray_address is None
    check_names(config)
    real, trusted = config.engine != "sim", config.trust_remote_code
    checkpoint = hub.fetch_checkpoint(config.model, config.revision, with_code=trusted, needs_config=real)
    if real:
        check_supported(checkpoint)
        check_parallel(checkpoint, config)
    tokenizer_folder = hub.fetch_tokenizer(config.tokenizer, with_code=trusted) if config.tokenizer else checkpoint.path
    check_tokenizer(tokenizer_folder, config.tokenizer or config.model, trusted)
    if private and _reads_weights(config):
        hub.fetch_weights(checkpoint)
    return ClusterPlan(config, checkpoint, tokenizer_folder)


def _reads_weights(config: ServeConfig) -> bool:
    return config.engine != "sim" and config.load_format != "dummy"
