"""What a change of settings restarts, and which old workers make room."""

import re
from pathlib import Path
from unittest import mock

import pytest

import kvrelay.kvtransfer
import kvrelay.workers
from kvrelay.core.checkpoints import hub
from kvrelay.core.config import ServeConfig
from kvrelay.deploy.control.making_room import choose_victims
from kvrelay.deploy.launch.launch_config import prepare
from kvrelay.deploy.launch.setting_scopes import NO_WORKER_FIELDS
from kvrelay.deploy.runtime.resource_requests import Node, ResourceRequest
from tests.support.checkpoints import make_checkpoint

EVERY = ServeConfig.model_fields


def test_workers_read_no_setting_whose_change_leaves_them_running():
    files = [file for it in (kvrelay.workers, kvrelay.kvtransfer) for file in Path(it.__path__[0]).rglob("*.py")]
    read = {name for file in files for name in re.findall(r"config\.(\w+)", file.read_text())}
    assert "block_size" in read and not read & NO_WORKER_FIELDS and EVERY.keys() >= NO_WORKER_FIELDS


@pytest.mark.parametrize(
    ("change", "restarts"),
    [
        ({"api_key": "k", "reasoning_parser": "qwen3", "max_request_bytes": 99, "chat_template": "{{ 1 }}"}, False),
        ({"decode": 3, "disagg": "always", "decode_tensor_parallel_size": 1, "require_fast_transfer": True}, False),
        ({"disagg": "never"}, True),
        ({"max_num_seqs": 3}, True),
        ({"decode_tensor_parallel_size": 2}, True),
        ({"prefill_labels": {"a": "b"}}, True),
    ],
)
def test_only_the_workers_own_settings_replace_them(tmp_path, change, restarts):
    running = prepare(ServeConfig(model=str(make_checkpoint(tmp_path)), engine="sim"))
    assert (
        prepare(running.config.model_copy(update=change), [running], EVERY).identity != running.identity
    ) == restarts


def test_a_new_commit_on_the_hub_is_taken_only_when_the_revision_changes(tmp_path):
    snapshots, newest = tmp_path / "models--org--m/snapshots", "a"
    for commit in "ab":
        make_checkpoint(snapshots / commit)

    def download(_, revision, *__, **___):
        return snapshots / (newest if revision in (None, "main") else revision)

    def commits(**change):
        launch = prepare(running.config.model_copy(update=change), [running], EVERY)
        return launch.checkpoint.revision, launch.tokenizer_folder.name

    with mock.patch.object(hub, "_download", download):
        running, newest = prepare(ServeConfig(model="org/m", tokenizer="org/m", engine="sim")), "b"
        assert commits(decode=2) == commits(max_num_seqs=2) == commits(trust_remote_code=True) == ("a", "a")
        assert commits(revision="main")[0] == commits(revision="b")[0] == "b"
        other = prepare(running.config.model_copy(update={"revision": "b"}), [running], EVERY)
        assert prepare(running.config, [other, running], EVERY) == running  # Back, in the middle of a change.


def test_a_folder_is_read_again_only_if_it_is_named(tmp_path, monkeypatch):
    make_checkpoint(tmp_path / "here/model", template="old")
    make_checkpoint(tmp_path / "there/model", template="new")
    monkeypatch.chdir(tmp_path / "here")
    running = prepare(ServeConfig(model="model", engine="sim"))
    monkeypatch.chdir(tmp_path / "there")
    trusting = running.config.model_copy(update={"trust_remote_code": True})
    assert prepare(running.config, [running]) == running
    assert prepare(trusting, [running]).model_files.folder == running.model_files.folder
    assert prepare(running.config, [running], ["model"]).identity != running.identity


@pytest.mark.parametrize(
    ("devices", "labels", "free", "victims"),
    [
        (1, {}, 0, ["a0"]),
        (1, {"pool": "b"}, 0, ["b0"]),
        (2, {}, 0, ["b0"]),  # One large worker, and not two small ones.
        (2, {"pool": "a"}, 1, ["a0"]),
        (3, {"pool": "a"}, 0, []),  # Its other two GPUs are somebody else's.
        (5, {}, 1, ["a0", "b0", "a1"]),  # No node is large enough, so it spans them.
        (1, {"pool": "typo"}, 0, []),
    ],
)
def test_the_fewest_old_workers_make_room_and_none_goes_in_vain(devices, labels, free, victims):
    nodes = {name: Node(name, {"GPU": 4}, {"pool": name}) for name in "ab"}
    held = {"a0": [("a", {"GPU": 1})], "b0": [("b", {"GPU": 1})] * 2, "a1": [("a", {"GPU": 1})]}
    assert choose_victims(ResourceRequest(devices, {"GPU": 1}, labels), nodes, {"a": {"GPU": free}}, held) == victims
