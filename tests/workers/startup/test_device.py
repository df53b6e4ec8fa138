"""A GPU that cannot serve stops the start, and the message says what to change."""

import warnings
from types import SimpleNamespace

import pytest
import torch

from kvrelay.core.config import ServeConfig
from kvrelay.core.errors import StartupError
from kvrelay.deploy.runtime import actors, node
from kvrelay.workers.startup import device
from kvrelay.workers.startup.device import choose_device


@pytest.fixture
def old_driver(monkeypatch):
    def is_available():
        warnings.warn("CUDA initialization: The NVIDIA driver on your system is too old", stacklevel=1)
        return False

    monkeypatch.setattr(torch.cuda, "is_available", is_available)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(device, "driver_version", lambda: "550.54.15")


def card(monkeypatch, name, major, minor):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    properties = SimpleNamespace(name=name, major=major, minor=minor)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: properties)


@pytest.mark.parametrize("actor", [actors.WorkerActor, actors.RankActor])
def test_a_gpu_from_ray_that_torch_cannot_use_stops_every_rank(old_driver, monkeypatch, actor, tmp_path):
    launch = SimpleNamespace(config=ServeConfig(model="m"), pinned=[], adapters=[], is_draft_unchecked=False)
    monkeypatch.setattr(node, "scratch", lambda: tmp_path)
    monkeypatch.setattr(node, "settle_in", lambda launch, **_: launch)
    monkeypatch.setattr(node, "own_gpu", lambda: "3")
    monkeypatch.setattr(node, "address", lambda: "10.0.0.7")
    monkeypatch.setattr(actors.gc, "disable", lambda: None)
    words = r"GPU 3 of 10\.0\.0\.7.*CUDA 13\.0, which needs driver 580.*is 550\.54\.15.*too old.*--device cpu"
    with pytest.raises(StartupError, match=words):
        actor.__new__(actor).create(launch, "decode", SimpleNamespace(size=1), 1)


def test_a_build_without_cuda_is_named_as_the_cause(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", None)
    assert choose_device("auto").type == "cpu"
    with pytest.raises(StartupError, match="built without CUDA"):
        choose_device("cuda")


@pytest.mark.parametrize("choice", ["auto", "cuda"])
def test_a_card_older_than_ampere_is_refused_by_name(monkeypatch, choice):
    card(monkeypatch, "Tesla T4", 7, 5)
    with pytest.raises(StartupError, match=r"Tesla T4 has compute capability 7\.5.*8\.0"):
        choose_device(choice)
    assert choose_device("cpu").type == "cpu"
    card(monkeypatch, "NVIDIA A100", 8, 0)
    assert choose_device(choice) == torch.device("cuda", 0)
