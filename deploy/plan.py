"""What is settled before any actor starts, and what is known once all have."""

import secrets
from dataclasses import dataclass, field
from pathlib import Path

from kvrelay.core import hub
from kvrelay.core.checkpoint import Checkpoint
from kvrelay.core.config import ServeConfig
from kvrelay.core.errors import StartupError
from kvrelay.core.ports import bind
from kvrelay.core.wire import Role
from kvrelay.workers.models.support import check_supported


@dataclass(frozen=True, slots=True)
class ClusterPlan:
    config: ServeConfig
    checkpoint: Checkpoint
    tokenizer_folder: Path
    secret: bytes = field(default_factory=lambda: secrets.token_bytes(32), repr=False)

    @property
    def roles(self) -> list[Role]:
        prefill: list[Role] = ["prefill"] * self.config.prefill
        return prefill + ["decode"] * self.config.decode


@dataclass(frozen=True, slots=True)
class ClusterSummary:
    device: str
    dtype: str
    transport: str | None
    kv_blocks: int  # In the smallest pool.
    max_model_len: int
    has_chat_template: bool


def prepare(config: ServeConfig) -> ClusterPlan:
    """Does all that can fail without a cluster, the cheapest first, and downloads the model."""
    with bind(config.host, config.port) as listener:
        config = config.model_copy(update={"port": listener.getsockname()[1]})
    checkpoint = hub.fetch_checkpoint(config.model, config.revision, with_code=config.trust_remote_code)
    check_supported(checkpoint)
    tokenizer_folder = hub.fetch_tokenizer(config.tokenizer) if config.tokenizer else checkpoint.path
    if not (tokenizer_folder / "tokenizer.json").is_file():
        raise StartupError(
            f"{config.tokenizer or config.model} has no tokenizer.json. Name a model that has one with --tokenizer."
        )
    if config.load_format != "dummy":
        hub.fetch_weights(checkpoint)
    return ClusterPlan(config, checkpoint, tokenizer_folder)
