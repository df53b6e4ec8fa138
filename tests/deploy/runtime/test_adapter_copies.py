"""A node's copies of the adapters' folders, while training overwrites those."""

import errno
import shutil
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

from kvrelay.core.checkpoints import hub
from kvrelay.core.errors import StartupError
from kvrelay.core.protocol.wire import Adapter
from kvrelay.deploy.runtime.adapter_copies import AdapterCopies
from tests.support.adapters import pinned, quick_adapter


@pytest.fixture
def copies(tmp_path):
    return AdapterCopies(tmp_path / "copies", "node-1")


def kept(tmp_path):
    return {it.name for it in (tmp_path / "copies").iterdir() if it.is_dir()}


def test_each_version_outlasts_its_folder_until_it_is_removed(copies, tmp_path):
    versions = []
    for seed in range(3):
        versions.append(pinned(quick_adapter(tmp_path / "a", seed=seed)))
        with ThreadPoolExecutor(4) as ranks:
            assert list(ranks.map(copies.make, [versions] * 4)) == [[]] * 4
    shutil.rmtree(tmp_path / "a")
    assert [pinned(copies.find(it)).digest for it in versions] == [it.digest for it in versions]
    copies.keep_only({versions[1].digest})
    assert kept(tmp_path) == {versions[1].digest}


def test_a_copy_that_was_partly_cleaned_away_is_made_again(copies, tmp_path):
    adapter = pinned(quick_adapter(tmp_path / "a"))
    (copies.find(adapter) / "adapter_model.safetensors").unlink()
    assert pinned(copies.find(adapter)).digest == adapter.digest


@pytest.mark.parametrize(
    ("meddle", "words"),
    [
        (shutil.rmtree, "is missing"),
        (lambda folder: quick_adapter(folder, seed=1), "has other content"),
        (lambda folder: quick_adapter(folder, lora_alpha=1), "has other content"),
        (lambda folder: (folder / "adapter_model.safetensors").write_bytes(b"half"), "has other content"),
    ],
)
def test_other_content_is_never_served(copies, tmp_path, meddle, words):
    adapter, other = (pinned(quick_adapter(tmp_path / name, seed=seed)) for name, seed in (("a", 0), ("b", 5)))
    meddle(tmp_path / "a")
    (problem,) = copies.make([adapter, other])
    assert f"on the node node-1, the folder {adapter.source} {words}" in problem
    with pytest.raises(StartupError, match=words) as refusal:
        copies.find(adapter)
    assert str(refusal.value) == problem and kept(tmp_path) == {other.digest}


def test_a_full_disk_is_named_and_leaves_nothing(copies, tmp_path):
    adapter = pinned(quick_adapter(tmp_path / "a"))
    with mock.patch.object(shutil, "copyfile", side_effect=OSError(errno.ENOSPC, "No space left on device")):
        (problem,) = copies.make([adapter])
    assert "cannot be copied (No space left on device)" in problem and not kept(tmp_path)


def test_a_hubs_adapter_is_downloaded_at_its_first_use_and_only_then(copies, tmp_path):
    adapter, snapshot = Adapter("a", "digest", "org/a", "commit"), quick_adapter(tmp_path / "snapshot")
    with mock.patch.object(hub, "_download", side_effect=[StartupError("No hub."), snapshot]) as download:
        assert copies.make([adapter]) == [] and not download.called
        with pytest.raises(StartupError, match="No hub"):
            copies.find(adapter)
        assert copies.find(adapter) == copies.find(adapter) == snapshot
    assert download.call_args.args[:2] == ("org/a", "commit")
