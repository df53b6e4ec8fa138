"""Help, repeated flags, and vLLM's spellings."""

import re
import shlex
from importlib.metadata import version

import pytest
from typer.main import get_command

from kvrelay.cli.app import app
from kvrelay.cli.commands import serve as serve_command
from kvrelay.core.config import ServeConfig
from kvrelay.core.process import streams
from kvrelay.core.vllm import flags as vllm_flags
from tests.cli.scripted import kvrelay


@pytest.fixture
def serve(monkeypatch, tmp_path):
    """Gives the command's result, with the `settings` that it would have served with."""
    started = []
    monkeypatch.setattr(serve_command, "run_cluster", lambda config: started.append(config) or 0)
    monkeypatch.setattr(streams, "make_output_lossy", lambda: None)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model.yaml").write_text("model: m")
    (tmp_path / "port.yaml").write_text("port: 1")

    def serve(line):
        result = kvrelay("serve", *shlex.split(line))
        result.settings = started.pop().model_dump(exclude_defaults=True) if started else None
        return result

    return serve


@pytest.mark.parametrize("name", get_command(app).commands)
def test_help_lists_every_flag_whole_at_80_columns(name):
    text = kvrelay(name, "--help", env={"COLUMNS": "80"}).stdout
    assert max(map(len, text.splitlines())) <= 80
    listed = {word for line in re.findall(r"(?m)^  (-.*?)(?:  |$)", text) for word in line.replace(",", "").split()}
    options = [param for param in get_command(app).commands[name].params if param.param_type_name == "option"]
    assert {flag for option in options for flag in (*option.opts, *option.secondary_opts)} <= listed


def test_serves_help_is_grouped():
    sections = dict(re.findall(r"(?m)^(\w.*):\n((?:  .*\n)+)", kvrelay("serve", "-h").stdout))
    assert "--api-key" in sections["Address and access"] and "--kv-blocks" in sections["Memory and batching"]
    assert max(len(re.findall(r"(?m)^  -", flags)) for flags in sections.values()) <= 12


def test_the_version():
    assert kvrelay("--version").stdout == f"kvrelay {version('kvrelay')}\n"


@pytest.mark.parametrize(
    ("line", "settings"),
    [
        ("m --api-key a,b --api-key c", {"api_key": ["a,b", "c"]}),
        ("m --api-key a b --port 1 --api_key=-c_d", {"api_key": ["a", "b", "-c_d"], "port": 1}),
        ("--api-key a m", {"api_key": "a"}),
        ("--api-key a b m", {"api_key": ["a", "b"]}),
        ("--api-key a b -- m", {"api_key": ["a", "b"]}),
        ("--config port.yaml --api-key a m", {"api_key": "a", "port": 1}),
        ("--served-model-name A b --model m", {"served_model_name": ["A", "b"]}),
        ("m --model-aliases A,b --model-aliases '*'", {"model_aliases": "A,b,*"}),
        ("m --allowed-hosts a --allowed-hosts b,c", {"allowed_hosts": "a,b,c"}),
        ("m --decode-labels a=1 --decode-labels 'b=in(x,y)'", {"decode_labels": {"a": "1", "b": "in(x,y)"}}),
        ("m --port 1 --port=1 --planner --planner --model m", {"port": 1, "planner": True}),
        ("--model=m -tp 2 --max_model_len=8K", {"tensor_parallel_size": 2, "max_model_len": 8192}),
        ("m -tp=2 --num-gpu-blocks-override 9 --max-model-len -1", {"tensor_parallel_size": 2, "kv_blocks": 9}),
        ("m --chat-template --a_b", {"chat_template": "--a_b"}),
    ],
)
def test_what_a_command_line_means(serve, line, settings):
    result = serve(line)
    assert (result.settings, result.stderr) == ({"model": "m", **settings}, "")


@pytest.mark.parametrize(
    "flag",
    [
        "--enable-auto-tool-choice",
        "--enable_prefix_caching",
        "--enforce-eager",
        "--no-enforce-eager",
        "--no-enable-lora",
        "--swap-space 4",
        "-pp 1",
        "-O3",
        "-cc.mode 3",
        "--cudagraph-capture-sizes 1 2 4",
    ],
)
def test_a_flag_of_vllms_that_is_not_needed_gets_one_line(serve, flag):
    result = serve(f"{flag} m")
    assert result.settings == {"model": "m"}
    assert re.fullmatch(rf"warning: vLLM's {re.split('[ =]', flag)[0]} is not needed.*\n", result.stderr)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("m --model n", "MODEL is given more than once"),
        ("m --api-key --port 1", "--api-key needs a value"),
        ("--config model.yaml --api-key a secret", "unclear whether MODEL is among the words after --api-key"),
        ("--api-key a secret --served-model-name b c", "unclear whether MODEL"),
        ("m -pp 2", "-pp is refused.*--tensor-parallel-size"),
        ("m --calculate-kv-scales", "is refused.*the checkpoint's scales"),
        ("m --no-enable-prefix-caching", "is refused.*cache_salt"),
        ("m --hf-token secret", "is refused.*HF_TOKEN"),
        ("m --ssl-keyfile k", "is refused.*reverse proxy"),
    ],
)
def test_a_mistake_is_one_line_that_names_the_flag(serve, line, words):
    result = serve(line)
    assert result.exit_code == 2 and re.fullmatch(f"error: .*{words}.*\n", result.stderr)
    assert "secret" not in result.stderr


@pytest.mark.parametrize(
    ("line", "settings", "words"),
    [
        ("--port 1 --port 2", {"port": 2}, "--port is repeated"),
        ("-tp 4 --tensor_parallel_size 2", {"tensor_parallel_size": 2}, "--tensor-parallel-size is repeated"),
        ("--planner --no-planner", {}, "--no-planner overrides the --planner"),
        ("--config model.yaml --config port.yaml", {"port": 1}, "--config is repeated"),
    ],
)
def test_the_last_of_a_repeated_flag_counts_and_that_is_said(serve, line, settings, words):
    result = serve(f"m {line}")
    assert result.settings == {"model": "m", **settings} and re.fullmatch(f"warning: {words}.*\n", result.stderr)


@pytest.mark.parametrize(
    "line",
    [
        "chat --url ftp://a --api-key a --api-key b",
        "status --port 1 --port x",
        "scale --decode 1 --decode x",
        "doctor --name a --name _",
        "bench --url ftp://a --save a --save b",
        "bench compare absent --html b --html c",
        "replay absent --sweep --sweep 4",
        "profile m --dtype float16 --dtype x",
    ],
)
def test_no_command_drops_a_repeated_flag_silently(line):
    assert kvrelay(*line.split()).stderr.startswith(f"warning: {line.split()[-2]} is repeated")


@pytest.mark.parametrize(
    ("typed", "meant"), [("--prefil", "--prefill"), ("--enable-log-request", "--enable-log-requests")]
)
def test_a_misspelt_flag_gets_a_suggestion(serve, typed, meant):
    result = serve(f"m {typed} 2")
    assert result.exit_code == 2 and re.search(f"No such option.*{meant}", result.stderr)


def test_vllms_config_file_is_read_as_its_flags_are(serve, tmp_path):
    (file := tmp_path / "vllm.yaml").write_text("model: m\napi_server_count: 2\nenforce-eager: true\nseed: 0\n")
    result = serve("--config vllm.yaml")
    assert result.settings == {"model": "m", "frontends": 2}
    assert re.findall(r"warning: vLLM's '(.*)' in vllm.yaml is not needed", result.stderr) == ["enforce-eager", "seed"]
    file.write_text("model: m\nenable-prefix-caching: yes\nenforce-eager: On\nenable-lora: no\nquantization: null\n")
    assert serve("--config vllm.yaml").settings == {"model": "m"}
    file.write_text("model: m\nenable-prefix-caching: false\n")
    assert "'enable-prefix-caching' in vllm.yaml is refused" in serve("--config vllm.yaml").stderr


def test_the_formats_are_set_in_vllms_spellings_too(serve):
    result = serve("-q int8 m --kv_cache_dtype=fp8_e4m3")
    assert (result.stderr, result.settings) == ("", {"model": "m", "quantization": "int8", "kv_cache_dtype": "fp8"})


def test_vllms_names_stand_for_settings():
    assert {name.replace("-", "_") for name in vllm_flags.RENAMED.values()} <= ServeConfig.model_fields.keys()


def test_a_client_takes_the_first_key_of_serves_list(server):
    server.key = "a,b"
    assert server.run("chat", "--quick", "Hi", env={"KVRELAY_API_KEY": '["a,b", "c"]'}).exit_code == 0
