"""The chart with the KV cache's host and disk tiers."""

import re

import pytest

from kvrelay.core.config import ServeConfig
from kvrelay.core.config_checks import check_tiers
from kvrelay.core.config_sources import load_settings
from tests.deploy.support.chart import Refused, Release, needs_helm

pytestmark = needs_helm

EMPTY = {"kvDisk": {"volume": {"emptyDir": {}}}}
OWN = {"volumes": [{"name": "nvme", "hostPath": {"path": "/n"}}], "volumeMounts": [{"name": "nvme", "mountPath": "/n"}]}


def release_of(values):
    return Release(values={"model": "m"} | values)


def config_of(release):
    check_tiers(config := load_settings(release.args, {}, "the chart"))
    return config


def disk(**source):
    return {"kvDisk": {"volume": source}}


def volume_at(release, group, path):
    names = [it["name"] for it in release.container(group)["volumeMounts"] if it["mountPath"] == path]
    volumes = release.groups[group]["template"]["spec"]["volumes"]
    return next(({key: it[key] for key in it if key != "name"} for it in volumes if it["name"] in names), None)


@pytest.mark.parametrize("values", [{}, {"kvDisk": None}])  # The second is an older release's, with --reuse-values.
def test_there_is_no_disk_tier_by_default(values):
    release = release_of(values)
    assert config_of(release).kv_disk_dir is None and "kv-disk" not in release.text


@pytest.mark.parametrize(
    "source",
    [
        {"emptyDir": {}},
        {"emptyDir": {"sizeLimit": "10Gi"}},
        {"hostPath": {"path": "/mnt/nvme", "type": "Directory"}},
        {"persistentVolumeClaim": {"claimName": "kv"}},
    ],
)
def test_a_volume_turns_the_disk_tier_on_and_only_workers_mount_it(source):
    release = release_of(disk(**source))
    found = {group: volume_at(release, group, config_of(release).kv_disk_dir) for group in release.groups}
    assert found == {"head": None, "frontend": None, "prefill": source, "decode": source}


def test_the_volume_is_mounted_where_a_config_file_has_its_folder():
    release = release_of(EMPTY | {"topology": "shared", "kv_disk_dir": "/var/cache/kv/"})
    assert volume_at(release, "shared", config_of(release).kv_disk_dir) == {"emptyDir": {}}


def test_sizes_are_passed_on_and_change_no_pod():
    sizes = "kv-host-gb=12.5,kv-disk-gb=200"
    release = Release("--set", sizes, values={"model": "m"} | EMPTY)
    assert (config_of(release).kv_host_gb, config_of(release).kv_disk_gb) == (12.5, 200)
    assert release.cluster == release_of(EMPTY).cluster


def test_the_chart_assumes_the_default_bound_of_the_disk_tier():
    bound = ServeConfig(model="m", kv_disk_dir="/kv").disk_bytes
    release_of(disk(emptyDir={"sizeLimit": bound + 10**6}))
    with pytest.raises(Refused, match="evicted"):
        release_of(disk(emptyDir={"sizeLimit": bound}))


@pytest.mark.parametrize("resources", [{}, {"requests": {"memory": "100Gi"}}])
def test_a_worker_pod_always_has_a_limit_to_size_its_host_tier_from(resources):
    given = release_of({"pods": {"decode": {"resources": resources}}}).container("decode")["resources"]
    assert given["limits"]["memory"] == given["requests"]["memory"]


@pytest.mark.parametrize(
    "values",
    [
        {"kv-disk-dir": "/n/kv", "pods": {"all": OWN}},
        {"engine": "sim", "kv-host-blocks": 64},
        {"engine": "vllm", "kv-host-gb": 0},
        {"kv-host-gb": 100, "pods": {"all": {"resources": {"requests": {"memory": "0.2Ti"}}}}},
        {"kv-host-gb": 60, "topology": "shared", "pods": {"shared": {"devices": 8}}},  # Only two workers.
        {"kv-host-gb": 30, "prefill": 0, "tensor-parallel-size": 2, "pods": {"decode": {"devices": 1}}},
    ],
)
def test_what_can_work_is_taken(values):
    config_of(release_of(values))


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"kv-disk-dir": "/kv"}, "kv-disk-dir /kv has no volume under it"),
        ({"kv-disk-dir": "/nvme", "pods": {"all": OWN}}, "has no volume under it"),
        ({"kv-disk-dir": "/n", "pods": {"prefill": OWN}}, "in the decode pods"),
        ({"kv-disk-dir": "/dev/shm/kv"}, "shared-memory, under kv-disk-dir, is in memory"),
        (EMPTY | {"kv-disk-dir": "/cache"}, "two volumes"),
        (EMPTY | {"kv-disk-dir": "~/kv"}, "must be an absolute path"),
        ({"kv-disk-gb": 5}, "kv-disk-gb has no effect"),
        (disk(emptyDir={"medium": "Memory"}), "kvDisk.volume is in memory"),
        (disk(emptyDir={"sizeLimit": "15G"}) | {"topology": "shared"}, "lets a shared pod keep 20 GB"),
        (disk(hostPath={"path": "/n", "type": "DirectoryOrCreate"}), "Make it for user 1000"),
        (disk(persistentVolumeClaim={"claimName": "kv", "readOnly": True}), "is read-only"),
        (disk(configMap={"name": "kv"}), "is read-only"),
        (disk(emptyDir={}, hostPath={"path": "/n"}), "kvDisk"),
        (EMPTY | {"engine": "vllm"}, "kvDisk.volume is refused with engine: vllm"),
        ({"engine": "vllm", "kv-host-blocks": 64}, "kv-host-blocks is refused with engine: vllm"),
        ({"engine": "sim", "kv-host-gb": 1}, "kv-host-gb is refused with engine: sim"),
        ({"engine": "sim", "kv-disk-dir": "/cache/kv"}, "kv-disk-dir is refused with engine: sim"),
        ({"kv-host-gb": 0, "kv-host-blocks": 64}, "Give one of them"),
        ({"kv-host-gb": 26}, "takes 26 GB in each prefill pod, whose memory limit is 24Gi"),
        ({"kv-host-gb": 26, "topology": "shared"}, "takes 52 GB in each shared pod"),
        ({"kv-host-gb": 9, "pods": {"decode": {"resources": {"limits": {"memory": 8e9}}}}}, "each decode pod"),
    ],
)
def test_what_would_fail_later_is_refused_by_name(values, message):
    with pytest.raises(Refused, match=re.escape(message)):
        release_of(values)
