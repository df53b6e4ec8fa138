"""A tokenizer's files, in the forms that folders have them, give transformers' ids."""

import codecs
import json
import subprocess
import sys

import pytest
import tokenizers
from transformers import AutoTokenizer

from kvrelay.core.errors import StartupError
from kvrelay.core.tokenizer import Tokenizer
from tests.support import sentencepieces

TEXTS = ["Hello world", " Hello  world\n", "<s>Hello</s> the<s> tide", "a<|im_end|>b <|im_end|> c<extra>d", "潮 é  12"]
LLAMA = {"tokenizer_class": "LlamaTokenizer", "bos_token": "<s>", "eos_token": "</s>", "chat_template": "{{ 1 }}"}


def byte_level():
    trained = tokenizers.ByteLevelBPETokenizer()
    trained.train_from_iterator(TEXTS * 2, vocab_size=280, special_tokens=["<|endoftext|>"], show_progress=False)
    return json.loads(trained.to_str())


def only_a_sentencepiece_model():
    return "llama", {
        "tokenizer.model": sentencepieces.model_file(),
        "tokenizer_config.json": LLAMA | {"add_bos_token": True, "add_eos_token": True, "legacy": True},
        "added_tokens.json": {"<|im_end|>": 400, "<extra>": 401},
    }


def tokens_only_in_the_settings():
    settings = {"eos_token": "<|im_end|>", "additional_special_tokens": ["<extra>"], "add_eos_token": True}
    return "gpt2", {"tokenizer.json": byte_level(), "tokenizer_config.json": settings}


def write(folder, model_type, files, start=b""):
    folder.mkdir(exist_ok=True)
    for name, content in (files | {"config.json": {"model_type": model_type}}).items():
        (folder / name).write_bytes(start + (content if isinstance(content, bytes) else json.dumps(content).encode()))
    return folder


def check_ids(tmp_path, files, start):
    ours = Tokenizer(write(tmp_path / "ours", *files(), start))
    stock = AutoTokenizer.from_pretrained(write(tmp_path / "stock", *files()))
    for framed in (False, True):
        ids = [ours.encode(text, add_special_tokens=framed) for text in TEXTS]
        assert ids == stock(TEXTS, add_special_tokens=framed).input_ids
    assert (ours.eos_token_id, ours.wrapped.chat_template) == (stock.eos_token_id, stock.chat_template)


@pytest.mark.parametrize("start", [b"", codecs.BOM_UTF8])
def test_tokens_that_only_the_settings_declare_get_the_ids_of_transformers(tmp_path, start):
    check_ids(tmp_path, tokens_only_in_the_settings, start)


def test_a_sentencepiece_model_alone_gives_them_too_and_without_torch(tmp_path):
    write(tmp_path, *only_a_sentencepiece_model())
    script = (
        "import sys, pathlib, kvrelay.core.tokenizer as t; ours = t.Tokenizer(pathlib.Path(sys.argv[1])); "
        "print([ours.encode(text, add_special_tokens=True) for text in sys.argv[2:]]); "
        "assert 'torch' not in sys.modules"
    )
    printed = subprocess.run([sys.executable, "-c", script, tmp_path, *TEXTS], check=True, capture_output=True).stdout
    assert json.loads(printed) == AutoTokenizer.from_pretrained(tmp_path)(TEXTS).input_ids


def test_a_folder_with_no_vocabulary_is_refused(tmp_path):
    with pytest.raises(StartupError, match=r"has no tokenizer\.json, tokenizer\.model or vocab\.json"):
        Tokenizer(write(tmp_path, "llama", {"tokenizer_config.json": LLAMA}))


def test_an_old_folder_that_names_no_eos_gets_the_one_that_transformers_gives(tmp_path):
    write(tmp_path, "gpt2", {"tokenizer.json": byte_level()})
    (tmp_path / "config.json").write_text('{"model_type": "gpt2", "bos_token_id": 0, "eos_token_id": 0}')
    ours, theirs = Tokenizer(tmp_path), AutoTokenizer.from_pretrained(tmp_path)
    assert (ours.special_tokens["bos_token"], ours.eos_token_id) == (theirs.bos_token, theirs.eos_token_id)
