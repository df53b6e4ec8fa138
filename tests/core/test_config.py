import pytest

from kvrelay.core.config_checks import check_tiers
from kvrelay.core.config_sources import load_config
from kvrelay.core.errors import StartupError


def test_a_flag_beats_a_variable_which_beats_the_file(tmp_path):
    (file := tmp_path / "c.yaml").write_text("model: m\nport: 1\nprefill: 1\nblock-size: 8\nmax_num_seqs: 3\n")
    config = load_config({"port": "3", "prefill": None}, {"KVRELAY_PORT": "2", "KVRELAY_PREFILL": "0"}, file)
    assert (config.port, config.prefill, config.block_size, config.max_num_seqs) == (3, 0, 8, 3)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_loads(encoding, tmp_path):
    (file := tmp_path / "c.yaml").write_bytes("model: 模型\r\nport: 9\r\n".encode(encoding))
    assert (load_config({}, {}, file).model, load_config({}, {}, file).port) == ("模型", 9)


def test_a_files_values_mean_what_they_would_as_flags(tmp_path):
    text = "model: no\napi-key: 0123\nrevision: 1.10\nport: 0800\nkv-blocks:\ntrust-remote-code: yes\n"
    (file := tmp_path / "c.yaml").write_text(text + "allowed-origins: [http://a, http://b]")
    assert load_config({}, {}, file).model_dump(exclude_defaults=True) == {
        "model": "no",
        "api_key": "0123",
        "revision": "1.10",
        "port": 800,
        "trust_remote_code": True,
        "allowed_origins": "http://a,http://b",
    }


def test_a_file_in_a_legacy_code_page_is_refused_with_the_cause(tmp_path):
    (file := tmp_path / "c.yaml").write_bytes("model: modèle".encode("cp1252"))
    with pytest.raises(StartupError, match=r"c\.yaml.*(?i:utf-8|invalid continuation byte)"):
        load_config({}, {}, file)


@pytest.mark.parametrize("given", ["https://A.example/, http://b:81", '["https://a.example", "http://b:81"]'])
def test_origins_come_with_commas_or_as_a_list(given):
    config = load_config({"model": "m", "allowed_origins": given}, {})
    assert config.allowed_origins == "https://a.example,http://b:81"


@pytest.mark.parametrize("given", ["[::2], LLM.example:81", '["[::2]", "llm.example:81"]', ["[::2]", "llm.example:81"]])
def test_hosts_come_with_commas_or_as_a_list(given):
    assert load_config({"model": "m", "allowed_hosts": given}, {}).allowed_hosts == "[::2],llm.example:81"


@pytest.mark.parametrize(
    ("flag", "variable", "text", "keys"),
    [
        (["a,b", "c", "a,b"], "", "", ["a,b", "c"]),
        (None, "a,b", "", ["a,b"]),
        (None, "[a, b]", "", ["[a, b]"]),
        (None, '["a,b", "C"]', "", ["a,b", "C"]),
        (None, "", "api-key: [0123, 'a,b']", ["0123", "a,b"]),
    ],
)
def test_several_keys_come_as_a_list_and_a_comma_is_part_of_a_key(flag, variable, text, keys, tmp_path):
    (file := tmp_path / "c.yaml").write_text(text)
    assert load_config({"model": "m", "api_key": flag}, {"KVRELAY_API_KEY": variable}, file).api_keys == keys


def test_a_key_files_path_becomes_absolute_and_keeps_its_links(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", "/home/me")
    (tmp_path / "link").symlink_to("target")
    for given, path in [("link", f"{tmp_path}/link"), ("~/keys", "/home/me/keys")]:
        config = load_config({"model": "m", "api_key_file": given}, {})
        assert (config.api_key_file, config.has_api_key) == (path, True)


def test_further_served_names_and_aliases_follow_the_first_name(tmp_path):
    (file := tmp_path / "c.yaml").write_text("served-model-name: ['a,1', B]\nmodel-aliases: [Opus, 'B, gpt', '*']")
    config = load_config({"model": "m"}, {}, file)
    assert (config.model_name, config.model_names) == ("a,1", ["a,1", "B", "Opus", "gpt", "*"])


@pytest.mark.parametrize(("given", "length"), [("32k", 32000), ("32K", 32768), ("25.6k", 25600), ("-1", None)])
def test_values_may_be_written_as_for_vllm(given, length):
    config = load_config({"model": "m", "max_model_len": given, "dtype": "half", "load_format": "safetensors"}, {})
    assert (config.max_model_len, config.dtype, config.load_format) == (length, "float16", "auto")


@pytest.mark.parametrize(
    ("flags", "environ", "text", "words"),
    [
        ({"decode": "0"}, {}, "", "'0' for --decode"),
        ({"router": "fastest"}, {}, "", "--router.*least-loaded"),
        ({"drain_timeout_s": "nan"}, {}, "", "--drain-timeout-s"),
        ({}, {"KVRELAY_PORT": "tcp://x"}, "", "KVRELAY_PORT"),
        ({}, {}, "prefil: 2", "Unknown key 'prefil'.*Did you mean 'prefill'"),
        ({}, {}, "prefill: no", "'no' for 'prefill' in .*integer"),
        ({}, {}, "port: {a: 1}", "'port' in .*integer"),
        ({}, {}, "kv-blocks: 1\nkv_blocks: 2", "'kv_blocks' is in .* twice"),
        ({"allowed_origins": "app.example"}, {}, "", "--allowed-origins.*https://"),
        ({"allowed_hosts": "https://llm.example"}, {}, "", "--allowed-hosts.*looks like llm.example"),
        ({"no_api_key": True}, {"KVRELAY_API_KEY": "k"}, "", "not both.*KVRELAY_API_KEY and --no-api-key"),
        ({"api_key": "k"}, {}, "no-api-key: true", "--api-key or --no-api-key, not both.*'no-api-key' in"),
        ({"no_api_key": True}, {"KVRELAY_API_KEY_FILE": "k"}, "", "--api-key-file or --no-api-key.*_API_KEY_FILE and"),
        ({"api_key_file": ""}, {}, "", "--api-key-file.*at least 1"),
        ({}, {}, "api-key-file: ~nobody-at-all/k", "'api-key-file' in .*no home folder"),
        ({}, {}, "api-key: []", "'api-key' in .*cannot be empty"),
        ({"api_key": ["secret", ""]}, {}, "", "^Bad value for --api-key: it cannot be empty"),
        ({}, {}, "api-key: [a, [b]]", "list of texts"),
        ({"decode_labels": ["a=1", "a=2"]}, {}, "", "--decode-labels: it gives a two values"),
        ({}, {}, "- a", "key: value"),
        ({}, {}, "a: [", "not valid YAML"),
        (
            {},
            {},
            'a: 1\napi-key: "unclosed',
            r"at line 2: while scanning a quoted scalar, found unexpected end of stream\.$",
        ),
        ({}, {}, "api-key: *starred", r"needs quotes\.$"),
        ({"model": None}, {}, "", "No model"),
    ],
)
def test_an_error_names_the_setting_and_its_source(flags, environ, text, words, tmp_path):
    (file := tmp_path / "c.yaml").write_text(text)
    with pytest.raises(StartupError, match=words):
        load_config({"model": "m"} | flags, environ, file)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"kv_host_gb": 1, "kv_host_blocks": 0}, "--kv-host-gb and --kv-host-blocks each size"),
        ({"kv_disk_gb": 1}, "--kv-disk-gb has no effect without --kv-disk-dir"),
        ({"engine": "sim", "kv_host_gb": 1}, "--kv-host-gb is refused with --engine sim"),
        ({"engine": "sim", "kv_disk_dir": "cache"}, "--kv-disk-dir is refused with --engine sim"),
        ({"engine": "vllm", "kv_host_blocks": 8}, "--kv-host-blocks is refused with --engine vllm.*offloading"),
        ({"engine": "vllm", "kv_disk_dir": "cache"}, "--kv-disk-dir is refused with --engine vllm"),
    ],
)
def test_a_tier_that_would_not_be_obeyed_is_refused_by_name(flags, words):
    with pytest.raises(StartupError, match=words):
        check_tiers(load_config({"model": "m"} | flags, {}, None))
