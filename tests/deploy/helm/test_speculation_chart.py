"""The chart with the settings of speculative decoding."""

import pytest

from kvrelay.core.config_checks import check_speculation
from kvrelay.core.config_sources import load_settings
from kvrelay.core.errors import StartupError
from tests.deploy.support.chart import Refused, Release, needs_helm

pytestmark = needs_helm


def config_of(settings):
    check_speculation(config := load_settings(settings, {}, "the chart"))
    return config


def test_a_bare_off_is_off(tmp_path):
    (file := tmp_path / "values.yaml").write_text("model: m\nspeculative_method: off\n")
    for release in Release("--values", str(file)), Release("--set", "model=m,speculative-method=off"):
        assert release.args["speculative-method"] == "off"


@pytest.mark.parametrize("engine", ["torch", "vllm"])
def test_a_draft_model_is_passed_on_and_changes_no_pod(engine):
    plain = {"model": "m", "engine": engine}
    release = Release("--set", "speculative-model=org/small,num-speculative-tokens=6", values=plain)
    config = config_of(release.args)
    assert (config.speculation, config.speculative_model, config.num_speculative_tokens) == ("draft", "org/small", 6)
    assert release.cluster == Release(values=plain).cluster


def test_vllms_own_flag_is_taken_alone():
    config_of(Release(values={"model": "m", "engine": "vllm", "vllm-args": "--spec-method mtp"}).args)


@pytest.mark.parametrize(
    "values",
    [
        {"speculative-method": True},
        {"speculative-method": "draft"},
        {"speculative-method": False, "speculative-model": "d"},
        {"speculative-method": "ngram", "speculative-model": "d"},
        {"speculative-method": False, "num-speculative-tokens": 2},
        {"engine": "vllm", "num-speculative-tokens": 2},
        {"engine": "sim", "speculative-model": "d"},
        {"engine": "vllm", "speculative-method": "ngram", "vllm-args": "--speculative-config '{}'"},
        {"engine": "vllm", "speculative-model": "d", "decode-vllm-args": ["--spec-tokens", "3"]},
    ],
)
def test_the_chart_refuses_what_the_cluster_would(values):
    with pytest.raises(StartupError):
        config_of({"model": "m"} | values)
    with pytest.raises(Refused, match="speculative"):
        Release(values={"model": "m"} | values)
