"""A cluster reads what was there at its start, or nothing."""

import asyncio
import json
import os
import shutil
import time
from functools import partial
from types import SimpleNamespace

import pytest

from kvrelay.core.checkpoints.checkpoint import WEIGHTS_INDEX, Checkpoint
from kvrelay.core.checkpoints.digests import Stamp
from kvrelay.core.config import ServeConfig
from kvrelay.core.errors import StartupError
from kvrelay.deploy.launch.launch_config import prepare
from kvrelay.deploy.launch.pinned_checkpoint import PinnedCheckpoint
from kvrelay.deploy.runtime import pinned_weights
from kvrelay.deploy.runtime.pinned_weights import (
    KnownDigests,
    WeightFiles,
    are_still_on_disk,
    digests_of,
    loading_weights,
    stamp_weights,
)
from tests.support.checkpoints import TURNS, make_checkpoint

SMALL_FILES = ["model/config.json", "model/tokenizer.json", "words/tokenizer.json", "words/tokenizer_config.json"]


def overwrite(file):
    """Keeps its size and its time."""
    facts, content = file.stat(), bytearray(file.read_bytes())
    content[-1] ^= 1
    time.sleep(0.02)  # File times move in ticks.
    file.write_bytes(content)
    os.utime(file, ns=(facts.st_atime_ns, facts.st_mtime_ns))


@pytest.fixture
def start(tmp_path):
    for name in ("model", "words"):
        make_checkpoint(tmp_path / name, "llama", TURNS)
    (tmp_path / "chat.jinja").write_text(TURNS + " ")
    paths = {"model": "model", "tokenizer": "words", "chat_template": "chat.jinja"}
    config = ServeConfig(engine="sim", **{flag: str(tmp_path / name) for flag, name in paths.items()})
    return lambda: prepare(config)


def read_on(node, launch):
    """All that a process on that node would read."""
    node.mkdir(exist_ok=True)
    launch = launch.copy_files(node, node.name, with_weights=True)
    files = [*launch.checkpoint.path.iterdir(), *launch.tokenizer_folder.iterdir(), node / launch.config.chat_template]
    return launch.checkpoint.config, [(file.name, file.read_bytes()) for file in sorted(files)]


@pytest.mark.parametrize("name", SMALL_FILES)
def test_a_node_keeps_the_original_of_a_changed_file_and_a_new_node_refuses_it(tmp_path, start, name):
    launch = start()
    original = read_on(tmp_path / "old", launch)
    overwrite(tmp_path / name)
    assert launch.changed_files() == [tmp_path / name]
    assert read_on(tmp_path / "old", launch) == original
    with pytest.raises(StartupError, match=f"{tmp_path / name} on new has changed"):
        read_on(tmp_path / "new", launch)
    overwrite(tmp_path / name)
    assert read_on(tmp_path / "new", launch) == original and not launch.changed_files()


def test_files_that_are_added_or_removed_and_the_templates_file_change_nothing(tmp_path, start):
    launch = start()
    original = read_on(tmp_path / "old", launch)
    (tmp_path / "words/chat_template.jinja").write_text("another")
    (tmp_path / "model/generation_config.json").write_text('{"eos_token_id": 5}')
    (tmp_path / "chat.jinja").unlink()
    assert read_on(tmp_path / "new", launch) == original
    shutil.rmtree(tmp_path / "model")
    assert read_on(tmp_path / "old", launch) == original
    with pytest.raises(StartupError, match="The node third has no folder"):
        read_on(tmp_path / "third", launch)


def test_a_damaged_copy_is_made_again(tmp_path, start):
    launch = start()
    original = read_on(tmp_path / "node", launch)
    for file in (tmp_path / "node").glob("*/*"):
        overwrite(file)
    assert read_on(tmp_path / "node", launch) == original


@pytest.mark.parametrize("name", ["model/tokenizer.json", "words/tokenizer.json", "chat.jinja"])
def test_other_content_is_another_launch_config(tmp_path, start, name):
    first = start()
    (tmp_path / "model/README.md").write_text("Nothing reads this.")
    assert start() == first
    overwrite(tmp_path / name)
    assert (second := start()) != first
    assert (second.identity == first.identity) == (name == "chat.jinja")  # Workers read no template.


def rank(folder, node, reads=None, draft=None):
    """What the controller calls on a rank's actor."""
    folder.mkdir(exist_ok=True)
    if not (folder / "model.safetensors").exists():
        (folder / "model.safetensors").write_bytes(b"weights")
    checkpoint = Checkpoint.from_folder(folder, needs_config=False)

    def hash_weights(names):
        if reads is not None:
            reads.extend((node, name) for name in names)
        return WeightFiles.read(checkpoint, folder, node, names, draft)

    methods = {
        "node_id": lambda: node,
        "locate": lambda: (node, 1),
        "hash_weights": hash_weights,
        "stamp_weights": lambda: stamp_weights(checkpoint, draft and draft.checkpoint),
    }
    return SimpleNamespace(
        **{name: SimpleNamespace(remote=partial(asyncio.to_thread, work)) for name, work in methods.items()}
    )


def load(ranks, pinned, meanwhile=lambda: None, known=None):
    async def run():
        async with loading_weights(ranks, pinned, known or KnownDigests()):
            meanwhile()

    asyncio.run(run())


def test_weights_must_be_equal_on_every_node_and_stay_so(tmp_path):
    ranks, pinned, file = [rank(tmp_path / node, node) for node in "ab"], {}, tmp_path / "b/model.safetensors"
    overwrite(file)
    with pytest.raises(StartupError, match="differs between the nodes a and b"):
        load(ranks, pinned)
    overwrite(file)
    load(ranks, pinned)
    assert asyncio.run(are_still_on_disk(pinned, zip("ab", ranks, strict=True), 5, known := KnownDigests()))
    overwrite(file)
    with pytest.raises(StartupError, match=f"{file} on b has changed"):
        load(ranks[1:], pinned)
    assert not asyncio.run(are_still_on_disk(pinned, zip("ab", ranks, strict=True), 5, known))


def test_a_draft_models_weights_are_pinned_beside_the_models_and_can_be_replaced_alone(tmp_path):
    (file := make_checkpoint(tmp_path / "draft") / "model.safetensors").write_bytes(b"smaller")
    draft = PinnedCheckpoint.of(ServeConfig(model="m"), str(file.parent), None)
    ranks, pinned = [rank(tmp_path / "model", "a", draft=draft)], {}
    with pytest.raises(StartupError, match=f"--speculative-model: {file} on a has changed while"):
        load(ranks, {}, partial(overwrite, file))
    load(ranks, pinned)
    overwrite(file)
    with pytest.raises(StartupError, match=f"--speculative-model: {file} on a has changed, or"):
        load(ranks, pinned)
    load(ranks, later := digests_of(pinned, model=True, draft=False))
    assert later.keys() == pinned.keys() and later != pinned
    overwrite(tmp_path / "model/model.safetensors")
    with pytest.raises(StartupError, match=f"^{tmp_path}/model/model.safetensors on a has changed"):
        load(ranks, digests_of(pinned, model=True, draft=False))


def test_a_shared_disk_is_read_once_for_all_nodes_and_later_workers_until_a_file_changes(tmp_path):
    shards = [f"{number}.safetensors" for number in range(4)]
    (tmp_path / WEIGHTS_INDEX).write_text(json.dumps({"weight_map": dict(zip("wxyz", shards, strict=True))}))
    for name in shards:
        (tmp_path / name).write_text(name)
    reads, pinned, known = [], {}, KnownDigests()
    *first, later = (rank(tmp_path, node, reads) for node in "abc")
    (tmp_path / "model.safetensors").unlink()
    load(first, pinned, known=known)
    load([later], pinned, known=known)
    assert sorted(name for _, name in reads) == shards and sorted(node for node, _ in reads) == list("aabb")
    overwrite(tmp_path / shards[1])
    with pytest.raises(StartupError, match=f"{shards[1]} on c has changed"):
        load([later], pinned, known=known)
    assert reads[4:] == [("c", shards[1])]


@pytest.mark.parametrize(("ctime_ns", "inodes"), [(5, [1, 2]), (10**9, [1, 1])], ids=["copies", "whole seconds"])
def test_stamps_that_are_equal_by_chance_hide_no_difference(tmp_path, monkeypatch, ctime_ns, inodes):
    ranks = [rank(tmp_path / node, node) for node in "ab"]
    overwrite(tmp_path / "b/model.safetensors")
    monkeypatch.setattr(pinned_weights, "stamp", lambda file: Stamp(7, 0, ctime_ns, inodes[file.parent.name == "b"]))
    with pytest.raises(StartupError, match="differs between the nodes a and b"):
        load(ranks, {})


def test_of_two_first_workers_with_other_weights_only_one_joins(tmp_path):
    pinned = {}
    with pytest.raises(StartupError, match="on a has changed, or never was"):
        load([rank(tmp_path, "a")], pinned, lambda: pinned.update({"model.safetensors": "another worker's"}))


def test_weights_that_change_during_the_load_are_refused_even_if_they_change_back(tmp_path):
    with pytest.raises(StartupError, match="while it was being loaded"):
        load([rank(tmp_path, "a")], {}, lambda: [overwrite(tmp_path / "model.safetensors") for _ in range(2)])


def test_a_checkpoints_own_code_finds_its_other_files_and_a_growing_log_does_no_harm(tmp_path):
    folder = make_checkpoint(tmp_path / "model", "llama", TURNS)
    (folder / "pieces").mkdir()
    for name in ("nohup.out", "pieces/all.bin", "rules.yaml"):
        (folder / name).write_text("first")
    launch = prepare(ServeConfig(model=str(folder), engine="sim", trust_remote_code=True))
    for name in ("nohup.out", "later.json"):
        (folder / name).write_text("second")
    copy = launch.copy_files(tmp_path, "node", with_weights=True).tokenizer_folder
    (folder / "rules.yaml").write_text("second")
    assert (copy / "pieces/all.bin").read_text() == (copy / "rules.yaml").read_text() == "first"
    assert launch.changed_files() == [folder / "rules.yaml"] and not (copy / "later.json").exists()
