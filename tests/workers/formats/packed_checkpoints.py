"""The checkpoints in fixtures/, as folders. `make_fixtures` says where they come from."""

import json
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch.nn.functional import pad

from kvrelay.core.checkpoints.checkpoint import Checkpoint
from kvrelay.workers.execution.inputs import Capacity
from kvrelay.workers.execution.runner import Runner
from kvrelay.workers.kernels.cpu.compiled import fastest_cpu_kernels
from kvrelay.workers.models.loader import ModelLoader
from kvrelay.workers.models.weights import StoredWeights
from kvrelay.workers.startup.warmup import made_up_sequences
from kvrelay.workers.tensors.kv_cache import allocate_pool
from kvrelay.workers.tensors.packed import unpack
from tests.support.adapters import pinned

CPU = torch.device("cpu")
_FIXTURES = Path(__file__).parent / "fixtures"
FORMATS = sorted(file.stem for file in _FIXTURES.iterdir())
HIDDEN, INNER, VOCAB = 32, 96, 12
ATTENTION, MLP = "model.layers.0.self_attn", "model.layers.0.mlp"


class Fixture:
    """A test may change `tensors` and `files` before it calls `write`."""

    def __init__(self, name):
        self.tensors = load_file(file := _FIXTURES / f"{name}.safetensors")
        self.logits = self.tensors.pop("logits")  # After each of the tokens 0, 1, 2, ...
        self.files = json.loads(safe_open(file, "pt").metadata()["files"])
        self.config = self.files["config.json"]

    def write(self, folder):
        return write_checkpoint(folder, self.files, self.tensors)

    def weights(self, folder):
        return StoredWeights(self.write(folder), CPU, torch.float32)


def write_checkpoint(folder, files, tensors=None):
    folder.mkdir(exist_ok=True)
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    if tensors:
        save_file({name: it.clone().contiguous() for name, it in tensors.items()}, folder / "model.safetensors")
    return Checkpoint.from_folder(folder)


def values(weight):
    return unpack(weight, torch.float32)


@torch.inference_mode()
def logits_of(checkpoint, kernels=None, dtype=torch.float32, adapter=None, **options):
    """After the first 9 tokens, and after each of the other 3. `adapter` is a folder."""
    model = ModelLoader(checkpoint, **options).load(CPU, dtype, kernels or fastest_cpu_kernels(dtype))
    runner = Runner(model, allocate_pool(model.layer_states, 32, 4, dtype, CPU), Capacity(1, 16, 16))
    (sequence,) = made_up_sequences([VOCAB], runner)
    sequence.tokens[:] = range(VOCAB)
    if adapter:
        model.adapters.load(0, adapter, pinned(adapter))
        sequence.adapter_slot = 0
    spans = [(0, 9), (9, 10), (10, 11), (11, 12)]
    return torch.cat([runner.forward([sequence.chunk(start, end, True)]).float() for start, end in spans])


def rounded(weight, flag):
    """What --quantization should make of it."""
    scale = weight.abs().amax(-1, keepdim=True).clamp(min=1e-20) * (1 / {"fp8": 448, "int8": 127}[flag])
    return ((weight / scale).to(torch.float8_e4m3fn).float() if flag == "fp8" else (weight / scale).round()) * scale


def block_scales(weight, rows, columns, largest):
    """For each block, and for each value."""
    height, depth = weight.shape[-2:]
    blocks = (
        pad(weight, (0, -depth % columns, 0, -height % rows)).unflatten(-1, (-1, columns)).unflatten(-3, (-1, rows))
    )
    scales = blocks.abs().amax((-3, -1)) / largest
    return scales, scales.repeat_interleave(rows, -2).repeat_interleave(columns, -1)[..., :height, :depth]


def in_fp8_blocks(weight, rows, columns):
    """Its codes, its scales, and the values that they stand for."""
    scales, by_value = block_scales(weight, rows, columns, 448)
    codes = (weight / by_value).to(torch.float8_e4m3fn)
    return codes, scales, codes.float() * by_value
