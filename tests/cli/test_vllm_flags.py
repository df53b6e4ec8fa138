"""What the flags, variables and keys come to with `--engine vllm`."""

import pickle
import re
import shlex

import pytest

from kvrelay.cli.commands import serve as serve_command
from kvrelay.core.config import ServeConfig
from kvrelay.core.config_changes import change_config
from kvrelay.core.config_sources import load_settings, read_config_file, settle_vllm_keys
from kvrelay.core.errors import StartupError
from kvrelay.core.process import streams
from kvrelay.core.vllm_settings import engine_arguments
from kvrelay.deploy.launch.setting_scopes import settings_digest, worker_settings
from tests.cli.scripted import kvrelay


@pytest.fixture
def serve(monkeypatch, tmp_path):
    """Gives the command's result, with the `config` that it would have served with."""
    started = []
    monkeypatch.setattr(serve_command, "run_cluster", lambda config: started.append(config) or 0)
    monkeypatch.setattr(streams, "make_output_lossy", lambda: None)
    monkeypatch.chdir(tmp_path)

    def serve(line, file="", **options):
        (tmp_path / "c.yaml").write_text(file)
        result = kvrelay("serve", "--config", "c.yaml", *shlex.split(line), **options)
        result.config = started.pop() if started else None
        return result

    return serve


@pytest.fixture
def apply(tmp_path):
    def apply(running, text):
        (file := tmp_path / "change.yaml").write_text(text)
        return change_config(running, (1, 1), settle_vllm_keys(read_config_file(file), pytest.fail, running))

    return apply


def with_vllm(**settings):
    return load_settings({"model": "m", "engine": "vllm", **settings}, {}, "the file")


def test_our_settings_become_vllms_arguments_and_the_users_follow():
    assert engine_arguments(with_vllm(), "decode") == ["--tensor-parallel-size", "1", "--max-model-len", "auto"]
    config = with_vllm(
        decode_tensor_parallel_size=2, dtype="half", load_format="dummy", max_model_len="1k", block_size=16,
        kv_blocks=9, max_num_seqs=3, trust_remote_code=True, async_scheduling=False, vllm_args="-q fp8",
        decode_vllm_args="-dp=4 --pipeline_parallel_size 3 -dcp 2", prefill_vllm_args="--max-num-batched-tokens 99",
    )  # fmt: skip
    assert shlex.join(engine_arguments(config, "decode")) == (
        "--tensor-parallel-size 2 --load-format dummy --dtype float16 --max-model-len 1000 --block-size 16 "
        "--num-gpu-blocks-override 9 --max-num-seqs 3 --trust-remote-code --no-async-scheduling -q fp8 "
        "-dp=4 --pipeline_parallel_size 3 -dcp 2"
    )
    assert (config.devices_of("prefill"), config.devices_of("decode")) == (1, 24)


def test_a_block_size_is_passed_on_only_while_it_is_given(apply):
    unset = apply(with_vllm(), "router: random")
    given = apply(apply(unset, "block-size: 16"), "max-num-seqs: null")
    for config, is_passed in ((unset, False), (given, True), (apply(given, "block-size: null"), False)):
        stored = pickle.loads(pickle.dumps(config)).model_copy(update={"device": "cpu"})
        assert ("--block-size" in engine_arguments(stored, "decode")) == is_passed
    assert worker_settings(unset) != worker_settings(given) and settings_digest(unset) != settings_digest(given)


@pytest.mark.parametrize(
    "value",
    [
        """--enforce-eager \\\n  # Drafts.\n  -sc '{"a": 1}' \\\r\n --new-flag x y""",
        """--enforce-eager \\ -sc '{"a": 1}' \\ --new-flag x y \\""",
        ["--enforce-eager", "-sc", '{"a": 1}', "--new-flag x y"],
    ],
)
def test_pasted_lines_and_lists_are_read(value):
    words = ["--enforce-eager", "-sc", '{"a": 1}', "--new-flag", "x", "y"]
    assert with_vllm(vllm_args=value).vllm_args_of("decode") == words


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("--hf-token 'secret", "quote that is not closed"),
        ("--hf-token secret", "--hf-token is refused.*HF_TOKEN"),
        ("--api-key=secret", "own --api-key"),
        ("vllm serve m", "'vllm' is not a flag"),
        ("--enforce-eager true", "'true' belongs to no flag"),
        ("-q fp8 m", "'m' belongs to no flag"),
        ("--kv-cache-dtype", "needs a value"),
        ("\u2014enforce-eager", "typographic"),
        ("-sc \u2018{}\u2019", "typographic"),
        ("""-sc '{"model": "./draft"}'""", "relative path"),
        ('-sc {"method": "mtp"}', "not JSON.*single quotes"),
        *((f"-dp {size}", "-dp takes a whole number") for size in ("", "0", "-1", "2.0", "two")),
        ("-n2", "not one of vLLM's short flags"),
        ("-tp 2", "own --tensor-parallel-size"),
        ("--max_model_len=9", "own --max-model-len"),
        ("--no-trust-remote-code", "own --trust-remote-code"),
        ("--load-format dummy", "own --load-format"),
        ("--num-gpu-blocks-override 9", "own --kv-blocks is set too"),
        ("--kv-cache-memory-bytes 1G", "own --kv-blocks is set too"),
        ("--structured-outputs-config.backend xgrammar", "llguidance"),
        ("-dpl 1", "--data-parallel-size-local is refused"),
        ("--no-enable-prefix-caching", "always cached"),
        ("--enable-lora", "--enable-lora is refused.*--lora-modules"),
        ("--max-loras 2", "own --max-loras"),
        ("--max_lora_rank=8", "own --max-lora-rank"),
        ("--limit-mm-per-prompt.image 2", "own --limit-mm-per-prompt"),
        ("--allowed-media-domains a.example", "own --allowed-media-domains"),
        ("--runner pooling", "only generates text"),
        ("--kv-offloading-size 4", "--disagg never"),
        ("--ssl-keyfile k", "HTTP server"),
        ("--config f.yaml", "own --config"),
    ],
)
def test_bad_arguments_are_refused_by_name(text, words):
    with pytest.raises(StartupError, match=words) as error:
        with_vllm(decode_vllm_args=text, kv_blocks=9)
    assert "'decode_vllm_args' in the file" in str(error.value) and "secret" not in str(error.value)


def test_arguments_that_fight_nothing_are_accepted():
    text = "--runner generate --enable-prefix-caching --kv-offloading-size 4 --block-size 64 --load-format pt -O3"
    assert with_vllm(vllm_args=text, disagg="never").vllm_args == text


@pytest.mark.parametrize(
    ("line", "passed"),
    [
        ("m --quantization fp8 -ep --data_parallel_size=8", "--quantization fp8 -ep --data_parallel_size 8"),
        ("--enforce-eager m --cudagraph-capture-sizes 1 2", "--enforce-eager --cudagraph-capture-sizes 1 2"),
        ("-O3 m -cc.pass_config.a_b=true --dp 2", "-O3 -cc.pass_config.a_b true -dp 2"),
        ("""m --hf-overrides '{"a": "it s"}'""", """--hf-overrides '{"a": "it s"}'"""),
        ("m -q awq --vllm-args '-q fp8 -ep' --vllm-args --no-async-scheduling", "-q awq -ep --no-async-scheduling"),
        ("m -cc.custom_ops+ a -cc.custom_ops+ b", "-cc.custom_ops+ a -cc.custom_ops+ b"),
        ("m --kv-cache-dtype fp8_e5m2 --quantization=awq", "--kv-cache-dtype fp8_e5m2 --quantization awq"),
        ("m --max-cpu-loras 32 --fully-sharded-loras", "--max-cpu-loras 32 --fully-sharded-loras"),
        ("m --vllm-args '--language-model-only --skip-mm-profiling'", "--language-model-only --skip-mm-profiling"),
        ("m --load-format fastsafetensors", "--load-format fastsafetensors"),
    ],
)
def test_the_engines_flags_are_passed_on(serve, line, passed):
    result = serve(f"{line} --engine vllm")
    assert (result.stderr, result.config.model, result.config.vllm_args) == ("", "m", passed)


def test_the_engine_may_come_from_a_variable_or_the_file_whose_keys_are_passed_on_too(serve, apply):
    assert serve("m -q fp8", env={"KVRELAY_ENGINE": "vllm"}).config.vllm_args == "-q fp8"
    file = "engine: vllm\nvllm-args: -ep\nseed: 1\nenforce_eager: no\nspeculative-config: {a: {b: 3}}\n"
    config = serve("m --seed 2", file).config
    assert config.vllm_args == """--seed 2 --no-enforce-eager --speculative-config '{"a": {"b": 3}}' -ep"""
    assert apply(config, "enforce-eager: false").vllm_args == config.vllm_args
    changed = apply(config, "enforce-eager: true\nspeculative-config: null")
    assert changed.vllm_args == "--seed 2 --enforce-eager -ep"


def test_the_formats_in_a_file_or_a_variable_are_passed_on_and_can_be_changed(serve, apply):
    config = serve("m", "engine: vllm\nquantization: awq", env={"KVRELAY_KV_CACHE_DTYPE": "fp8_e5m2"}).config
    assert (config.vllm_args, config.quantization) == ("--quantization awq --kv-cache-dtype fp8_e5m2", None)
    assert apply(config, "q: null\nkv-cache-dtype: fp8").vllm_args == "--kv-cache-dtype fp8"


def test_a_server_flag_is_still_only_noted(serve):
    result = serve("m --engine vllm --enable-auto-tool-choice --enable-prefix-caching --enable-lora")
    assert result.config.vllm_args is None and result.stderr.count("is not needed") == 3


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("--engine vllm --max-num-seq 2", "No such option.*--max-num-seqs"),
        ("--engine vllm --lora-target-modules o_proj", "applied whole"),
        ("--engine vllm --image-cache-tokens 9", "--image-cache-tokens is refused.*its own cache"),
        ("--engine vllm -dp 0", "-dp takes a whole number"),
        ("--engine vllm --transfer tcp", "--transfer tcp is refused"),
        ("--engine vllm --require-fast-transfer", "--require-fast-transfer is refused"),
        ("--vllm-python p", "--vllm-python has no effect without --engine vllm"),
        ("--quantization awq", "a quantised checkpoint needs no flag. With --engine vllm"),
        ("--kv-cache-dtype fp8_e5m2", "'fp8_e5m2' for --kv-cache-dtype.*'auto' or 'fp8'"),
        ("--engine sim -q int8", "--quantization has no effect with --engine sim"),
        ("--engine sim --kv-cache-dtype fp8", "--kv-cache-dtype has no effect with --engine sim"),
        ("--default-mm-loras", r"applied whole.*--max-lora-rank\.$"),
        ("--allowed-local-media-path", "No URL reads a local file"),
    ],
)
def test_a_mistake_names_the_flag(serve, line, words):
    result = serve(f"m {line}")
    assert result.config is None and re.search(words, result.stderr)


def test_a_change_is_checked_and_leaving_vllm_drops_its_settings(apply):
    running = with_vllm(vllm_args="--max-num-seqs 8")
    with pytest.raises(StartupError, match="--max-num-seqs is refused in the running --vllm-args"):
        apply(running, "max-num-seqs: 4")
    assert apply(apply(running, "load-format: pt"), "load-format: auto").vllm_args == running.vllm_args
    assert apply(running, "engine: torch").vllm_args is None
    with pytest.raises(StartupError, match="--transfer tcp is refused"):
        apply(ServeConfig(model="m", transfer="tcp"), "engine: vllm")


def test_a_replay_does_not_pass_for_one_of_vllm(tmp_path):
    (file := tmp_path / "c.yaml").write_text("engine: vllm")
    assert "cannot predict" in kvrelay("replay", "absent", "--config", str(file)).stderr
