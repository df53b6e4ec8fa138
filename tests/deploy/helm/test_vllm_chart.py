"""The chart and the image with `engine: vllm`."""

import re

import pytest

from kvrelay.core.config_sources import load_settings
from kvrelay.core.vllm.environment import NEWEST, OLDEST
from tests.deploy.support.chart import CHART, Refused, Release, needs_helm

VLLM = {"model": "m", "engine": "vllm"}


def image_targets():
    """The text of each, in order."""
    return re.split(r"^FROM ", (CHART.parents[1] / "Dockerfile").read_text(), flags=re.M)


def pods(release, group):
    return release.groups[group]["replicas"], release.container(group)["resources"]["limits"]["nvidia.com/gpu"]


def test_the_vllm_image_has_an_accepted_vllm_and_is_not_the_default_target():
    head, vllm, default = image_targets()
    assert OLDEST <= tuple(map(int, re.search(r"VLLM_IMAGE=\S+:v(\d+)\.(\d+)\.\d+$", head, re.M).groups())) <= NEWEST
    assert vllm.startswith("${VLLM_IMAGE} AS vllm\n") and default.startswith("python:")


def test_the_vllm_image_has_what_the_chart_needs_of_the_default_one():
    _, vllm, default = image_targets()
    needed = r"^(?:USER|WORKDIR|RUN cp|RUN echo) .*|setcap .*|useradd .*|\bwget\b(?= ibverbs)|procps|HF_HOME=\S+"
    assert re.findall(needed, vllm, re.M) == re.findall(needed, default, re.M)
    assert "\nENTRYPOINT []\n" in vllm and "NVIDIA_VISIBLE_DEVICES=void" in vllm  # The base sets both.


@needs_helm
class TestRendering:
    def test_the_interpreter_is_the_images_unless_one_is_named(self):
        python = Release(values=VLLM).args["vllm-python"]
        assert f'check_vllm("{python}"' in image_targets()[1]
        assert Release(values=VLLM | {"vllm_python": "/opt/python"}).args["vllm-python"] == "/opt/python"

    @pytest.mark.parametrize(
        ("both", "decode", "sizes"),
        [
            ("--data-parallel-size 2", None, (4, 4)),
            ("-dp=2 --enable-expert-parallel", "--data_parallel_size '4'", (4, 8)),
            ("--pipeline-parallel-size=2", '-pcp "2" -dcp 2', (4, 8)),
            (["-dp", 2, "--hf-overrides", """{"a": "it's -pp 4"}"""], ["--pipeline-parallel-size 2"], (4, 8)),
            ("""--hf-overrides '{"a": " -dp 4 "}' --seed=4""", "# Don't: -dp 3\n-dp \\\n  2", (2, 4)),
        ],
    )
    def test_a_pod_has_the_devices_that_kvrelay_counts(self, both, decode, sizes):
        values = {"tensor-parallel-size": 2, "disagg": "never", "vllm-args": both, "decode-vllm-args": decode}
        release = Release(values=VLLM | values)
        config = load_settings(release.args, {}, "the chart")
        assert (config.devices_of("prefill"), config.devices_of("decode")) == sizes
        assert (pods(release, "prefill"), pods(release, "decode")) == ((1, sizes[0]), (1, sizes[1]))

    def test_a_worker_spans_pods_that_can_each_compile(self):
        values = {"decode": 2, "decode-vllm-args": "-dp 16", "pods": {"decode": {"devices": 8}}}
        release = Release(values=VLLM | values)
        assert (pods(release, "prefill"), pods(release, "decode")) == ((1, 1), (4, 8))
        mounts = {it["mountPath"]: it["name"] for it in release.container("decode")["volumeMounts"]}
        home = {"name": mounts[release.env("decode")["HOME"]], "emptyDir": {}}
        assert home in release.groups["decode"]["template"]["spec"]["volumes"]
        assert "HOME" not in release.env("head")  # Ray must find the image's ray_bootstrap_config.yaml.

    def test_arguments_that_change_no_size_change_no_pod(self):
        assert Release(values=VLLM | {"vllm-args": "--kv-cache-dtype fp8"}).cluster == Release(values=VLLM).cluster

    @pytest.mark.parametrize(
        ("values", "message"),
        [
            ({"engine": "torch", "vllm-python": "/p"}, "vllm-python has no effect without engine: vllm"),
            ({"engine": "sim", "decode-vllm-args": "-dp 2"}, "decode-vllm-args has no effect"),
            ({"vllm-args": "-dp two"}, "-dp in vllm-args needs a whole number"),
            ({"vllm-args": "--data-parallel-size"}, "--data-parallel-size in vllm-args needs a whole number"),
            ({"prefill-vllm-args": "--seed '1"}, "prefill-vllm-args has a quotation mark"),
            ({"decode-vllm-args": "-dp 16"}, "Set pods.decode.devices"),
            ({"vllm-args": "-dp 8", "topology": "shared"}, "Set pods.shared.devices"),
            ({"vllm-args": "-dp 3", "tensor-parallel-size": 2, "pods": {"decode": {"devices": 3}}}, "unevenly"),
            ({"transfer": "tcp"}, "transfer: tcp is refused"),
            ({"require-fast-transfer": True}, "require-fast-transfer is refused"),
        ],
    )
    def test_what_would_fail_later_is_refused_by_name(self, values, message):
        with pytest.raises(Refused, match=re.escape(message)):
            Release(values=VLLM | values)
