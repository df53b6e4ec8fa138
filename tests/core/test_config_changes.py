"""What `kvrelay apply` makes of a file and the running settings."""

import pytest

from kvrelay.core.config import ServeConfig
from kvrelay.core.config_changes import change_config, describe_changes
from kvrelay.core.config_checks import check_planner
from kvrelay.core.config_sources import read_config_file
from kvrelay.core.errors import StartupError


@pytest.fixture
def change(tmp_path):
    def run(text, sizes=(1, 1), encoding="utf-8", **running):
        (file := tmp_path / "change.yaml").write_bytes(text.encode(encoding))
        return change_config(ServeConfig(model="m", **running), sizes, read_config_file(file))

    return run


def test_an_unnamed_setting_is_kept_and_null_resets_one(change):
    running = {"max_num_seqs": 8, "block_size": 32, "dtype": "float16", "decode_labels": "a=in(b,c)", "api_key": "k"}
    running |= {"allowed_origins": "https://a.example,https://b.example", "served_model_name": ["a,b", "c"]}
    config = change("max-num-seqs: null\nblock_size:\nrouter: random\n", **running)
    del running["max_num_seqs"], running["block_size"]
    assert config == ServeConfig(model="m", router="random", prefill=1, decode=1, **running)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_from_windows_is_read_as_a_clean_one(change, encoding):
    assert change("# Keys\r\napi-key: 0123 \r\n\r\n", encoding=encoding).api_keys == ["0123"]


@pytest.mark.parametrize("text", ["api-key: null", "api-key:", "api-key:\nno-api-key: false", "api-key: ''"])
def test_only_no_api_key_removes_a_key(change, text):
    with pytest.raises(StartupError, match=r"no-api-key: true|cannot be empty"):
        change(text, api_key="k")
    assert change("no-api-key: false", api_key="k").api_keys == ["k"]
    assert not change("no-api-key: yes", api_key="k", api_key_file="/keys").has_api_key


def test_a_key_ends_no_api_key_and_a_key_file_can_take_a_keys_place(change):
    config = change("api-key: k", no_api_key=True)
    assert (config.api_keys, config.no_api_key) == (["k"], False)
    assert change("api-key:\napi-key-file: /keys", api_key="k").api_keys == []
    with pytest.raises(StartupError, match="not both"):
        change("api-key: k\nno-api-key: true")
    with pytest.raises(StartupError, match="no-api-key: true"):
        change("api-key-file: null", api_key_file="/keys")


def test_pools_keep_the_sizes_that_they_have_come_to(change):
    assert (config := change("decode: 4", sizes=(3, 2))).prefill == 3 and config.decode == 4
    with_planner = {"planner": True, "max_devices": 8}
    assert change("itl-target-ms: 20", sizes=(3, 2), **with_planner).device_bounds == (2, 8)
    check_planner(config := change("planner: false", sizes=(3, 2), **with_planner))
    assert (config.prefill, config.decode) == (3, 2)


@pytest.mark.parametrize(("text", "words"), [("model:", "Name a model"), ("planner: maybe", "'planner' in")])
def test_a_bad_value_names_its_key(change, text, words):
    with pytest.raises(StartupError, match=words):
        change(text)


def test_changes_are_described_without_a_key():
    old, new = ServeConfig(model="m", api_key="first"), ServeConfig(model="m", api_key="second", max_num_seqs=4)
    assert dict(describe_changes(old, new)) == {"api-key": "changed", "max-num-seqs": "default -> 4"}


def test_giving_vllm_our_default_block_size_is_a_change():
    left, given = (ServeConfig(model="m", engine="vllm", **size) for size in ({}, {"block_size": 16}))
    assert list(describe_changes(left, given)) == [("block-size", "default -> 16")]
