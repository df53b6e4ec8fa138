"""Reads a checkpoint's quantization_config, and refuses what kvrelay would not compute exactly. It needs no torch.

Activations are never rounded to integers or to FP4, whatever is declared. That only brings results nearer to the
unquantised model's.
"""

import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from kvrelay.core.checkpoints.checkpoint import QUANT_CONFIG, Checkpoint, read_json
from kvrelay.core.errors import UnsupportedModelError
from kvrelay.workers.models.formats.scheme import Modules, Quantization, Scheme

_Settings = dict[str, Any]
_Rules = list[tuple[list[str], Scheme]]

_LINEAR = r"re:(?!.*embed[^.]*$)"
_INNER_LINEAR = _LINEAR + "(?!.*lm_head$)"
_CLASSES = {"Linear": _LINEAR, "Embedding": r"re:.*embed[^.]*$"}
_SKIP_LISTS = ("modules_to_not_convert", "ignored_layers", "ignore", "exclude_modules")
_UNSUPPORTED_PARTS = ("transform_config", "moe_sparsity_config", "rotation", "adapter", "is_marlin_format")
_COMPRESSED_FORMATS = (
    "float-quantized", "int-quantized", "naive-quantized", "pack-quantized", "nvfp4-pack-quantized",
    "mxfp4-pack-quantized", "mxfp8-quantized", "mixed-precision",
)  # fmt: skip

_MXFP8 = Scheme("fp8", 32, scale_dtype="uint8", fp8_inputs=True)
_MXFP4 = Scheme("fp4", 32, scale_dtype="uint8")
_NVFP4 = Scheme("fp4", 16, scale_dtype="float8_e4m3fn")
_MODELOPT = {
    "FP8": Scheme("fp8", fp8_inputs=True),
    "FP8_PER_CHANNEL_PER_TOKEN": Scheme("fp8", fp8_inputs=True),
    "FP8_PB_WO": Scheme("fp8", 128, 128),
    "MXFP8": _MXFP8,
    "NVFP4": _NVFP4,
    "W4A16_NVFP4": _NVFP4,
}
_ON_LOAD = {"fp8": Scheme("fp8", fp8_inputs=True), "int8": Scheme("int8")}


class _UnsupportedError(Exception):
    """Its argument names the setting."""


def quantization_obstacle(checkpoint: Checkpoint, flag: str | None) -> str | None:
    """Why transformers' model code cannot have its weights, with `flag` as --quantization."""
    try:
        declared = read_quantization(checkpoint, flag)
    except UnsupportedModelError as error:
        return str(error.args[1])
    if not (declared or flag):
        return None
    problem = f"its weights are quantised ({declared.method})" if declared else f"--quantization {flag} is set"
    return f"{problem}, and it runs through transformers' model code, which takes only plain weights"


def read_quantization(checkpoint: Checkpoint, flag: str | None = None) -> Quantization | None:
    """What the checkpoint declares. `flag` is --quantization, which must agree with it."""
    if not (settings := _settings(checkpoint)):
        return None
    method = _method(settings)
    if method not in _METHODS or not isinstance(settings, dict):
        reason = f"its weights are quantised ({method}), and the methods that load are {', '.join(_METHODS)}"
        raise UnsupportedModelError(checkpoint.name, reason)
    try:
        _check_other_parts(settings)
        rules = [(Modules(names), scheme) for names, scheme in _METHODS[method](settings)]
        skipped = [name for key in _SKIP_LISTS for name in settings.get(key) or ()]
        skipped += [f"re:{key[2:]}" for key in settings.get("dynamic") or () if key.startswith("-:")]
        declared = Quantization(method, rules, Modules(skipped))
    except _UnsupportedError as error:
        reason = f"its weights are quantised ({method}) with {error}, which is not supported"
        raise UnsupportedModelError(checkpoint.name, reason) from None
    except (AttributeError, TypeError, ValueError, re.error) as error:  # JSON of another shape.
        raise UnsupportedModelError(checkpoint.name, f"its quantization_config is not valid ({error})") from error
    if flag and (elements := {scheme.element for _, scheme in rules}) - {flag}:
        reason = f"its weights are already {' and '.join(sorted(elements))} ({method}). Leave out --quantization {flag}"
        raise UnsupportedModelError(checkpoint.name, reason, vllm_may_help=False)
    return declared


def on_load(flag: str) -> Quantization:
    """What --quantization makes of a plain checkpoint. In FP8, the vocabulary's rows would cause most of the loss."""
    vocabulary = Modules([_CLASSES["Embedding"], "lm_head"]), _ON_LOAD["int8"]
    return Quantization(flag, [vocabulary, (Modules(["*"]), _ON_LOAD[flag])], Modules([]))


def _settings(checkpoint: Checkpoint) -> Any:
    for key in ("quantization_config", "quantization"):
        if settings := checkpoint.config.get(key) or checkpoint.text_config.get(key):
            break
    else:
        settings = read_json(file) if (file := checkpoint.path / QUANT_CONFIG).is_file() else None
    if isinstance(settings, dict) and isinstance(settings.get("quantization"), dict):
        return settings["quantization"] | {"quant_method": "modelopt"}
    return settings


def _method(settings: Any) -> str:
    if not isinstance(settings, dict):
        return str(settings)
    method = str(settings.get("quant_method") or ("modelopt" if "quant_algo" in settings else "unnamed")).lower()
    return "modelopt" if method.startswith("modelopt") else method


def _choice(settings: _Settings, key: str, allowed: tuple[Any, ...], default: Any = None) -> Any:
    value = default if settings.get(key) is None else settings[key]
    if (value := value.lower() if isinstance(value, str) else value) not in allowed:
        raise _UnsupportedError(f"{key} {settings.get(key, 'unset')}")
    return value


def _group(settings: _Settings, default: int = -1) -> int:
    group = default if settings.get("group_size") is None else settings["group_size"]
    if type(group) is not int or not (group > 0 or group == -1):
        raise _UnsupportedError(f"group_size {group}")
    return max(group, 0)


def _block(settings: _Settings, key: str) -> tuple[int, int]:
    block = settings.get(key)
    if not (isinstance(block, list) and len(block) == 2 and all(type(size) is int and size > 0 for size in block)):
        raise _UnsupportedError(f"{key} {block}")
    return block[0], block[1]


def _check_other_parts(settings: _Settings) -> None:
    if key := next((key for key in _UNSUPPORTED_PARTS if settings.get(key)), None):
        raise _UnsupportedError(key)
    if (sparsity := (settings.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        raise _UnsupportedError(f"sparsity_config {sparsity}")
    _choice(settings, "kv_cache_quant_algo", (None, "none", "fp8"))
    if not isinstance(kv := settings.get("kv_cache_scheme"), dict):
        _choice(settings, "kv_cache_scheme", (None, "fp8", "static"))
    elif not _is_fp8(kv):
        raise _UnsupportedError(f"a kv_cache_scheme of {kv.get('num_bits')}-bit {kv.get('type')}")
    elif not kv.get("dynamic") and kv.get("strategy") not in (None, "tensor"):
        raise _UnsupportedError(f"a kv_cache_scheme with a scale for each {kv['strategy']}")


def _is_fp8(arguments: _Settings | None) -> bool:
    return arguments is not None and (arguments.get("type"), arguments.get("num_bits", 8)) == ("float", 8)


def _fp8(settings: _Settings) -> _Rules:
    _choice(settings, "fmt", (None, "e4m3", "float8_e4m3fn"))
    _choice(settings, "scale_fmt", (None, "float", "ue8m0"))
    _choice(settings, "activation_scheme", (None, "dynamic", "static"))
    rows, group = (1, 0) if settings.get("weight_block_size") is None else _block(settings, "weight_block_size")
    return [([_INNER_LINEAR], Scheme("fp8", group, rows, fp8_inputs=True))]


def _mxfp8(settings: _Settings) -> _Rules:
    _choice(settings, "weight_block_size", (None, [1, 32]))
    return [([_INNER_LINEAR], _MXFP8)]


def _mxfp4(settings: _Settings) -> _Rules:
    return [(["experts"], _MXFP4)]


def _compressed_tensors(settings: _Settings) -> _Rules:
    by_name, by_pattern, by_class = [], [], []  # The order in which that library tries them.
    for name, group in (settings.get("config_groups") or {}).items():
        if not isinstance(group, dict):
            raise _UnsupportedError(f"the preset {name} in place of a config group")
        inputs, targets = group.get("input_activations"), group.get("targets") or ["Linear"]
        if not group.get("weights"):  # It rounds attention's inputs, whose scales are then the KV's too.
            _choice(inputs or {}, "strategy", (None, "tensor", "token"))
            continue
        _choice(group if group.get("format") else settings, "format", (None, *_COMPRESSED_FORMATS))
        scheme = replace(_compressed_scheme(group["weights"]), fp8_inputs=_is_fp8(inputs))
        by_name.append(([it for it in targets if not it.startswith("re:")], scheme))
        by_pattern.append(([it for it in targets if it.startswith("re:")], scheme))
        by_class.append(([_CLASSES[it] for it in targets if it in _CLASSES], scheme))
    return by_name + by_pattern + by_class


def _compressed_scheme(weights: _Settings) -> Scheme:
    kind, bits = _choice(weights, "type", ("int", "float"), "int"), _choice(weights, "num_bits", (4, 8), 8)
    strategy = _choice(weights, "strategy", (None, "tensor", "channel", "group", "tensor_group", "block"))
    _choice(weights, "dynamic", (False,), False)
    symmetric = _choice(weights, "symmetric", (True, False) if kind == "int" else (True,), True)
    rows, group = _block(weights, "block_structure") if strategy == "block" else (1, _group(weights))
    if kind == "int":
        _choice(weights, "strategy", (None, "channel", "group", *(["tensor"] if symmetric else [])))
        return Scheme("int4" if bits == 4 else "int8", group, scale_dtype="bfloat16", has_zeros=not symmetric)
    if bits == 4:
        return _NVFP4 if _choice(weights, "group_size", (16, 32)) == 16 else _MXFP4
    _choice(weights, "strategy", (None, "tensor", "channel", "group", "block"))
    return Scheme("fp8", group, rows, "uint8" if "uint8" in str(weights.get("scale_dtype")) else "bfloat16")


def _modelopt(settings: _Settings) -> _Rules:
    if settings.get("quant_algo") is None:
        return []
    layers = {_LINEAR: settings}
    if str(settings["quant_algo"]).upper() == "MIXED_PRECISION":
        layers = settings.get("quantized_layers") or {}
    by_scheme = defaultdict(list)
    for name, layer in layers.items():
        scheme = _MODELOPT[_choice(layer, "quant_algo", tuple(map(str.lower, _MODELOPT))).upper()]
        if scheme.group and (group := _group(layer, scheme.group)) != scheme.group:
            scheme = replace(scheme, group=group, block_rows=group if scheme.block_rows > 1 else 1)
        by_scheme[scheme].append(name)
    return [(names, scheme) for scheme, names in by_scheme.items()]


def _awq(settings: _Settings) -> _Rules:
    _choice(settings, "bits", (4,), settings.get("w_bit", 4))
    _choice(settings, "zero_point", (True,), True)
    for key in ("version", "format"):
        _choice(settings, key, (None, "gemm"))
    group = _group(settings, settings.get("q_group_size", 128))
    return [([_INNER_LINEAR], Scheme("int4", group, scale_dtype="float16", has_zeros=True, packing="awq"))]


def _gptq(settings: _Settings) -> _Rules:
    _choice(settings, "pack_dtype", (None, "int32"))
    packing = _choice(settings, "checkpoint_format", ("gptq", "gptq_v2"), settings.get("format") or "gptq")

    def scheme(own: _Settings) -> Scheme:
        is_small, is_symmetric = _choice(own, "bits", (4, 8)) == 4, own.get("sym", True)
        return Scheme("int4" if is_small else "int8", _group(own, 128), 1, "float16", not is_symmetric, packing=packing)

    dynamic = {key: own for key, own in (settings.get("dynamic") or {}).items() if not key.startswith("-:")}
    rules = [([f"re:{key.removeprefix('+:')}"], scheme(settings | own)) for key, own in dynamic.items()]
    return [*rules, ([_LINEAR if settings.get("lm_head") else _INNER_LINEAR], scheme(settings))]


_METHODS: dict[str, Callable[[_Settings], _Rules]] = {
    "fp8": _fp8,
    "mxfp8": _mxfp8,
    "mxfp4": _mxfp4,
    "compressed-tensors": _compressed_tensors,
    "modelopt": _modelopt,
    "awq": _awq,
    "gptq": _gptq,
}
