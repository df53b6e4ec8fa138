"""What the three settings of speculative decoding come to, and which of them are refused together."""

import pytest

from kvrelay.core.config import ServeConfig
from kvrelay.core.config_changes import change_config
from kvrelay.core.config_sources import load_config, load_settings, read_config_file
from kvrelay.core.errors import StartupError
from kvrelay.deploy.launch.launch_config import prepare

DRAFTING = {"speculative_method": "draft", "speculative_model": "d", "num_speculative_tokens": 3}


def config_of(settings):
    return load_settings({"model": "./no/such/model"} | settings, {}, "the file")


@pytest.mark.parametrize(
    ("settings", "method"),
    [
        ({}, "ngram"),
        ({"speculative-model": "d"}, "draft"),
        ({"speculative-method": False}, "off"),
        ({"engine": "sim"}, "off"),
        ({"engine": "sim", "speculative-method": "ngram"}, "ngram"),
        ({"engine": "vllm"}, "off"),
        ({"engine": "vllm", "speculative-model": "d"}, "draft"),
    ],
)
def test_what_the_method_comes_to(settings, method):
    assert config_of(settings).speculation == method


@pytest.mark.parametrize("word", ["off", "'off'", "false"])
def test_a_bare_off_in_a_file_is_off(tmp_path, word):
    (file := tmp_path / "c.yaml").write_text(f"model: m\nspeculative-method: {word}\n")
    assert load_config({}, {}, file).speculation == "off"
    assert load_config({}, {"KVRELAY_SPECULATIVE_METHOD": "ngram"}, file).speculation == "ngram"


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"speculative-method": True}, "Bad value True for 'speculative-method'"),
        ({"num-speculative-tokens": 0}, "Bad value 0 for 'num-speculative-tokens'"),
        ({"speculative-method": "draft"}, "Name one with --speculative-model"),
        ({"speculative-method": "off", "speculative-model": "d"}, "--speculative-model has no effect"),
        ({"speculative-method": "ngram", "speculative-model": "d"}, "--speculative-model has no effect"),
        ({"speculative-method": "off", "num-speculative-tokens": 2}, "--num-speculative-tokens has no effect"),
        ({"engine": "sim", "num-speculative-tokens": 2}, "auto, which is off with --engine sim"),
        ({"engine": "vllm", "num-speculative-tokens": 2}, "auto, which is off with --engine vllm"),
        ({"engine": "sim", "speculative-model": "d"}, "--speculative-model is refused with --engine sim"),
        ({"engine": "sim", "speculative-method": "draft"}, "--speculative-method draft is refused with --engine sim"),
        ({"speculative-config": "{}"}, "Use --speculative-method, .*With --engine vllm, the flag is passed on"),
        ({"engine": "vllm", "speculative-method": "off", "speculative-config": "{}"}, "method is set too"),
        ({"engine": "vllm", "speculative-model": "d", "decode-vllm-args": "-sc.method mtp"}, "model is set too"),
        ({"engine": "vllm", "num-speculative-tokens": 2, "vllm-args": "--spec-tokens 3"}, "tokens is set too"),
    ],
)
def test_a_contradiction_is_refused_before_the_model_is_looked_for(settings, words):
    with pytest.raises(StartupError, match=words):
        prepare(config_of(settings))


def test_vllms_own_flag_goes_with_auto():
    config = config_of({"engine": "vllm", "speculative-method": "auto", "speculative-config": "{}"})
    assert (config.speculation, config.vllm_args) == ("off", "--speculative-config '{}'")


@pytest.mark.parametrize(
    ("text", "kept"),
    [
        ("router: random", ("d", 3)),
        ("speculative-method: auto", ("d", 3)),
        ("speculative-method: ngram", (None, 3)),
        ("speculative-method: off", (None, None)),
        ("speculative-method: off\nspeculative-model: e", ("e", None)),  # Which `prepare` refuses.
    ],
)
def test_a_change_of_method_resets_the_running_settings_that_it_has_no_use_for(tmp_path, text, kept):
    (file := tmp_path / "change.yaml").write_text(text)
    config = change_config(ServeConfig(model="m", **DRAFTING), (1, 1), read_config_file(file))
    assert (config.speculative_model, config.num_speculative_tokens) == kept
