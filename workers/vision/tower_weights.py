"""Gives a tower its weights, and reads no others."""

import re

import torch

from kvrelay.core.checkpoints.checkpoint import Checkpoint
from kvrelay.workers.models.formats.files import FLOATS, TensorFiles
from kvrelay.workers.models.formats.readers import spellings
from kvrelay.workers.models.weights import RandomWeights
from kvrelay.workers.vision.towers import Tower

# SigLIP's pooling head, buffers that older versions of transformers saved, and scales for an FP8 cache.
_SPARE = re.compile(r"\.head\.|\.(position_ids|inv_freq|(q|k|v|kv|prob)_scale)$")


def load_weights(tower: Tower, checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype, dummy: bool) -> None:
    """Raises UnsupportedModelError unless the checkpoint has exactly this tower, in plain weights."""
    shapes = {name: tuple(tensor.shape) for name, tensor in tower.state_dict().items()}
    if dummy:
        random = RandomWeights(checkpoint, device, dtype)
        tensors = {name: random.get(name, *shape) for name, shape in shapes.items()}
    else:
        files = TensorFiles(checkpoint)
        stored = {name: _stored_name(files, name) for name in shapes}  # All are found before any takes memory.
        _check_nothing_is_left(files, tower, set(stored.values()))
        tensors = {
            name: files.checked(stored[name], FLOATS, shape).to(device, dtype, copy=True)
            for name, shape in shapes.items()
        }
    tower.requires_grad_(False).load_state_dict(tensors, assign=True)
    tower.to(device).eval()  # The buffers that no checkpoint holds, such as RoPE's, keep their dtype.


def _stored_name(files: TensorFiles, name: str) -> str:
    # Gemma 3 was published when transformers had one more level inside SigLIP.
    inner = re.sub(r"^vision_tower\.(vision_model\.)?", "", name)
    forms = [name] if inner == name else [f"vision_tower.vision_model.{inner}", f"vision_tower.{inner}"]
    if (stored := files.find(*(it for form in forms for it in spellings(form)))) is None:
        raise files.refusal(f"its weights lack the vision tower's {name}")
    if not stored.endswith(inner) or files.peek(stored).dtype not in FLOATS:
        raise files.refusal(f"its vision tower is quantised ({stored}), and only a plain one is supported")
    return stored


def _check_nothing_is_left(files: TensorFiles, tower: Tower, wanted: set[str]) -> None:
    modules = "|".join(name for name, _ in tower.named_children())
    own = re.compile(rf"(model\.)*({modules})\.")
    if left := sorted(name for name in files.unread - wanted if own.match(name) and not _SPARE.search(name)):
        raise files.refusal(f"its vision tower has {left[0]}, which its config.json has no place for")
