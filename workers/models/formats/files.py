"""The tensors in a checkpoint's safetensors files, checked against the shapes that config.json implies."""

import re
from collections.abc import Collection, Iterable
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from kvrelay.core.checkpoints.checkpoint import Checkpoint
from kvrelay.core.errors import UnsupportedModelError

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
# The files are mapped anew after this much, because every page that was touched counts as this process's memory for as
# long as its mapping lasts. To do so for each tensor would be slow, as a header may list tens of thousands.
_MAPPED_BYTES = 2**25


class TensorFiles:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self._opened: dict[str, Any] = {}
        self._mapped_bytes = 0
        # As in transformers, the files decide and not the index, and a later file overrides an earlier one.
        self._files = {name: file for file in checkpoint.weight_files() for name in self._open(file).keys()}  # noqa: SIM118
        self.unread = set(self._files)
        self._stored_names: dict[str, str] = {}  # By their common form.
        for name in self._files:
            if (other := self._stored_names.setdefault(_common_form(name), name)) != name:
                raise self.refusal(f"its weights hold one tensor as both {other} and {name}")

    def find(self, *names: str) -> str | None:
        """The stored name of the first that is there."""
        return next(filter(None, (self._stored_names.get(_common_form(name)) for name in names)), None)

    def need(self, *names: str) -> str:
        if (name := self.find(*names)) is None:
            raise self.refusal(describe_missing(names[0], self._files))
        return name

    def peek(self, name: str) -> Tensor:
        """A view of the mapped file. What is kept must be copied, as it could be paged out, or change under us."""
        name = self.need(name)
        if (file := self._files[name]) not in self._opened:
            self._opened[file] = self._open(file)
        tensor: Tensor = self._opened[file].get_tensor(name)
        return tensor

    def checked(self, name: str, dtypes: Collection[torch.dtype], *shapes: tuple[int, ...]) -> Tensor:
        """A view that has one of those dtypes and one of those shapes. The tensor then counts as read."""
        self.unread.discard(name := self.need(name))
        tensor = self.peek(name)
        self._mapped_bytes += tensor.nbytes
        if self._mapped_bytes > _MAPPED_BYTES:
            self._opened, self._mapped_bytes = {}, 0
        if tensor.dtype not in dtypes:
            wanted = " or ".join(str(dtype).removeprefix("torch.") for dtype in dtypes)
            raise self.refusal(f"{name} is {str(tensor.dtype).removeprefix('torch.')}, where {wanted} is expected")
        if tensor.shape not in shapes:
            raise self.refusal(f"{name} has the shape {tuple(tensor.shape)}, and config.json implies {shapes[0]}")
        return tensor

    def refusal(self, reason: str) -> UnsupportedModelError:
        return UnsupportedModelError(self._checkpoint.name, reason)

    def _open(self, file: str) -> Any:
        try:
            return safe_open(self._checkpoint.path / file, framework="pt")
        except (OSError, SafetensorError) as error:
            reason, is_there = f"{file} cannot be read ({error})", (self._checkpoint.path / file).exists()
            raise UnsupportedModelError(self._checkpoint.name, reason, vllm_may_help=not is_there) from error


def describe_missing(name: str, stored: Iterable[str]) -> str:
    """The reason to refuse a checkpoint that lacks a tensor. It points out a stray prefix, such as `_orig_mod.`."""
    tail = "." + name.removeprefix("model.")
    similar = min((other for other in stored if other.endswith(tail)), default=None)
    return f"its weights lack {name}" + (f". They have {similar}, which would need renaming" if similar else "")


def _common_form(name: str) -> str:
    """The same for the names that transformers takes as one: with `model.` left out or added, and Mixtral's two."""
    return re.sub(r"^(model\.)+", "", name).replace(".block_sparse_moe.", ".mlp.")
