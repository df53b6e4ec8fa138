"""What only vLLM can serve gets through the launch, and reaches vLLM as a folder with all that it reads."""

import json

import pytest

from kvrelay.core.checkpoints.checkpoint import WEIGHTS_FILE, WEIGHTS_INDEX, Checkpoint
from kvrelay.core.checkpoints.context_length import context_length
from kvrelay.core.config import ServeConfig
from kvrelay.core.errors import StartupError
from kvrelay.deploy.launch.launch_config import prepare
from tests.support.checkpoints import QWEN, TURNS, Preprocessed, make_checkpoint

SHARDS = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]
CONSOLIDATED = ["consolidated-00001-of-00002.safetensors", "consolidated-00002-of-00002.safetensors"]
COPIES = ["original/model.safetensors", "original/config.json", "metal/model.bin", "pytorch_model.bin"]
SETTINGS = ["hf_quant_config.json", "preprocessor_config.json", "quantize_config.json", "tekken.json", "params.json"]
INDEX = {WEIGHTS_INDEX: {"weight_map": dict(zip("xy", SHARDS, strict=True))}}
MISTRAL_INDEX = {"consolidated.safetensors.index.json": {"weight_map": dict(zip("xy", CONSOLIDATED, strict=True))}}
UNKNOWN = {"model_type": "acme", "num_attention_heads": 3, "quantization_config": {"quant_method": "fp8"}}


def write(folder, names, files=None, config=UNKNOWN):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
    make_checkpoint(folder, None, TURNS, files=dict.fromkeys(names, "{}") | {"config.json": config} | (files or {}))
    if config is None:
        (folder / "config.json").unlink()
    return folder


def launch_of(model, **flags):
    return prepare(ServeConfig(model=str(model), **{"engine": "vllm", "ray_address": "auto"} | flags))


def on_node(launch, scratch, with_weights=True):
    scratch.mkdir(exist_ok=True)
    return launch.fetch_files(with_weights=with_weights).copy_files(scratch, "n", with_weights=with_weights).checkpoint


def weights_in(folder):
    return sorted(str(it.relative_to(folder)) for it in folder.rglob("*") if it.suffix in (".safetensors", ".bin"))


@pytest.mark.parametrize("trusted", [False, True])
@pytest.mark.parametrize("place", ["folder", "hub"])
@pytest.mark.parametrize(
    ("names", "files", "config", "expected"),
    [
        ([*SHARDS, *CONSOLIDATED], INDEX | MISTRAL_INDEX, UNKNOWN, SHARDS),
        ([WEIGHTS_FILE, "consolidated.safetensors"], {}, UNKNOWN, [WEIGHTS_FILE]),
        ([*SHARDS, WEIGHTS_FILE], INDEX, UNKNOWN, SHARDS),
        (CONSOLIDATED, MISTRAL_INDEX, None, CONSOLIDATED),
        (["gptq-4bit.safetensors", "adapter_model.safetensors"], {}, UNKNOWN, ["gptq-4bit.safetensors"]),
        (["training_args.bin"], {}, UNKNOWN, ["pytorch_model.bin"]),
    ],
)
def test_a_worker_gets_one_copy_of_the_weights_and_a_frontend_none(
    names, files, config, expected, place, trusted, tmp_path, snapshot
):
    folder = write(tmp_path / "model", [*names, *COPIES, *SETTINGS, "modeling_acme.py"], files, config)
    launch = launch_of(folder if place == "folder" else "acme/model", trust_remote_code=trusted, tensor_parallel_size=2)
    assert weights_in(on_node(launch, tmp_path / "frontend", with_weights=False).path) == weights_in(snapshot) == []
    copy = on_node(launch, tmp_path / "worker")
    assert weights_in(copy.path) == copy.weight_files() == expected
    assert weights_in(snapshot) == (expected if place == "hub" else [])
    assert all((copy.path / name).is_file() for name in [*expected, *SETTINGS, *files])
    assert (copy.path / "modeling_acme.py").exists() == trusted
    assert launch_of(launch.config.model, trust_remote_code=trusted, tensor_parallel_size=2).identity == launch.identity


@pytest.mark.parametrize("trusted", [False, True])
@pytest.mark.parametrize("place", ["folder", "hub"])
def test_subfolders_that_are_part_of_the_model_count_as_weights(place, trusted, tmp_path, snapshot):
    parts = ["audio_tokenizer/config.json", "audio_tokenizer/model.safetensors", "tower/v1/model.safetensors"]
    config = UNKNOWN | {"_name_or_path": "original", "vision": {"tower_path": "./tower", "cache_dir": "../other"}}
    folder = write(tmp_path / "model", [WEIGHTS_FILE, *parts, *COPIES, "layers/norm.py"], config=config)
    launch = launch_of(folder if place == "folder" else "acme/model", trust_remote_code=trusted)
    assert weights_in(snapshot) == []
    copy = on_node(launch, tmp_path / "worker")
    assert copy.weight_files() == [WEIGHTS_FILE, *parts]
    assert (copy.path / "layers/norm.py").exists() == trusted


def test_other_quantisation_settings_are_another_model(tmp_path):
    first = launch_of(write(tmp_path, [WEIGHTS_FILE, *SETTINGS]))
    (tmp_path / "hf_quant_config.json").write_text('{"kv_cache_quant_algo": "FP8"}')
    assert launch_of(tmp_path).model_identity != first.model_identity


def test_a_missing_shard_is_not_made_up_for_by_another_format(tmp_path):
    write(tmp_path, [SHARDS[0], "pytorch_model.bin"], INDEX)
    with pytest.raises(StartupError, match=f"{SHARDS[1]} is missing") as refusal:
        launch_of(tmp_path, ray_address=None, prefill=0)
    assert "--engine vllm" not in str(refusal.value)


@pytest.mark.parametrize(
    ("names", "config", "flags", "helps"),
    [
        ([WEIGHTS_FILE], UNKNOWN, {}, True),
        ([WEIGHTS_FILE], {"llm_config": {"kv_lora_rank": 512}}, {}, True),
        ([WEIGHTS_FILE], {"text_config": {"layer_types": ["linear_attention"]}}, {}, True),
        ([WEIGHTS_FILE], {"model_type": "gemma2"}, {"tensor_parallel_size": 2}, True),
        ([WEIGHTS_FILE], {"model_type": "gemma3_text"}, {"dtype": "float16"}, False),
        (["params.json", *CONSOLIDATED], None, {}, True),
        (["pytorch_model.bin"], {"model_type": "llama"}, {}, True),
        ([WEIGHTS_FILE], {"architectures": ["LlamaForSequenceClassification"]}, {}, False),
    ],
)
def test_the_native_engines_refusal_names_vllm_where_that_may_help(names, config, flags, helps, tmp_path):
    with pytest.raises(StartupError, match="Cannot serve") as refusal:
        launch_of(write(tmp_path, names, config=config), engine="torch", ray_address=None, prefill=0, **flags)
    assert ("--engine vllm" in str(refusal.value)) == helps


@pytest.mark.parametrize("keys", ["text_config", "llm_config", "language_config", "thinker_config text_config"])
def test_a_nested_config_gives_the_limits_the_stop_tokens_and_the_family(keys, tmp_path):
    config = {"model_type": "glm4_moe", "vocab_size": 300, "max_position_embeddings": 777, "eos_token_id": [7, 8]}
    for key in reversed(keys.split()):
        config = {"model_type": "acme_vl", "eos_token_id": None, "vision_config": {"vocab_size": 9}, key: config}
    checkpoint = Checkpoint.from_folder(make_checkpoint(tmp_path, None, TURNS, files={"config.json": config}))
    assert (context_length(checkpoint.text_config), checkpoint.text_config["vocab_size"]) == (777, 300)
    assert checkpoint.stop_token_ids == {7, 8}
    assert Preprocessed(tmp_path).family.summary["reasoning"] == "glm45 (from model_type)"


def test_the_outer_model_type_wins_if_a_family_claims_it(tmp_path):
    config = {"model_type": "interns1", "text_config": {"model_type": "qwen3"}}
    make_checkpoint(tmp_path, None, QWEN, files={"config.json": config})
    assert Preprocessed(tmp_path).family.summary["reasoning"] == "interns1 (from model_type)"


def test_mistrals_own_format_has_its_settings_in_params_json(tmp_path):
    write(tmp_path, CONSOLIDATED, {"params.json": json.dumps({"vocab_size": 300, "max_seq_len": 999})}, config=None)
    checkpoint = on_node(launch_of(tmp_path), tmp_path / "node")
    assert (context_length(checkpoint.text_config), checkpoint.model_types) == (999, ["mistral"])


def test_the_native_engine_reads_modelopts_file_before_any_weights_are_downloaded(tmp_path, snapshot):
    files = {"hf_quant_config.json": {"quantization": {"quant_algo": "W4A16_AWQ"}}}
    write(tmp_path / "model", [WEIGHTS_FILE], files, {"model_type": "llama"})
    with pytest.raises(StartupError, match="quant_algo W4A16_AWQ"):
        launch_of("acme/model", engine="torch")
    assert weights_in(snapshot) == []
