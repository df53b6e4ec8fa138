"""The adapters' benchmark writes what a server takes, and refuses a run whose replies are wrong."""

from kvrelay.benchmarks.adapters import faults
from kvrelay.benchmarks.harness.random_adapter import write_adapter
from kvrelay.benchmarks.harness.random_model import TINY_LLAMA, write_checkpoint
from kvrelay.core.checkpoints.adapter import check_adapter, read_adapter
from kvrelay.core.checkpoints.checkpoint import Checkpoint
from kvrelay.core.config import ServeConfig

BASE = [("base", [1]), ("base", [2])]


def test_its_adapters_fit_the_model_and_differ(tmp_path):
    checkpoint = Checkpoint.from_folder(write_checkpoint(tmp_path / "model", TINY_LLAMA))
    one, two = (read_adapter(write_adapter(tmp_path / str(seed), TINY_LLAMA, 16, seed), "it") for seed in (1, 2))
    check_adapter(one, checkpoint, ServeConfig(model="model", max_loras=1))
    assert (one.rank, len(one.modules)) == (16, 2 * 7) and one.digest() != two.digest()


def test_a_model_must_give_one_reply_to_a_prompt_and_adapters_must_change_some():
    adapted = [("a", [3]), ("b", [2])]
    assert faults([BASE, BASE, adapted, [("a", [3]), ("c", [4])]]) == []
    assert faults([BASE, adapted, [("a", [4]), ("c", [4])]]) == ["stream 1 got different replies from a"]
    assert faults([BASE, [("base", [1]), ("base", [5])], adapted]) == ["stream 2 got different replies from base"]
    assert faults([BASE, [("a", [1]), ("b", [2])]]) == ["no adapter changed a reply"]
