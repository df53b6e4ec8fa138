"""What `kvrelay doctor` says of nodes that run vLLM."""

import shutil
from types import SimpleNamespace

import pytest

from kvrelay.cli.commands.doctor import findings
from kvrelay.core.config import ServeConfig
from kvrelay.core.protocol.membership import Member, Membership
from kvrelay.deploy.runtime.diagnostics import diagnose
from tests.core.vllm.environments import make_environment

RANK = SimpleNamespace(device_name="cuda", dtype_name="bfloat16", kernels_name="")
WORKERS = [Member("p", "prefill", "ready", "a", device="cuda:3"), Member("d", "decode", "ready", "b", device="cuda:0")]
FIT = {"rdma": "uverbs0", "rdma missed": "", "memlock": "unlimited", "shared memory mib": "2048", "niceness": "0"}


@pytest.fixture
def programs(tmp_path, monkeypatch):
    (folder := tmp_path / "bin").mkdir()
    for name in "gcc", "nvcc", "nvidia-smi":
        (folder / name).write_text('#!/bin/sh\n[ "$1" = --id=3 ] && echo "NVIDIA H200, 143771, 580.95.05"')
        (folder / name).chmod(0o755)
    for name, value in {"PATH": folder, "CUDA_HOME": tmp_path, "VLLM_CACHE_ROOT": tmp_path / "new/cache"}.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,0")
    monkeypatch.delenv("CC", raising=False)
    return folder


def facts_of(python, **settings):
    return diagnose(RANK, ServeConfig(model="m", engine="vllm", vllm_python=python, **settings)) | FIT


def said(facts, verdict):
    found = findings(Membership(WORKERS), facts)
    return [(it.subject, it.text) for it in found if it.verdict == verdict and it.subject != "links"]


def test_sound_nodes_pass_with_their_versions_and_gpus(tmp_path, programs):
    facts = facts_of(make_environment(tmp_path / "env", vllm="0.33.0", torch="2.14.0+cu130", nixl="1.6.0"))
    cluster = {"p": facts, "d": facts}
    assert said(cluster, "FAIL") == said(cluster, "note") == []
    passed = dict(said(cluster, "ok"))
    assert (passed["vllm"], passed["vllm's torch"], passed["vllm's nixl"]) == ("0.33.0", "2.14.0+cu130", "1.6.0")
    assert "(NVIDIA H200, 140 GiB, driver 580.95.05)" in passed["p"]


def test_a_node_with_another_vllm_or_with_none_fails(tmp_path, programs):
    old = facts_of(make_environment(tmp_path / "old", vllm="0.32.0"), disagg="never")
    new = facts_of(python := make_environment(tmp_path / "new", vllm="0.36.0"), disagg="never")
    assert said({"p": old, "d": new}, "FAIL") == [("vllm", "0.32.0 on p; 0.36.0 on d")]
    assert "has no NIXL" in dict(said({"p": new, "d": facts_of(python)}, "FAIL"))["b"]
    shutil.rmtree(tmp_path / "new")
    assert "does not exist" in dict(said({"p": old, "d": old, "d.1": facts_of(python) | {"node": "c"}}, "FAIL"))["c"]


def test_each_trap_is_named_once_for_its_node(tmp_path, programs, monkeypatch):
    python = make_environment(tmp_path / "env", vllm="0.32.0", torch="2.13.0", nixl="1.5.2")
    sound = facts_of(python)
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(programs / "gcc/cache"))
    (programs / "nvcc").unlink()
    (programs / "nvidia-smi").unlink()
    poor = facts_of(python) | {"rdma": "", "shared memory mib": "64"}
    cluster = {"p": sound | {"memlock": "8 MiB"}, "d": poor, "d.1": poor}
    ((node, failure),) = said(cluster, "FAIL")
    assert node == "b" and "cannot write to" in failure
    expected = [("a", "may lock 8 MiB"), ("b", "no nvcc"), ("b", "/dev/shm has 64 MiB"), ("b", "no RDMA device")]
    for (node, text), (its_node, words) in zip(said(cluster, "note"), expected, strict=True):
        assert node == its_node and words in text
