"""What a launch pins of each adapter, and which changes leave the workers running."""

import shutil
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file

from kvrelay.core.checkpoints import hub
from kvrelay.core.config import ServeConfig
from kvrelay.core.config_changes import change_config
from kvrelay.core.errors import StartupError
from kvrelay.deploy.launch.launch_config import prepare
from kvrelay.deploy.launch.pinned_adapters import describe_adapter_changes
from tests.support.adapters import pinned, quick_adapter
from tests.support.checkpoints import make_checkpoint


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("model"))


@pytest.fixture
def start(model):
    return lambda **settings: prepare(ServeConfig(model=str(model), engine="sim", **settings))


def changed(running, **settings):
    named = {field: (value, field) for field, value in settings.items()}
    return prepare(change_config(running.config, (1, 1), named), [running, running], named)


def test_a_folder_is_pinned_by_its_whole_path_and_read_again_only_if_it_is_named(start, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    a, b = quick_adapter(tmp_path / "runs/a"), quick_adapter(tmp_path / "b", seed=1)
    running = start(lora_modules="a=runs/a,b=~/b")
    assert running.adapters == [pinned(a), pinned(b)]

    quick_adapter(a, seed=2)
    shutil.rmtree(b)
    assert changed(running, max_num_seqs=3).adapters == running.adapters
    again = changed(running, lora_modules="a=runs/a,c=runs/a")
    assert again.identity == running.identity and again != running
    assert dict(describe_adapter_changes(running.adapters, again.adapters)) == {
        "a": f"replaced, from {a}",
        "c": f"added, from {a}",
        "b": "removed",
    }


def test_the_room_grows_to_the_highest_rank_and_no_worker_restarts_to_shrink_it(start, tmp_path):
    small, large = (f"a={quick_adapter(tmp_path / str(rank), rank=rank)}" for rank in (4, 24))
    none, first = start(), start(lora_modules=small)
    assert (none.lora_room, first.lora_room, start(max_loras=2).lora_room) == (None, (8, 16), (2, 16))
    assert changed(none, lora_modules=small).identity == first.identity != none.identity

    grown = changed(first, lora_modules=large)
    assert (grown.worker_config.lora_rank, grown.config.max_lora_rank) == (24, None)
    assert grown.identity != first.identity
    for settings in {"lora_modules": small}, {"lora_modules": None}, {"max_loras": 8}, {"max_lora_rank": 24}:
        assert changed(grown, **settings).identity == grown.identity
    # Workers that are replaced anyway get what a new start would give them.
    assert changed(grown, lora_modules=None, max_num_seqs=3).lora_room is None
    assert changed(grown, lora_modules=small, max_lora_rank=8).lora_room == (8, 8)
    with pytest.raises(StartupError, match=r"adapter a: .* Give --max-lora-rank 24\."):
        changed(grown, max_lora_rank=16)


def test_a_rank_that_no_slot_can_hold_is_refused(start, tmp_path):
    with pytest.raises(StartupError, match=r"rank is 513, .* at most 512\. To serve it, merge"):
        start(lora_modules=f"a={quick_adapter(tmp_path, rank=513)}")


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_values_that_are_not_finite_replace_no_adapter(start, tmp_path, dtype):
    def write(factor, value):
        tensors = load_file(file := quick_adapter(tmp_path) / "adapter_model.safetensors")
        tensors = {name: tensor.to(dtype, copy=True) for name, tensor in tensors.items()}
        tensors[f"base_model.model.model.layers.0.self_attn.v_proj.lora_{factor}.weight"][-1, -1] = value
        save_file(tensors, file)
        return f"a={tmp_path}"

    running = start(lora_modules=write("A", torch.finfo(dtype).min))
    for factor, value in ("A", torch.nan), ("B", torch.inf), ("B", -torch.inf):
        with pytest.raises(StartupError, match=r"adapter a: .*v_proj has values that are NaN or infinite"):
            changed(running, lora_modules=write(factor, value))


def test_a_rank_that_a_change_leaves_idle_waits_for_the_next_adapter(start, tmp_path):
    running = start(lora_modules=f"a={quick_adapter(tmp_path)}", max_lora_rank=64)
    emptied = changed(running, lora_modules=None)
    assert emptied.identity == changed(emptied, lora_modules=f"b={tmp_path}").identity == running.identity


@pytest.mark.parametrize(
    ("settings", "restarts"),
    [
        ({"limit_mm_per_prompt": "image=2", "max_image_pixels": 9, "allowed_media_domains": "a.example"}, False),
        ({"limit_mm_per_prompt": "image=0"}, True),
        ({"image_cache_tokens": 99}, True),
    ],
)
def test_workers_depend_only_on_whether_images_are_on_and_on_their_cache(start, settings, restarts):
    running = start()
    assert (changed(running, **settings).identity != running.identity) == restarts


def test_a_hub_name_keeps_its_commit_until_another_revision_is_named(start, tmp_path):
    snapshots, newest = tmp_path / "models--org--a/snapshots", "1"
    for commit in "12":
        quick_adapter(snapshots / commit, seed=int(commit))
    with mock.patch.object(hub, "_download", lambda _, revision, *__: snapshots / (revision or newest)):
        running, newest = start(lora_modules="a=org/a"), "2"
        assert [(it.source, it.revision) for it in running.adapters] == [("org/a", "1")]
        assert changed(running, lora_modules="a=org/a").adapters == running.adapters
        assert changed(running, lora_modules="a=org/a@2").adapters[0].digest == pinned(snapshots / "2").digest
        with pytest.raises(StartupError, match="org/a does not have both"):
            changed(running, lora_modules="a=org/a@empty")


def test_kept_adapters_are_checked_against_a_new_model(start, tmp_path):
    running = start(lora_modules=f"a={quick_adapter(tmp_path / 'a')}")
    other = make_checkpoint(tmp_path / "other", files={"config.json": {"hidden_size": 32, "num_attention_heads": 2}})
    with pytest.raises(StartupError, match=r"adapter a: .* has 16 inputs"):
        changed(running, model=str(other))
    quick_adapter(tmp_path / "a", {"hidden_size": 32})
    with pytest.raises(StartupError, match=r"has changed .* Give lora-modules"):
        changed(running, model=str(other))
    assert changed(running, model=str(other), lora_modules=running.config.lora_modules).adapters != running.adapters


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("{}/gone", "there is no folder"),
        ("{}/a/adapter_config.json", "is a file"),
        ("{}", "has no adapter_config.json"),
    ],
)
def test_a_wrong_path_is_named(start, tmp_path, source, words):
    quick_adapter(tmp_path / "a")
    with pytest.raises(StartupError, match=f"adapter b: .*{words}"):
        start(lora_modules={"b": source.format(tmp_path)})
