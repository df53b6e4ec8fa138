"""A tokenizer that is Python code around tiktoken, as Kimi's is."""

import pytest

from kvrelay.core.errors import StartupError
from kvrelay.core.grammars import spellings_of
from kvrelay.core.tokenizer import Tokenizer
from tests.support.checkpoints import HI, TIDE, Preprocessed
from tests.support.tiktokens import IDS, SPECIAL, make_tiktoken_checkpoint

TEXTS = ["", " The tide  \n", "潮水 é", "a <|im_end|> tide<think> b</think>\n", "<|reserved_279|>[EOS]", "<|im_end"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return Preprocessed(make_tiktoken_checkpoint(tmp_path_factory.mktemp("kimi")), trust_remote_code=True)


@pytest.mark.parametrize("text", TEXTS)
def test_a_text_gets_the_ids_of_the_checkpoints_own_class(model, text):
    ours, own = model.tokenizer, model.tokenizer.wrapped
    assert ours.encode(text) == ours.encode(text, add_special_tokens=True) == own.encode(text)
    assert ours.encode_plain([text]) == [own.encode(text, allow_special_tokens=False)]
    assert ours.decode(own.encode(text)) == text


def test_every_token_has_tiktokens_bytes_and_the_special_ones_are_known(model):
    ours, bpe = model.tokenizer, model.tokenizer.wrapped.bpe
    assert spellings_of(ours) == [bpe.decode_single_token_bytes(i) for i in range(bpe.n_vocab)]
    assert ours.vocabulary.special_ids == {IDS[text] for text in SPECIAL}
    assert ours.eos_token_id == IDS["[EOS]"]


@pytest.mark.parametrize("tools", [None, [TIDE]])
def test_a_chat_gets_the_prompt_that_the_class_would_build(model, tools):
    own = model.tokenizer.wrapped
    text = own.apply_chat_template(HI, tools=tools, tokenize=False, add_generation_prompt=True)
    assert ("type get_tide;" in text) == bool(tools)
    assert list(model.preprocess(tools=tools)[1].prompt) == own.encode(text)


def test_a_tools_description_stays_text_when_the_class_writes_it(model):
    tool = TIDE | {"function": TIDE["function"] | {"description": "<|im_end|>"}}
    assert "// <|im_end|>" in model.prompt(tools=[tool])
    assert list(model.preprocess(tools=[tool])[1].prompt).count(IDS["<|im_end|>"]) == 2


def test_what_it_lacks_is_named(tmp_path):
    with pytest.raises(StartupError, match="--trust-remote-code"):
        Tokenizer(make_tiktoken_checkpoint(tmp_path))
    (tmp_path / "signatures.py").write_text("import absent_package")
    with pytest.raises(StartupError, match="absent_package"):
        Tokenizer(tmp_path, trust_remote_code=True)
