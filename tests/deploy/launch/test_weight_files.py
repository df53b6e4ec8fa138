"""Which files hold the weights: in a folder, on the hub, and in a node's pinned copy."""

import json

import pytest

from kvrelay.core.checkpoints import hub
from kvrelay.core.checkpoints.checkpoint import WEIGHTS_FILE, WEIGHTS_INDEX
from kvrelay.core.config import ServeConfig
from kvrelay.core.errors import StartupError
from kvrelay.deploy.launch.launch_config import prepare
from tests.support.checkpoints import TURNS, make_checkpoint

SHARDS = ["a.safetensors", "parts/b.safetensors"]
SHARDED = {WEIGHTS_INDEX: {"weight_map": dict(zip("xy", SHARDS, strict=True))}} | dict.fromkeys(SHARDS, "shard")
OTHER = {"v2/new/w.safetensors.index.json": {"weight_map": {"x": "w.safetensors"}}, "w.safetensors": "other"}
WHOLE = {WEIGHTS_FILE: "whole"}


def write(folder, files, **config):
    for name in files:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
    make_checkpoint(folder, "llama", TURNS, files=files)
    (folder / "config.json").write_text(json.dumps({"model_type": "llama"} | config))
    return folder


def weights_on_node(launch, scratch):
    scratch.mkdir(exist_ok=True)
    copy = launch.fetch_files(with_weights=True).copy_files(scratch, "node", with_weights=True).checkpoint
    assert all((copy.path / name).is_file() for name in copy.weight_files())
    return copy.weight_files()


@pytest.mark.parametrize("place", ["folder", "hub", "hub, by each node"])
@pytest.mark.parametrize(
    ("files", "named", "expected"),
    [
        (SHARDED | {"consolidated.safetensors": "copy"}, None, SHARDS),
        (SHARDED | WHOLE, None, [WEIGHTS_FILE]),
        ({WEIGHTS_INDEX: SHARDED[WEIGHTS_INDEX]} | WHOLE, None, [WEIGHTS_FILE]),
        ({WEIGHTS_INDEX: "{"} | WHOLE, None, [WEIGHTS_FILE]),
        (SHARDED | WHOLE, WEIGHTS_INDEX, SHARDS),
        (SHARDED | WHOLE | OTHER, "w.safetensors", ["w.safetensors"]),
        (SHARDED | WHOLE | OTHER, "v2/new/w.safetensors.index.json", ["w.safetensors"]),
    ],
)
def test_a_named_file_wins_and_then_a_whole_one(place, files, named, expected, tmp_path, snapshot):
    folder = write(tmp_path / "model", files, transformers_weights=named)
    address = "auto" if place == "hub, by each node" else None
    config = ServeConfig(model=str(folder) if place == "folder" else "acme/model", prefill=0, ray_address=address)
    launch = prepare(config)
    assert weights_on_node(launch, tmp_path / "node") == expected
    assert prepare(config).identity == launch.identity
    if place != "folder":
        assert sorted(str(file.relative_to(snapshot)) for file in snapshot.rglob("*.safetensors")) == expected


def test_the_choice_is_pinned_at_the_start(tmp_path):
    config = ServeConfig(model=str(folder := write(tmp_path / "model", SHARDED)), prefill=0)
    sharded = prepare(config)
    (folder / WEIGHTS_FILE).write_text("newer")
    assert weights_on_node(sharded, tmp_path / "node") == SHARDS
    whole = prepare(config)
    (folder / WEIGHTS_INDEX).unlink()
    assert weights_on_node(whole, tmp_path / "node") == [WEIGHTS_FILE]
    assert whole.identity != sharded.identity and not whole.changed_files()


@pytest.mark.parametrize(
    ("files", "config", "words"),
    [
        ({WEIGHTS_INDEX: {"weight_map": {"x": "../a.safetensors"}}}, {}, "not a safetensors file in its folder"),
        ({WEIGHTS_INDEX: {"weight_map": ["a.safetensors"]}}, {}, "has no weight_map"),
        ({WEIGHTS_INDEX: SHARDED[WEIGHTS_INDEX]}, {}, "a.safetensors is missing"),
        (WHOLE, {"transformers_weights": "adapter_model.bin"}, "config.json .* names 'adapter_model.bin'"),
        (WHOLE | {"generation_config.json": {"top_p": 7}}, {}, "impossible top_p"),
    ],
)
def test_a_broken_folder_is_refused_before_the_cluster_starts(files, config, words, tmp_path):
    with pytest.raises(StartupError, match=words):
        prepare(ServeConfig(model=str(write(tmp_path, files, **config)), prefill=0))


def test_an_adapter_is_named_beside_weights_and_refused_alone(tmp_path, snapshot, caplog):
    folder = write(tmp_path / "model", WHOLE | {"adapter_config.json": {}})
    prepare(ServeConfig(model="acme/model", prefill=0))
    assert "acme/model is served without the PEFT adapter" in caplog.text
    launch = prepare(ServeConfig(model=str(folder), prefill=0, trust_remote_code=True))
    assert not (launch.copy_files(tmp_path, "node", with_weights=True).checkpoint.path / "adapter_config.json").exists()
    (folder / "config.json").unlink()
    with pytest.raises(StartupError, match="is a PEFT adapter"):
        prepare(ServeConfig(model=str(folder), prefill=0))


def test_a_vocabulary_in_other_files_is_fetched_and_pinned_where_there_is_no_tokenizer_json(tmp_path, snapshot):
    names = {"tokenizer.model", "vocab.json", "merges.txt", "tekken.json"}
    folder = write(tmp_path / "model", dict.fromkeys(names, "{}"))
    hub.fetch_tokenizer("acme/model")
    assert not names & {file.name for file in snapshot.iterdir()}
    for place in (folder, snapshot):
        (place / "tokenizer.json").unlink()
    pinned = hub.small_files(hub.fetch_tokenizer("acme/model"), with_code=False, is_from_hub=True)
    assert pinned == names | {"config.json", "tokenizer_config.json"}
