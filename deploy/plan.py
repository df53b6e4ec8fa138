"""What is settled before any actor starts, and what is known once all have."""

import secrets
from dataclasses import dataclass, field
from pathlib import Path

from kvrelay.core import hub
from kvrelay.core.checkpoint import Checkpoint
from kvrelay.core.config import ServeConfig
from kvrelay.core.ports import bind
from kvrelay.core.tokenizer import check_tokenizer
from kvrelay.core.wire import Role
from kvrelay.frontend.family import check_names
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
    family: dict[str, str | None]  # What was chosen for the model: its template, parsers and extension.


def prepare(config: ServeConfig) -> ClusterPlan:
    """Does all that can fail without a cluster, the cheapest first, and downloads the model."""
    with bind(config.host, config.port) as listener:
        config = config.model_copy(update={"port": listener.getsockname()[1]})
    check_names(config)
    real, trusted = config.engine != "sim", config.trust_remote_code
    checkpoint = hub.fetch_checkpoint(config.model, config.revision, with_code=trusted, needs_config=real)
    if real:
        check_supported(checkpoint)
    tokenizer_folder = hub.fetch_tokenizer(config.tokenizer, with_code=trusted) if config.tokenizer else checkpoint.path
    check_tokenizer(tokenizer_folder, config.tokenizer or config.model, trusted)
    if real and config.load_format != "dummy":
        hub.fetch_weights(checkpoint)
    return ClusterPlan(config, checkpoint, tokenizer_folder)
