"""The chart with the settings of adapters and images."""

import pytest

from kvrelay.core.config_checks import check_adapters, check_images
from kvrelay.core.config_sources import load_settings
from kvrelay.core.errors import StartupError
from tests.deploy.support.chart import Refused, Release, needs_helm

pytestmark = needs_helm

MOUNTED = {"model": "m", "adapters": {"volume": {"persistentVolumeClaim": {"claimName": "tuned"}}}}


def config_of(settings):
    config = load_settings(settings, {}, "the chart")
    check_adapters(config, config.model_fields_set)
    check_images(config, config.model_fields_set)
    return config


def test_adapters_and_images_are_passed_on_and_change_no_pod():
    values = {"lora-modules": {"a": "/adapters/a", "gone": None}, "allowed-media-domains": ["*.cdn.example"]}
    flags = "lora-modules.b=org/b@v2,max-lora-rank=64,limit-mm-per-prompt.image=4,max-image-pixels=50000000"
    release = Release("--set", flags, values=MOUNTED | values)
    config = config_of(release.args)
    assert (config.lora_modules, config.lora_rank) == ({"a": "/adapters/a", "b": "org/b@v2"}, 64)
    assert (config.max_images, config.max_image_pixels, config.media_domains) == (4, 50_000_000, ["*.cdn.example"])
    assert release.cluster == Release(values=MOUNTED).cluster

    groups = {it["groupName"]: it for it in release.cluster["workerGroupSpecs"]}
    for name, group in (groups | {"head": release.cluster["headGroupSpec"]}).items():
        pod = group["template"]["spec"]
        mount = {"name": "adapters", "mountPath": "/adapters", "readOnly": True}
        volume = {"name": "adapters"} | MOUNTED["adapters"]["volume"]
        assert (mount in pod["containers"][0]["volumeMounts"]) == (volume in pod["volumes"]) == (name != "frontend")


@pytest.mark.parametrize(
    "values",
    [
        {"max-lora-rank": 64},
        {"lora-modules": {"b": "org/b"}, "model-aliases": "a, b"},
        {"lora-modules": {"v1": {"2": "org/b"}}},
        {"allowed-media-domains": "a.example", "limit-mm-per-prompt": {"image": 0}},
        {"image-cache-tokens": 99, "engine": "vllm"},
    ],
)
def test_the_chart_refuses_what_the_cluster_would(values):
    with pytest.raises(StartupError):
        config_of({"model": "m"} | values)
    with pytest.raises(Refused, match=next(iter(values))):
        Release(values={"model": "m"} | values)


@pytest.mark.parametrize(
    "adapters",
    [
        {"a": "/adapters/a"},
        {"name": "a", "path": "/adapters/a"},
        "b=org/b, a=/adapters/a,",
        "b=org/b a=/adapters/lr=1",
        ["b=org/b", {"name": "a", "path": "/adapters/a"}],
        '[{"b": "org/b"}, "a=/adapters/a"]',
    ],
)
def test_a_folder_that_no_volume_holds_is_refused(adapters):
    with pytest.raises(Refused, match=r"modules\.a is .* head pods have no volume\. Give one in adapters\.volume"):
        Release(values={"model": "m", "lora-modules": adapters})
    assert "a" in config_of(Release(values=MOUNTED | {"lora-modules": adapters}).args).lora_modules


def test_a_tenants_adapters_must_be_names():
    def release(adapters):
        return Release(values={"model": "m", "tenants": {"t": {"keys": ["k"], "adapters": adapters}}})

    release(["a", "t-*"])
    for bad in "a, b", [{"a": 1}], [""]:
        with pytest.raises(Refused, match=r"tenants\.t\.adapters must be a list"):
            release(bad)
