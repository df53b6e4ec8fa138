"""A checkpoint's folder for the real loader, in which only the reader of safetensors files is a stand-in."""

import json
import math
import mmap
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import torch
from torch import Tensor

from kvrelay.benchmarks.harness.published.catalogue import Files, Header
from kvrelay.core.checkpoints.checkpoint import QUANT_CONFIG, Checkpoint

_DTYPES = {
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F32": torch.float32,
    "F8_E4M3": torch.float8_e4m3fn,
    "I32": torch.int32,
    "U8": torch.uint8,
}
_SYMMETRIC_GPTQ_ZEROS = 0x77777777


class _Safetensors:
    """Its tensors are on the host, as a file's are. They are pages of zeros, which take no memory."""

    def __init__(self, files: Files) -> None:
        self._headers = files.tensors or {}
        self._quantization = files.config.get("quantization_config", {})
        self._zeros: dict[Header, Tensor] = {}

    def keys(self) -> Iterable[str]:
        return self._headers

    def get_tensor(self, name: str) -> Tensor:
        """The few whose values the loader checks have those of a sound checkpoint."""
        header = self._headers[name]
        dtype, shape = _DTYPES[header.dtype], header.shape
        if not shape:
            return torch.ones((), dtype=dtype)
        if name.endswith(".g_idx"):
            return torch.arange(shape[0], dtype=dtype) // int(self._quantization["group_size"])
        if name.endswith(".qzeros"):
            return torch.full(shape, _SYMMETRIC_GPTQ_ZEROS, dtype=dtype)
        if header not in self._zeros:
            pages = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, flags=mmap.MAP_PRIVATE)
            self._zeros[header] = torch.frombuffer(pages, dtype=dtype).view(shape)
        return self._zeros[header]


@contextmanager
def checkpoint_of(files: Files) -> Iterator[Checkpoint]:
    reader = _Safetensors(files)
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch("kvrelay.workers.models.formats.files.safe_open", lambda *args, **kwargs: reader),
    ):
        Path(folder, "config.json").write_text(json.dumps(files.config))
        if files.hf_quant_config:
            Path(folder, QUANT_CONFIG).write_text(json.dumps(files.hf_quant_config))
        for name, content in files.processor.items():
            Path(folder, name).write_text(json.dumps(content))
        yield Checkpoint.from_folder(Path(folder), "the checkpoint")
