"""Refuses adapters for a model that has no native layers to put them in. It needs no torch."""

from kvrelay.core.checkpoints.checkpoint import Checkpoint
from kvrelay.core.config import ServeConfig
from kvrelay.core.errors import UnsupportedModelError
from kvrelay.workers.models.architectures import fallback_cause


def check_takes_adapters(checkpoint: Checkpoint, config: ServeConfig) -> None:
    needs_slots = config.abilities.is_native and config.lora_slots
    if needs_slots and (cause := fallback_cause(checkpoint, config.trust_remote_code)):
        raise adapters_refusal(checkpoint, cause)


def adapters_refusal(checkpoint: Checkpoint, cause: str) -> UnsupportedModelError:
    reason = f"it has {cause}, so it runs through transformers' model code, which takes no adapters"
    return UnsupportedModelError(f"{checkpoint.name} with --lora-modules or --max-loras", reason)
