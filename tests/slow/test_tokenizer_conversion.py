"""More of the folders whose tokenizer is converted in another process, which takes seconds for each."""

import codecs

import httpx
import pytest

from kvrelay.core.errors import StartupError
from kvrelay.core.tokenizer import Tokenizer
from tests.core.tokenization.test_tokenizer_files import LLAMA, byte_level, check_ids, only_a_sentencepiece_model, write
from tests.support import sentencepieces
from tests.support.threads import sim_cluster


def settings_that_differ_from_the_pipeline():
    added = {"400": {"content": "<|im_end|>", "special": True}}
    settings = {"add_prefix_space": False, "legacy": False, "add_bos_token": False, "added_tokens_decoder": added}
    return "llama", {
        "tokenizer.json": sentencepieces.backend(legacy=True).to_str().encode(),
        "tokenizer_config.json": LLAMA | settings,
    }


def a_vocabulary_and_merges():
    model = byte_level()["model"]
    return "qwen2", {
        "vocab.json": model["vocab"],
        "merges.txt": "".join(["#version: 0.2\n", *(f"{left} {right}\n" for left, right in model["merges"])]).encode(),
        "special_tokens_map.json": {"eos_token": "<|im_end|>", "additional_special_tokens": ["<extra>"]},
    }


@pytest.mark.parametrize("start", [b"", codecs.BOM_UTF8])
@pytest.mark.parametrize("files", [settings_that_differ_from_the_pipeline, a_vocabulary_and_merges])
def test_the_ids_are_those_of_transformers(tmp_path, files, start):
    check_ids(tmp_path, files, start)


def test_a_vocabulary_that_the_class_does_not_read_is_refused(tmp_path):
    with pytest.raises(StartupError, match="LlamaTokenizer finds no vocabulary"):
        Tokenizer(write(tmp_path, "llama", {"vocab.json": {"a": 0}, "tokenizer_config.json": LLAMA}))


def test_a_cluster_serves_a_folder_that_has_only_a_sentencepiece_model(tmp_path):
    write(tmp_path, *only_a_sentencepiece_model())
    with sim_cluster(tmp_path) as cluster:
        ids = httpx.post(f"{cluster.url}/tokenize", json={"prompt": "Hello<|im_end|>"}).json()["tokens"]
        copied = cluster.launch.copy_files(tmp_path, "node", with_weights=False).tokenizer_folder
    assert ids[0] == 1 and ids[-2:] == [400, 2]
    assert Tokenizer(copied).encode("Hello<|im_end|>", add_special_tokens=True) == ids
