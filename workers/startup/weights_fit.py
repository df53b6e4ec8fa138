"""Whether a model's weights fit the devices, from its config alone.

As a program, it reads the arguments of `check_ahead` from its input, pickled, and prints why the model cannot start.
"""

import pickle
import sys

import torch

from kvrelay.core.checkpoints.checkpoint import Checkpoint
from kvrelay.core.config import ServeConfig
from kvrelay.core.errors import StartupError
from kvrelay.core.process.ram import free_ram, gib
from kvrelay.workers.models.loader import ModelLoader
from kvrelay.workers.startup.device import choose_device
from kvrelay.workers.startup.speculation import DraftLoader
from kvrelay.workers.tensors.shard import Shard


def dtype_name(config: ServeConfig, device: torch.device) -> str:
    return config.dtype if config.dtype != "auto" else "bfloat16" if device.type == "cuda" else "float32"


def too_large(config: ServeConfig, device: torch.device, needed: int, holders: str, room: str) -> StartupError:
    split = "a larger --tensor-parallel-size, " if device.type == "cuda" else ""
    weights = "the weights, with those of --speculative-model," if config.speculative_model else "the weights"
    return StartupError(
        f"Too little memory on {device}: {weights} take {gib(needed)} in {dtype_name(config, device)} for "
        f"{holders}, and {room}. Try {split}fewer workers (--prefill 0), a 16-bit --dtype, quantised weights, "
        "or a smaller model. --engine vllm also has pipeline and expert parallelism."
    )


def check_ahead(
    config: ServeConfig, checkpoint: Checkpoint, shards: list[Shard], draft: Checkpoint | None = None
) -> None:
    """For ranks that will all be on this machine. It refuses only what cannot fit however they are placed."""
    device = choose_device(config.device)
    dtype, trusted = getattr(torch, dtype_name(config, device)), config.trust_remote_code
    formats = config.quantization, (config.lora_slots, config.lora_rank)
    by_shard = {it: ModelLoader(checkpoint, True, trusted, it, *formats).weight_bytes(dtype) for it in set(shards)}
    draft_bytes = DraftLoader(config, draft).weight_bytes(dtype) if draft else 0
    needs = [by_shard[shard] + (draft_bytes if shard.rank == 0 else 0) for shard in shards]
    if device.type == "cuda":
        cards = [torch.cuda.get_device_properties(it).total_memory for it in range(torch.cuda.device_count())]
        if max(needs) > max(cards):
            raise too_large(config, device, max(needs), "one rank", f"a GPU has {gib(max(cards))}")
        room, words = sum(cards), f"the {len(cards)} GPU(s) have {gib(sum(cards))}"
    else:
        words = f"{gib(room := free_ram())} is free"
    if sum(needs) > room:
        raise too_large(config, device, sum(needs), f"{len(needs)} rank(s) together", words)


if __name__ == "__main__":
    try:
        check_ahead(*pickle.load(sys.stdin.buffer))
    except StartupError as error:
        print(error)
        sys.exit(3)
