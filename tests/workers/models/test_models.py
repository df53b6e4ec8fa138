"""Tiny random models, through the real loader, against transformers' own logits."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from kvrelay.core.checkpoints.checkpoint import Checkpoint
from kvrelay.core.errors import UnsupportedModelError
from kvrelay.workers.execution.inputs import Capacity
from kvrelay.workers.execution.runner import Runner
from kvrelay.workers.kernels.cpu.compiled import fastest_cpu_kernels
from kvrelay.workers.kernels.cpu.kernels import CpuKernels
from kvrelay.workers.models.decoder import NativeDecoder
from kvrelay.workers.models.loader import ModelLoader
from kvrelay.workers.startup.warmup import made_up_sequences
from kvrelay.workers.tensors.kv_cache import allocate_pool
from tests.workers.models.tiny_models import EXPERTS, save_random

CPU = torch.device("cpu")
WINDOWS = {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 2}


def rope(kind, **parameters):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, **parameters}}


NATIVE = {
    "llama": ("llama", {"tie_word_embeddings": True}),
    "llama with biases": ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 20}),
    "llama 3 rope": (
        "llama",
        rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=32),
    ),
    "linear rope": ("llama", rope("linear", factor=2.0)),
    "dynamic rope": ("llama", rope("dynamic", factor=2.0)),
    "mistral": ("mistral", {"sliding_window": 9}),
    "qwen2": ("qwen2", WINDOWS),
    "qwen3 with yarn": ("qwen3", {"head_dim": 16, **rope("yarn", factor=4.0, original_max_position_embeddings=64)}),
    "smollm3": ("smollm3", {}),
    "smollm3 with windows": ("smollm3", {"use_sliding_window": True, "sliding_window": 9}),
    "qwen3 moe": ("qwen3_moe", EXPERTS | {"norm_topk_prob": True, "head_dim": 16}),
    "qwen3 moe with dense layers": (
        "qwen3_moe",
        EXPERTS | WINDOWS | {"decoder_sparse_step": 2, "mlp_only_layers": [1], "attention_bias": True},
    ),
    "mixtral": ("mixtral", {"num_local_experts": 5, "sliding_window": 9}),
}
GENERIC = {
    "mixtral with another activation": ("mixtral", {"hidden_act": "gelu"}),
    "gemma 3 with another activation": (
        "gemma3_text",
        {"head_dim": 16, "sliding_window": 9, "hidden_activation": "relu"},
    ),
    "gemma 2 soft caps": (
        "gemma2",
        {"head_dim": 16, "sliding_window": 9, "attn_logit_softcapping": 0.3, "final_logit_softcapping": 3.0},
    ),
    "gpt-2": ("gpt2", {}),
    "a window that only the mask holds": ("qwen2_moe", EXPERTS | WINDOWS | {"shared_expert_intermediate_size": 16}),
    "llama with another activation": ("llama", {"hidden_act": "gelu"}),
}


@torch.inference_mode()
def load(folder, dtype=torch.float32, kernels=None, **options):
    return ModelLoader(Checkpoint.from_folder(folder), **options).load(
        CPU, dtype, kernels or fastest_cpu_kernels(dtype)
    )


def paged_logits(model, dtype=torch.float32, kv_dtype=None):
    """Two sequences through chunked, mixed and decode steps. Yields (tokens so far, logits)."""
    runner = Runner(model, allocate_pool(model.layer_states, 128, 4, kv_dtype or dtype, CPU), Capacity(8, 256, 256))
    a, b = made_up_sequences([41, 15], runner)
    steps = [[(a, 0, 13), (b, 0, 12)], [(b, 12, 13), (a, 13, 39)], [(a, 39, 40), (b, 13, 14)], [(a, 40, 41)]]
    runner.forward([a.chunk(0, 2, False)])  # A step that samples nothing.
    for step in steps:
        logits = runner.forward([sequence.chunk(start, end, True) for sequence, start, end in step])
        yield from ((sequence.tokens[:end], row) for (sequence, _, end), row in zip(step, logits, strict=True))


@pytest.mark.parametrize("name", NATIVE | GENERIC)
def test_logits_match_stock_transformers(name, tmp_path):
    stock = save_random(tmp_path, *(NATIVE | GENERIC)[name], max_shard_size="100KB")
    model = load(tmp_path)
    assert isinstance(model, NativeDecoder) == (name in NATIVE)
    for tokens, logits in [*paged_logits(model), *paged_logits(load(tmp_path, kernels=CpuKernels()))]:
        torch.testing.assert_close(logits, stock(torch.tensor([tokens])).logits[0, -1], atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("name", "published"),
    [("qwen3 moe", "mlp.experts.3.up_proj.weight"), ("mixtral", "block_sparse_moe.experts.3.w3.weight")],
)
def test_experts_load_as_published_and_as_transformers_stacks_them(name, published, tmp_path):
    logits = []
    for original, key in ((True, published), (False, "mlp.experts.gate_up_proj")):
        save_random(folder := tmp_path / key, *NATIVE[name], save_original_format=original)
        assert f"model.layers.0.{key}" in load_file(folder / "model.safetensors")
        logits.append(next(paged_logits(load(folder)))[1])
    assert torch.equal(*logits)


@pytest.mark.parametrize("name", ["llama", "gpt-2", "gemma 3 with another activation"])
def test_a_loaded_model_does_not_change_with_its_file(name, tmp_path):
    save_random(tmp_path, *(NATIVE | GENERIC)[name])
    model, file = load(tmp_path), tmp_path / "model.safetensors"
    before = next(paged_logits(model))[1].clone()
    with file.open("r+b") as opened:
        opened.write(bytes(file.stat().st_size))
    assert torch.equal(next(paged_logits(model))[1], before)


@pytest.mark.parametrize("kept", ["model.embed_tokens.weight", "lm_head.weight"])
def test_tied_embeddings_load_under_either_name(kept, tmp_path):
    stock = save_random(tmp_path, *NATIVE["llama"])
    weights = load_file(tmp_path / "model.safetensors")
    weights[kept] = weights.pop("model.embed_tokens.weight")
    save_file(weights, tmp_path / "model.safetensors")
    tokens, logits = next(paged_logits(load(tmp_path)))
    torch.testing.assert_close(logits, stock(torch.tensor([tokens])).logits[0, -1], atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("name", ["qwen2", "gemma 3 with another activation"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_stays_close(name, dtype, tmp_path):
    stock = save_random(tmp_path, *(NATIVE | GENERIC)[name])
    for tokens, logits in paged_logits(load(tmp_path, dtype), dtype):
        expected = stock(torch.tensor([tokens])).logits[0, -1]
        assert (logits - expected).norm() < 0.15 * expected.norm()


@pytest.mark.parametrize("name", ["llama", "gpt-2"])
def test_dummy_weights_need_no_file_and_are_the_same_every_time(name, tmp_path):
    save_random(tmp_path, *(NATIVE | GENERIC)[name])
    (tmp_path / "model.safetensors").unlink()
    first, second = (next(paged_logits(load(tmp_path, dummy=True)))[1] for _ in range(2))
    torch.testing.assert_close(first, second)
    assert first.std() > 0.01


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"model_type": "mamba", "state_size": 16}, "mamba.*recurrent"),
        ({"model_type": "rwkv", "rescale_every": 6}, "rwkv.*recurrent"),
        ({"model_type": "lfm2", "layer_types": ["conv", "full_attention"]}, "lfm2.*conv layers"),
        ({"model_type": "deepseek_v2", "kv_lora_rank": 512}, "deepseek_v2.*latent attention"),
        ({"model_type": "deepseek_v32"}, "deepseek_v32.*sparse attention.*--engine vllm"),
        ({"model_type": "glm_moe_dsa", "kv_lora_rank": 512}, "glm_moe_dsa.*sparse attention.*--engine vllm"),
        ({"model_type": "minimax_m3_vl", "text_config": {}}, "minimax_m3_vl.*sparse attention.*--engine vllm"),
        ({"model_type": "deepseek_v3", "index_topk": 2048}, "sparse attention"),
        ({"model_type": "kimi_k2", "scoring_func": "softmax"}, "scoring_func 'softmax', which changes the computation"),
        ({"model_type": "qwen3_5", "text_config": {"attn_output_gate": False}}, "attn_output_gate False"),
        ({"model_type": "nemotron_h", "mlp_hidden_act": "silu", "ssm_state_size": 8}, "mlp_hidden_act 'silu'"),
        ({"model_type": "deepseek_v3", "kv_lora_rank": 8, "rope_scaling": {"type": "ntk"}}, "rope_type 'ntk'"),
        ({"model_type": "llama", "final_logit_softcapping": 30}, "final_logit_softcapping 30"),
        ({"model_type": "gpt2", "residual_multiplier": 0.2}, "residual_multiplier 0.2"),
        ({"model_type": "gpt2", "quantization_config": {"quant_method": "fp8"}}, r"quantised \(fp8\).*no native"),
        ({"model_type": "llama", "quantization_config": {"quant_method": "hqq"}}, r"quantised \(hqq\)"),
        ({"model_type": "gemma3", "text_config": {"quantization_config": {"quant_method": "aqlm"}}}, "aqlm"),
        ({"model_type": "t5", "is_encoder_decoder": True}, "encoder-decoder"),
        ({"model_type": "bert", "architectures": ["BertForMaskedLM"]}, "BertForMaskedLM is not a causal"),
        ({"model_type": "llama", "rope_scaling": {"type": "ntk"}}, "llama.*ntk"),
        ({"model_type": "no_such_thing"}, "does not know the model type 'no_such_thing'"),
        ({"model_type": "custom", "auto_map": {"AutoConfig": "code.Config"}}, "--trust-remote-code"),
    ],
)
def test_what_cannot_be_served_is_refused_from_its_config(config, words, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(UnsupportedModelError, match=words):
        ModelLoader(Checkpoint.from_folder(tmp_path))


@pytest.mark.parametrize(
    ("model_type", "options", "words"),
    [
        ("plbart", {"decoder_attention_heads": 4, "decoder_ffn_dim": 16, "decoder_layers": 2}, "ignores position_ids"),
        ("bloom", {}, "replace the attention function"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "neither plainly causal"),
    ],
)
def test_what_only_shows_in_a_forward_pass_is_refused_too(model_type, options, words, tmp_path):
    save_random(tmp_path, model_type, options)
    with pytest.raises(UnsupportedModelError, match=f"{model_type}.*{words}"):
        load(tmp_path)


def test_state_outside_attention_is_refused(tmp_path, monkeypatch):
    from transformers.models.gpt2.modeling_gpt2 import GPT2MLP

    save_random(tmp_path, "gpt2", {})
    forward = GPT2MLP.forward
    monkeypatch.setattr(GPT2MLP, "forward", lambda self, x: forward(self, x.cumsum(1)))
    with pytest.raises(UnsupportedModelError, match="something besides its KV"):
        load(tmp_path)


@pytest.mark.parametrize("model_type", ["llama", "qwen2_moe"])
def test_a_missing_tensor_is_named(model_type, tmp_path):
    save_random(tmp_path, model_type, EXPERTS)
    weights = load_file(tmp_path / "model.safetensors")
    del weights["model.norm.weight"]
    save_file(weights, tmp_path / "model.safetensors")
    with pytest.raises(UnsupportedModelError, match=r"lack model\.norm\.weight"):
        load(tmp_path)


def test_longrope_is_served_only_where_its_frequencies_stay_fixed(tmp_path):
    factors = {"short_factor": [1.0] * 6, "long_factor": [2.0] * 6}
    save_random(tmp_path, "llama", rope("longrope", original_max_position_embeddings=64, factor=4.0, **factors))
    assert ModelLoader(Checkpoint.from_folder(tmp_path)).max_model_len == 64
