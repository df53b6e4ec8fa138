"""Writes fixtures/: a tiny Llama in each format, packed by the library that defines the format.

    python -m tests.workers.formats.make_fixtures

It needs compressed-tensors 0.21, nvidia-modelopt 0.49 and auto-round 0.16, which the tests do not. Each file holds a
checkpoint's tensors, its JSON files as metadata, and `logits`: transformers' for the weights as that same library
dequantises them. Nothing here comes from kvrelay.
"""

import copy
import json
import tempfile
from functools import partial
from pathlib import Path
from unittest import mock

import compressed_tensors.quantization as ct
import modelopt.torch.quantization as modelopt
import torch
from auto_round.export.export_to_awq.utils import WQLinear_GEMM, dequantize_gemm
from auto_round_extension.torch import qlinear_torch, qlinear_torch_zp
from compressed_tensors import ModelCompressor
from compressed_tensors.compressors.nvfp4 import base as nvfp4
from compressed_tensors.entrypoints.convert.converters import FP8BlockDequantizer
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from modelopt.torch.export import export_hf_checkpoint
from modelopt.torch.quantization.qtensor import FP8QTensor, MXFP8QTensor, NVFP4QTensor
from safetensors.torch import load_file, save_file
from torch.nn.functional import pad
from transformers import LlamaConfig, LlamaForCausalLM

SIZES = {
    "vocab_size": 12, "hidden_size": 32, "intermediate_size": 96, "num_hidden_layers": 1, "num_attention_heads": 2,
    "tie_word_embeddings": True, "architectures": ["LlamaForCausalLM"],
}  # fmt: skip
PROMPT = torch.arange(12)[None]
BLOCK = [24, 40]  # Neither size is a multiple of it.


def plain_model():
    torch.manual_seed(0)
    model = LlamaForCausalLM(LlamaConfig(**SIZES)).eval().requires_grad_(False)
    for index, (name, parameter) in enumerate(model.named_parameters()):
        parameter.normal_(1.0 if "norm" in name else 0.0, 0.1 + 0.02 * index)
        if "proj" in name:  # So that neighbouring rows and groups differ in their scales.
            parameter *= (
                torch.linspace(0.5, 1.5, parameter.shape[1]) * torch.linspace(1.5, 0.5, len(parameter))[:, None]
            )
    return model


def linears(model):
    return {name: module for name, module in model.named_modules() if name.endswith("_proj")}


def saved(folder):
    files = {file.name: json.loads(file.read_text()) for file in Path(folder).glob("*config.json")}
    del files["generation_config.json"]
    return load_file(Path(folder) / "model.safetensors"), files


def tiles(weight, rows, columns):
    """[row blocks, column blocks, values], with zeros beyond the edges."""
    weight = pad(weight, (0, -weight.shape[1] % columns, 0, -len(weight) % rows))
    return weight.unflatten(1, (-1, columns)).unflatten(0, (-1, rows)).transpose(1, 2).flatten(2)


def compressed(*groups):
    """Each group is a preset, its targets, and changes to its weights' settings."""
    model, schemes = plain_model(), {}
    for index, (preset, targets, changes) in enumerate(groups):
        schemes[f"group_{index}"] = scheme = ct.preset_name_to_scheme(preset, targets)
        scheme.weights = ct.QuantizationArgs(**scheme.weights.model_dump(exclude={"zp_dtype"}) | changes)
    ct.apply_quantization_config(model, ct.QuantizationConfig(config_groups=schemes, ignore=["lm_head"]))
    for module in (it for it in linears(model).values() if hasattr(it, "quantization_scheme")):
        args, (height, depth), overall = module.quantization_scheme.weights, module.weight.shape, None
        block = args.block_structure or (height if args.strategy == "tensor" else 1, args.group_size or depth)
        if hasattr(module, "weight_global_scale"):
            overall = module.weight_global_scale.copy_(generate_gparam(*module.weight.aminmax()))
        scale, zero = calculate_qparams(*tiles(module.weight, *block).aminmax(dim=-1), args, overall)
        module.weight_scale.copy_(scale.view_as(module.weight_scale))
        module.weight_zero_point.copy_(zero.view_as(module.weight_zero_point))
        for name, parameter in module.named_parameters():
            if name.startswith("input_") and name.endswith("scale"):
                parameter.fill_(1)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        compressor.update_config(folder)
        tensors, files = saved(folder)
    with mock.patch.object(nvfp4, "unpack_fp4_from_uint8", partial(nvfp4.unpack_fp4_from_uint8, dtype=torch.float32)):
        compressor.decompress_model(model)  # Left to itself, it would round NVFP4's values to bfloat16.
    return tensors, files, {name: module.weight.float() for name, module in linears(model).items()}


def from_modelopt(config, mlp_config=None):
    model = plain_model()
    config = copy.deepcopy(config)
    for entry in mlp_config["quant_cfg"] if mlp_config else ():
        if entry["quantizer_name"] in ("*weight_quantizer", "*input_quantizer"):
            config["quant_cfg"].append(entry | {"quantizer_name": "*mlp" + entry["quantizer_name"]})
    modelopt.quantize(model, config, lambda it: it(PROMPT))
    with tempfile.TemporaryDirectory() as folder:
        export_hf_checkpoint(model, export_dir=folder)
        tensors, files = saved(folder)
    values = {}
    for name, module in linears(plain_model()).items():
        stored, scale = (module.weight.shape, torch.float32, tensors[f"{name}.weight"]), tensors[f"{name}.weight_scale"]
        if (second := tensors.get(f"{name}.weight_scale_2")) is not None:
            values[name] = NVFP4QTensor(*stored).dequantize(scale=scale, double_scale=second, block_sizes={-1: 16})
        elif scale.dtype == torch.uint8:
            values[name] = MXFP8QTensor(*stored).dequantize(scale=scale)
        elif scale.dim() == 4:
            values[name] = FP8QTensor(*stored).dequantize(scale=scale[:, 0, :, 0], block_sizes={-1: 24, -2: 24})
        else:
            values[name] = FP8QTensor(*stored).dequantize(scale=scale.view(-1, 1))
    return tensors, files, values


def by_layer(settings, pack):
    """`pack` gives a layer's tensors and their dequantised weight."""
    model, values = plain_model(), {}
    tensors = {name: it for name, it in model.state_dict().items() if "_proj" not in name and "lm_head" not in name}
    for name, module in linears(model).items():
        own, values[name] = pack(module)
        tensors |= {f"{name}.{key}": it for key, it in own.items()}
    return tensors, {"config.json": model.config.to_diff_dict() | {"quantization_config": settings}}, values


def block_fp8(module):
    """No library writes DeepSeek's format, and compressed-tensors reads it."""
    scale = torch.exp2((tiles(module.weight, *BLOCK).abs().amax(-1) / 448).log2().ceil())
    by_value = scale.repeat_interleave(BLOCK[0], 0).repeat_interleave(BLOCK[1], 1)
    codes = (module.weight / by_value[: module.out_features, : module.in_features]).to(torch.float8_e4m3fn)
    reader = FP8BlockDequantizer(weight_block_size=BLOCK, dtype=torch.float32)
    values = reader.process({"layer.weight": codes, "layer.weight_scale_inv": scale})["layer.weight"]
    return {"weight": codes, "weight_scale_inv": scale}, values


def integer_grid(module, bits, group, *, symmetric=False):
    low, high = tiles(module.weight, 1, group).aminmax(dim=-1)
    low, high = (-torch.maximum(-low, high), torch.maximum(-low, high)) if symmetric else (low, high)
    scale = ((high - low) / (2**bits - 1)).half().float()
    return scale, torch.full_like(scale, 2 ** (bits - 1)) if symmetric else (-low / scale).round().clamp(1, 2**bits - 1)


def awq(module):
    scale, zero = integer_grid(module, 4, 16)
    layer = WQLinear_GEMM.from_linear(module, 4, 16, scales=scale.T.contiguous(), zeros=zero.T.contiguous())
    return layer.state_dict(), dequantize_gemm(layer.qweight, layer.qzeros, layer.scales.float(), 4, 16).T


def gptq(library, bits, group, module, *, symmetric=False, shuffled=False):
    depth = module.in_features
    layer = library.QuantLinear(bits, group, depth, module.out_features, bias=False)
    layer.device = "cpu"
    layer.pack(module, *integer_grid(module, bits, layer.group_size, symmetric=symmetric), None, "cpu")
    # Its packer cannot reorder, but its reader follows any g_idx.
    order = torch.randperm(depth, generator=torch.Generator().manual_seed(0)) if shuffled else torch.arange(depth)
    layer.register_buffer("g_idx", (order // layer.group_size).int())
    tensors, parts = layer.state_dict(), module.out_features // 32
    values, layer.outfeatures = [], 32  # With a g_idx, it cannot read a layer that has more outputs than inputs.
    for part in zip(*(it.chunk(parts, 1) for it in (layer.qweight, layer.qzeros, layer.scales.float())), strict=True):
        layer.qweight, layer.qzeros, layer.scales = part
        values.append(layer(torch.eye(depth)).T)
    return tensors, torch.cat(values)


def from_gptq(bits, group, version="gptq", *, symmetric=False, shuffled=False):
    settings = {"quant_method": "gptq", "bits": bits, "group_size": group, "checkpoint_format": version}
    library = qlinear_torch_zp if version == "gptq" else qlinear_torch
    pack = partial(gptq, library, bits, group, symmetric=symmetric, shuffled=shuffled)
    return by_layer(settings | {"sym": symmetric, "desc_act": shuffled}, pack)


def preset(name, **changes):
    return partial(compressed, (name, ["Linear"], changes))


FP8_WITH_KV = modelopt.FP8_DEFAULT_CFG | {
    "quant_cfg": modelopt.FP8_DEFAULT_CFG["quant_cfg"] + modelopt.FP8_KV_CFG["quant_cfg"]
}
FP8_IN_BLOCKS = copy.deepcopy(modelopt.FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG)
for entry in FP8_IN_BLOCKS["quant_cfg"]:
    if entry["quantizer_name"] == "*weight_quantizer":
        entry["cfg"]["block_sizes"] = {-1: 24, -2: 24}
WRITERS = {
    "ct-fp8-tensor": preset("FP8"),
    "ct-fp8-channel": preset("FP8_DYNAMIC"),
    "ct-fp8-block": preset("FP8_BLOCK", block_structure=BLOCK),
    "ct-mxfp8": preset("MXFP8A16"),
    "ct-mxfp4": preset("MXFP4A16"),
    "ct-nvfp4": preset("NVFP4"),
    "ct-int8": preset("W8A8"),
    "ct-int4": preset("W4A16", group_size=16),
    "ct-int4-zeros": preset("W4A16_ASYM", group_size=32),
    "ct-int4-in-bytes": preset("W4A8", group_size=32),
    "ct-int8-packed-zeros": preset("W8A16", strategy="channel", group_size=None, symmetric=False),
    "ct-mixed": partial(
        compressed,
        ("W4A16", ["re:.*(q|up)_proj"], {"group_size": 16}),
        ("W4A16_ASYM", ["re:.*(gate|down)_proj"], {"group_size": 32}),
        ("FP8_DYNAMIC", ["model.layers.0.self_attn.k_proj"], {}),
    ),
    "modelopt-fp8": partial(from_modelopt, FP8_WITH_KV),
    "modelopt-fp8-block": partial(from_modelopt, FP8_IN_BLOCKS),
    "modelopt-mxfp8": partial(from_modelopt, modelopt.MXFP8_DEFAULT_CFG),
    "modelopt-nvfp4": partial(from_modelopt, modelopt.NVFP4_DEFAULT_CFG),
    "modelopt-mixed": partial(from_modelopt, modelopt.FP8_PER_CHANNEL_PER_TOKEN_CFG, modelopt.NVFP4_DEFAULT_CFG),
    "fp8-block": partial(
        by_layer, {"quant_method": "fp8", "weight_block_size": BLOCK, "scale_fmt": "ue8m0"}, block_fp8
    ),
    "awq": partial(by_layer, {"quant_method": "awq", "bits": 4, "group_size": 16, "version": "gemm"}, awq),
    "gptq-int4": partial(from_gptq, 4, 40, symmetric=True),
    "gptq-int8": partial(from_gptq, 8, -1),
    "gptq-v2": partial(from_gptq, 4, 16, "gptq_v2"),
    "gptq-desc-act": partial(from_gptq, 4, 20, shuffled=True),
}


@torch.no_grad()
def write(name):
    tensors, files, values = WRITERS[name]()
    model = plain_model()
    for module_name, module in linears(model).items():
        module.weight.copy_(values[module_name])
    tensors = {key: it.contiguous() for key, it in tensors.items()} | {"logits": model(PROMPT).logits[0]}
    metadata = {"files": json.dumps(files, sort_keys=True)}
    save_file(tensors, Path(__file__).parent / "fixtures" / f"{name}.safetensors", metadata)


if __name__ == "__main__":
    for name in WRITERS:
        write(name)
