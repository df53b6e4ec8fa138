"""Whether a hub model fits is said before its weights are downloaded."""

from types import SimpleNamespace

import pytest
import torch

from kvrelay.benchmarks.harness.random_model import LLAMA_8B, TINY_LLAMA, write_checkpoint
from kvrelay.core.checkpoints.checkpoint import WEIGHTS_FILE, Checkpoint
from kvrelay.core.config import ServeConfig
from kvrelay.core.errors import StartupError
from kvrelay.deploy.launch.launch_config import prepare
from kvrelay.workers.startup import weights_fit
from kvrelay.workers.tensors.shard import WHOLE, Shard


def test_a_model_that_does_not_fit_is_not_downloaded(tmp_path, sized_snapshot):
    folder = write_checkpoint(tmp_path / "model", TINY_LLAMA | {"intermediate_size": 2**33})
    (folder / WEIGHTS_FILE).write_text("weights")
    with pytest.raises(StartupError, match=r"take 49,152\.00 GiB in float32 for 2 rank.*No weights were downloaded"):
        prepare(ServeConfig(model="acme/model", device="cpu", prefill=1, decode=1))
    assert not (sized_snapshot / WEIGHTS_FILE).exists()


def test_on_gpus_each_rank_must_fit_a_card_and_all_of_them_the_machine(tmp_path, monkeypatch):
    monkeypatch.setattr(weights_fit, "choose_device", lambda _: torch.device("cuda", 0))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(total_memory=12 * 2**30))
    checkpoint = Checkpoint.from_folder(write_checkpoint(tmp_path, LLAMA_8B | {"vocab_size": 256}))
    plain, halves = ServeConfig(model="8b"), [Shard(0, 2), Shard(1, 2)]
    with pytest.raises(StartupError, match=r"13\.00 GiB in bfloat16 for one rank, and a GPU has 12\.00 GiB"):
        weights_fit.check_ahead(plain, checkpoint, [WHOLE])
    weights_fit.check_ahead(plain, checkpoint, halves)
    with pytest.raises(StartupError, match=r"26\.01 GiB in bfloat16 for 4 rank"):
        weights_fit.check_ahead(plain, checkpoint, 2 * halves)
    weights_fit.check_ahead(ServeConfig(model="8b", quantization="fp8"), checkpoint, [WHOLE, WHOLE])
