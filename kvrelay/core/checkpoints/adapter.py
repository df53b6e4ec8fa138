"""A LoRA adapter's files, as PEFT writes them, and whether they fit a base model. It needs no torch."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import xxhash

from kvrelay.core.checkpoints.adapter_config import MERGE_ADVICE, AdapterConfig, adapter_refusal
from kvrelay.core.checkpoints.checkpoint import ADAPTER_CONFIG, Checkpoint, read_json
from kvrelay.core.checkpoints.projections import Shape, has_experts, projection_shape, short_name, split_layer
from kvrelay.core.checkpoints.tensor_header import FLOAT_BYTES, ReadBytes, StoredTensor, is_finite, read_header
from kvrelay.core.config import MAX_LORA_RANK, ServeConfig
from kvrelay.core.errors import StartupError

ADAPTER_WEIGHTS = "adapter_model.safetensors"
PICKLED_WEIGHTS = "adapter_model.bin"
ADAPTER_FILES = (ADAPTER_CONFIG, ADAPTER_WEIGHTS)

_PIECE_BYTES = 2**20
_FACTOR = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])\.weight")
_VOCABULARY = re.compile(r"(^|\.)(lm_head|embed_tokens|embeddings)(\.|$)")
_TOWER = re.compile(r"vision|visual|audio|projector|connector")
# Modules that take no adapter in the native engine, and what to call them.
_UNADAPTED = (
    (_TOWER, "a vision or audio tower"),
    (_VOCABULARY, "the embeddings or the head"),
    (re.compile(r"\.experts\b"), "routed experts"),
    (re.compile(r"\.(gate|router)(\.|$)"), "a router"),
    (re.compile(r"\.kv_b_proj$"), "a matrix that latent attention absorbs"),
)


class _Ranked(Protocol):
    @property
    def name(self) -> str: ...
    @property
    def rank(self) -> int: ...


class LoraModule(NamedTuple):
    """It adds `scale * x @ a.T @ b.T` to one linear layer's output."""

    name: str  # In the model that it was trained on.
    a: StoredTensor  # [rank, inputs]
    b: StoredTensor  # [outputs, rank]
    scale: float
    is_untrained: bool  # Its B is still zero, as in a layer that the model never runs. It needs no place.

    @property
    def rank(self) -> int:
        return self.a.shape[0]

    @property
    def shape(self) -> tuple[int, int]:
        """The base weight's."""
        return self.b.shape[0], self.a.shape[1]


@dataclass(frozen=True, slots=True)
class AdapterFiles:
    name: str
    folder: Path
    config: AdapterConfig
    modules: dict[str, LoraModule]  # By short name.
    names: tuple[str, ...] = ADAPTER_FILES

    @property
    def rank(self) -> int:
        """The highest."""
        return max(module.rank for module in self.modules.values())

    def digest(self, weights: memoryview | None = None) -> str:
        """Of the scales, which are all that the config adds, and of the weights' file, or of `weights` in its place."""
        scales = sorted((name, module.scale) for name, module in self.modules.items())
        digest = xxhash.xxh3_128(json.dumps(scales).encode())
        with _reading(self.folder, self.name, weights) as (read, size):
            for start in range(0, size, _PIECE_BYTES):
                digest.update(read(start, _PIECE_BYTES))
        return digest.hexdigest()


def read_adapter(folder: Path, name: str, weights: memoryview | None = None) -> AdapterFiles:
    """Refuses what no engine serves. `weights` is the content of the weights' file, if that has been read."""
    config = AdapterConfig.parse(_read_settings(folder, name), name)
    with _reading(folder, name, weights) as (read, size):
        return AdapterFiles(name, folder, config, _read_modules(read, size, config, name))


def check_adapter(files: AdapterFiles, checkpoint: Checkpoint, config: ServeConfig) -> None:
    """It reads no weights. Less is refused for vLLM, which has more families and adapts more kinds of layer."""
    base, is_native = checkpoint.text_config, config.abilities.is_native
    layers = base.get("num_hidden_layers")
    for name, module in files.modules.items():
        layer, shape = split_layer(name)[0], projection_shape(base, name)
        if layer is not None and isinstance(layers, int) and layer >= layers:
            reason = f"it has weights for {module.name}, and {checkpoint.name} has only {layers} layers"
            raise _other_base(files, reason)
        if shape is None and not module.is_untrained and (is_native or _TOWER.search(name)):
            raise unused_module(files, module, checkpoint.name)
        if shape is not None:
            check_shape(files, module, shape if is_native else _hidden_side(shape, name), checkpoint.name)
    if is_native and isinstance(layers, int) and (missing := _first_missing(files, base, layers)):
        reason = f"its {ADAPTER_CONFIG} targets {missing} of {checkpoint.name}, and its weights end before that layer"
        raise _other_base(files, reason)


def check_rank(adapter: _Ranked, most: int) -> None:
    if adapter.rank > most:
        reason = f"its rank is {adapter.rank}, and the workers' slots hold at most {most}"
        advice = MERGE_ADVICE if adapter.rank > MAX_LORA_RANK else f"Give --max-lora-rank {adapter.rank}."
        raise adapter_refusal(adapter.name, reason, advice)


def check_values(files: AdapterFiles) -> None:
    with _reading(files.folder, files.name) as (read, _):
        for module in files.modules.values():
            if not (is_finite(module.a, read) and is_finite(module.b, read)):
                reason = f"its {module.name} has values that are NaN or infinite"
                raise adapter_refusal(files.name, reason, "Its training may have diverged, so try an earlier step.")


def check_shape(files: AdapterFiles, module: LoraModule, shape: Shape, model: str) -> None:
    for axis, own, wanted in zip(("outputs", "inputs"), module.shape, shape, strict=True):
        if wanted not in (None, own):
            raise _other_base(files, f"its {module.name} has {own} {axis}, and that of {model} has {wanted}")


def unused_module(files: AdapterFiles, module: LoraModule, model: str) -> StartupError:
    if kind := next((kind for pattern, kind in _UNADAPTED if pattern.search(module.name)), None):
        return adapter_refusal(
            files.name, f"it changes {module.name}, and LoRA on {kind} is not supported", MERGE_ADVICE
        )
    return _other_base(files, f"it changes {module.name}, and {model} has no such linear layer")


def unreadable_weights(folder: Path, name: str, error: OSError) -> StartupError:
    if isinstance(error, FileNotFoundError) and (folder / PICKLED_WEIGHTS).is_file():
        reason = f"its weights are in {PICKLED_WEIGHTS}, a pickle, which can run code when it is read"
        return adapter_refusal(name, reason, f"Save it again with PEFT, which now writes {ADAPTER_WEIGHTS}.")
    return adapter_refusal(name, f"{folder / ADAPTER_WEIGHTS} cannot be read ({error.strerror})")


@contextmanager
def _reading(folder: Path, name: str, weights: memoryview | None = None) -> Iterator[tuple[ReadBytes, int]]:
    """The weights' file, or `weights` in its place, and its size."""
    if weights is not None:
        yield lambda at, count: bytes(weights[at : at + count]), len(weights)
        return
    try:
        with (folder / ADAPTER_WEIGHTS).open("rb") as file:
            yield lambda at, count: os.pread(file.fileno(), count, at), os.fstat(file.fileno()).st_size
    except OSError as error:
        raise unreadable_weights(folder, name, error) from None


def _read_settings(folder: Path, name: str) -> dict[str, Any]:
    if not os.path.isfile(folder / ADAPTER_CONFIG):  # noqa: PTH113 (`Path.is_file` raises for a folder that is closed.)
        inside = min((it.parent for it in folder.glob(f"*/{ADAPTER_CONFIG}")), default=None)
        raise adapter_refusal(name, f"{folder} has no {ADAPTER_CONFIG}", f"There is one in {inside}." if inside else "")
    try:
        return read_json(folder / ADAPTER_CONFIG)
    except StartupError as error:
        raise adapter_refusal(name, str(error).rstrip(".")) from None


def _read_modules(read: ReadBytes, size: int, config: AdapterConfig, name: str) -> dict[str, LoraModule]:
    try:
        tensors = read_header(read, size)
    except ValueError as error:
        raise adapter_refusal(name, f"its {ADAPTER_WEIGHTS} {error}") from None
    modules: dict[str, LoraModule] = {}
    for module, factors in _pair_up(tensors, name).items():
        is_untrained = "B" in factors and _is_zero(factors["B"], read)
        if is_untrained and _TOWER.search(module):  # Its layers have the language model's names, so PEFT adapts them.
            continue
        if reason := _fault_of(module, factors, config):
            raise adapter_refusal(name, reason)
        entry = LoraModule(module, factors["A"], factors["B"], config.scale_of(module), is_untrained)
        if (other := modules.setdefault(short_name(module), entry)) is not entry:
            raise adapter_refusal(name, f"it has one layer as both {other.name} and {module}")
    if not modules:
        raise adapter_refusal(name, f"its {ADAPTER_WEIGHTS} has no LoRA weights for a language model")
    return modules


def _pair_up(tensors: dict[str, StoredTensor], name: str) -> dict[str, dict[str, StoredTensor]]:
    """Each module's A and B."""
    modules: dict[str, dict[str, StoredTensor]] = {}
    for key, tensor in tensors.items():
        if (factor := _FACTOR.fullmatch(key)) is None:
            what = "replaces or adapts the embeddings or the head" if _VOCABULARY.search(key) else "is no LoRA matrix"
            raise adapter_refusal(name, f"its tensor {key} {what}, which is not supported", MERGE_ADVICE)
        if tensor.dtype not in FLOAT_BYTES:
            raise adapter_refusal(name, f"its tensor {key} is {tensor.dtype}, and not one of {', '.join(FLOAT_BYTES)}")
        if modules.setdefault(factor[1], {}).setdefault(factor[2], tensor) is not tensor:
            raise adapter_refusal(name, f"it has {key} twice, with and without base_model.model")
    return modules


def _is_zero(tensor: StoredTensor, read: ReadBytes) -> bool:
    start, end = tensor.data_offsets
    return not any(read(start, min(64, end - start))) and read(start, end - start).count(0) == end - start


def _fault_of(module: str, factors: dict[str, StoredTensor], config: AdapterConfig) -> str | None:
    if missing := {"A", "B"} - factors.keys():
        return f"its weights lack {module}.lora_{missing.pop()}.weight"
    a, b, rank = factors["A"].shape, factors["B"].shape, config.rank_of(module)
    if len(a) != 2 or len(b) != 2 or 0 in (*a, *b):
        return f"its {module} has the shapes {a} and {b}, which are not a linear layer's"
    if (a[0], b[1]) != (rank, rank):
        return f"its {module} has the shapes {a} and {b}, and its {ADAPTER_CONFIG} gives that the rank {rank}"
    if (layer := split_layer(short_name(module))[0]) is not None and not config.targets(module, layer):
        return f"it has weights for {module}, which its {ADAPTER_CONFIG} does not target, so PEFT would ignore them"
    return None


def _hidden_side(shape: Shape, name: str) -> Shape:
    return (shape[0], None) if name.endswith(("o_proj", "out_proj", "down_proj")) else (None, shape[1])


def _first_missing(files: AdapterFiles, base: dict[str, Any], layers: int) -> str | None:
    """A module that would have weights, had the adapter been trained on a model as deep as this one."""
    places = [(split_layer(name), module) for name, module in files.modules.items()]
    # Which layers have an MLP, or a mixer of some kind, is each family's own matter.
    blocks = ("self_attn.", "linear_attn.", *(() if has_experts(base) else ("mlp.",)))
    depth = 1 + max((layer for (layer, _), _ in places if layer is not None), default=layers)
    for later in range(depth, layers) if files.config.lists_targets else ():
        for (layer, path), module in places:
            moved = module.name.replace(f".{layer}.", f".{later}.", 1)
            is_there = path.startswith(blocks) and projection_shape(base, f"layers.{later}.{path}")
            if is_there and files.config.targets(moved, later):
                return moved
    return None


def _other_base(files: AdapterFiles, reason: str) -> StartupError:
    trained_on = files.config.base_model_name_or_path
    advice = f"It names its base model as {trained_on}." if trained_on else "It may be for another base model."
    return adapter_refusal(files.name, reason, advice)
