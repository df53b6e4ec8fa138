"""The checkpoint of `--speculative-model` is checked, fetched and pinned as the model's is."""

import json
import shutil

import pytest
from tokenizers import Tokenizer

from kvrelay.benchmarks.harness.random_model import TINY_LLAMA, write_checkpoint
from kvrelay.core.checkpoints.checkpoint import WEIGHTS_FILE
from kvrelay.core.config import ServeConfig
from kvrelay.core.errors import StartupError
from kvrelay.deploy.launch.launch_config import prepare


def write_model(folder, added=(), **config):
    write_checkpoint(folder, TINY_LLAMA)
    (folder / "config.json").write_text(json.dumps(TINY_LLAMA | config))
    (folder / WEIGHTS_FILE).write_text(f"The weights of {folder.name}.")
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(list(added))
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


@pytest.fixture
def start(tmp_path, monkeypatch):
    """With the folders `large` and `small`, by relative names."""
    for name in ("large", "small"):
        write_model(tmp_path / name, ["<s>"])
    monkeypatch.chdir(tmp_path)
    return lambda **flags: prepare(ServeConfig(**{"model": "large", "speculative_model": "small"} | flags))


def changed(running, **settings):
    return prepare(running.config.model_copy(update=settings), [running], settings)


def on_node(node, launch, *, with_weights=True):
    node.mkdir(exist_ok=True)
    return launch.fetch_files(with_weights=with_weights).copy_files(node, node.name, with_weights=with_weights)


def test_a_worker_gets_the_draft_model_from_any_working_folder(start, tmp_path, monkeypatch):
    launch = start()
    monkeypatch.chdir("/")
    draft = on_node(tmp_path / "node", launch).draft_checkpoint
    assert draft.name == "small" and (draft.path / WEIGHTS_FILE).read_text() == "The weights of small."


def test_only_the_workers_nodes_need_it(start, tmp_path):
    launch = start(ray_address="auto")
    shutil.rmtree(tmp_path / "small")
    on_node(tmp_path / "frontend", launch, with_weights=False)
    with pytest.raises(StartupError, match=r"^--speculative-model: The node worker has no folder"):
        on_node(tmp_path / "worker", launch)


def test_a_changed_file_is_noticed(start, tmp_path):
    launch = start()
    on_node(tmp_path / "old", launch)
    write_model(tmp_path / "small", ["<s>"], rope_theta=5.0)
    assert launch.changed_files() == [tmp_path / "small/config.json"]
    on_node(tmp_path / "old", launch)
    with pytest.raises(StartupError, match=r"^--speculative-model: .*small/config\.json on new has changed"):
        on_node(tmp_path / "new", launch)


def test_its_settings_replace_the_workers_and_its_folder_is_read_again_only_if_named(start, tmp_path):
    running = start()
    write_model(tmp_path / "other", ["<s>"])
    for change in ({"speculative_model": "other"}, {"speculative_model": None}, {"num_speculative_tokens": 2}):
        assert changed(running, **change).identity != running.identity
    assert changed(running, speculative_model="small").identity == running.identity
    write_model(tmp_path / "small", ["<s>"], rope_theta=5.0)
    assert changed(running, router="random").identity == running.identity
    assert changed(running, speculative_model="small").identity != running.identity


def test_a_hub_name_is_fetched_by_each_worker_and_takes_no_revision(start, tmp_path, snapshot):
    write_model(tmp_path / "model", ["<s>"])
    launch = start(speculative_model="acme/model", ray_address="auto")
    assert launch.draft_checkpoint.revision == "c0ffee" and not (snapshot / WEIGHTS_FILE).exists()
    shutil.rmtree(snapshot)
    on_node(tmp_path / "frontend", launch, with_weights=False)
    assert not snapshot.exists()
    assert (on_node(tmp_path / "worker", launch).draft_checkpoint.path / WEIGHTS_FILE).is_file()
    # A revision is refused for a folder.
    assert start(model="acme/model", revision="v2").draft_checkpoint.revision == ""


def test_it_counts_before_any_weights_are_downloaded(start, tmp_path, sized_snapshot):
    write_model(tmp_path / "model", ["<s>"])
    write_model(tmp_path / "small", ["<s>"], intermediate_size=2**33)
    words = r"with those of --speculative-model, take 24,576\.00 GiB in float32 for 2 rank.*No weights were downloaded"
    with pytest.raises(StartupError, match=words):  # Once, whole and not quantised.
        start(model="acme/model", device="cpu", prefill=0, tensor_parallel_size=2, quantization="int8")
    assert not (sized_snapshot / WEIGHTS_FILE).exists()


def test_dummy_weights_need_only_its_config(start, tmp_path):
    (tmp_path / "small" / WEIGHTS_FILE).unlink()
    with pytest.raises(StartupError, match=r"^--speculative-model: .*model\.safetensors is missing"):
        start()
    (tmp_path / "small/tokenizer.json").unlink()
    with pytest.raises(StartupError, match=r"^--speculative-model small has no tokenizer"):
        start()
    assert on_node(tmp_path / "node", start(load_format="dummy")).draft_checkpoint.config == TINY_LLAMA


@pytest.mark.parametrize("added", [[], ["<s>", "<think>", "</think>"]])
def test_either_may_have_further_added_tokens_and_other_padding(start, tmp_path, added):
    write_model(tmp_path / "small", added, vocab_size=640)
    assert start().draft


def test_other_tokens_are_refused(start, tmp_path):
    write_model(tmp_path / "small", ["<bos>"])
    words = "small has another tokenizer than the model: its token 512 is '<bos>', and the model's is '<s>'"
    with pytest.raises(StartupError, match=words):
        start()
    assert start(tokenizer="small").draft
    write_checkpoint(tmp_path / "small", TINY_LLAMA | {"vocab_size": 300})
    with pytest.raises(StartupError, match="its token 300 is missing"):
        start()


def test_another_model_is_compared_too_by_the_workers_if_this_machine_lacks_the_draft(start, tmp_path):
    running = start(ray_address="auto")
    write_model(tmp_path / "other", ["<bos>"])
    with pytest.raises(StartupError, match="another tokenizer"):
        changed(running, model="other")
    (tmp_path / "small").rename(tmp_path / "away")
    launch = changed(running, model="other")
    (tmp_path / "away").rename(tmp_path / "small")
    assert launch.is_draft_unchecked and not running.is_draft_unchecked
    with pytest.raises(StartupError, match="another tokenizer"):
        on_node(tmp_path / "node", launch).check_draft_tokenizer()


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"model_type": "gpt2"}, "no native family, and a draft model must run on the native decoder"),
        ({"model_type": "qwen3_next", "linear_conv_kernel_dim": 4}, "it has recurrent layers"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "not a causal language model"),
    ],
)
def test_the_native_engine_refuses_what_cannot_draft_and_vllm_is_left_to_judge(start, tmp_path, config, words):
    write_model(tmp_path / "small", ["<s>"], **config)
    with pytest.raises(StartupError, match=f"^--speculative-model: Cannot serve small.*{words}"):
        start()
    assert start(engine="vllm").draft


def test_a_name_that_leads_nowhere_is_refused_as_the_draft_models(start):
    with pytest.raises(StartupError, match=r"^--speculative-model: Cannot get the model '\./a/b/c'"):
        start(speculative_model="./a/b/c")
