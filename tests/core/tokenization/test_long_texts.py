"""A long text has the tokens that it has whole. One that is too long, or no longer wanted, costs little."""

import random

import pytest
from tokenizers import processors

from kvrelay.core import tokenizer as tokenizer_module
from kvrelay.core.process.cancellation import Cancellation, WorkCancelled, WorkTooLarge
from kvrelay.core.tokenization import slicing
from kvrelay.core.tokenizer import Tokenizer, TooManyTokensError
from tests.core.tokenization.test_slicing import BITS, KNOWN, OTHERS, trained
from tests.support.checkpoints import make_checkpoint


@pytest.fixture
def read(monkeypatch):
    """The length of each text that is tokenised."""
    lengths, one, many = [], Tokenizer._encode, Tokenizer._encode_batch
    monkeypatch.setattr(Tokenizer, "_encode", lambda *call: lengths.append(len(call[1])) or one(*call))
    monkeypatch.setattr(Tokenizer, "_encode_batch", lambda *call: lengths.extend(map(len, call[1])) or many(*call))
    return lengths


@pytest.mark.parametrize("added", ["<s>", "<112>"])
@pytest.mark.parametrize("splitter", [*KNOWN, OTHERS[3]], ids=range(5))
def test_the_tokens_are_those_of_the_whole_text(tmp_path, monkeypatch, splitter, added):
    monkeypatch.setattr(slicing, "_SLICE_CHARS", 7)
    monkeypatch.setattr(tokenizer_module, "_BATCH_CHARS", 30)
    (backend := trained(splitter)).add_special_tokens([added, "</s>"])
    frame = [(token, backend.token_to_id(token)) for token in (added, "</s>")]
    backend.post_processor = processors.TemplateProcessing(f"{added} $A </s> </s>", special_tokens=frame)
    files = {"tokenizer.json": backend.to_str(), "tokenizer_config.json": {"tokenizer_class": "TokenizersBackend"}}
    tokenizer = Tokenizer(make_checkpoint(tmp_path, files=files))
    rng = random.Random(0)
    for _ in range(60):
        text = "".join(rng.choices([*BITS, *["1121", added, "</s>"] * 4], k=rng.randrange(150)))
        framed, plain = (tokenizer.wrapped(text, add_special_tokens=it)["input_ids"] for it in (True, False))
        assert tokenizer.encode(text, add_special_tokens=True) == framed
        assert tokenizer.encode(text) == tokenizer.encode_chat(text, "") == tokenizer.encode_chat(text, "salt") == plain


@pytest.mark.parametrize("text", ["1" * 500_000, "潮" * 300_000, " " * 1_000_000], ids=["digits", "chinese", "spaces"])
def test_a_text_far_past_the_limit_is_given_up_early(tokenizer, read, text):
    for encode in (lambda: tokenizer.encode(text, limit=8192), lambda: tokenizer.encode_chat(text, "", 8192)):
        read.clear()
        with pytest.raises(TooManyTokensError):
            encode()
        assert sum(read) < 2**16


def test_a_text_that_fits_or_nearly_does_is_tokenised_once(tokenizer, read):
    text = " tide" * 33_000
    assert len(tokenizer.encode(text, limit=30_000)) == 33_000
    assert sum(read) < 1.1 * len(text)


@pytest.mark.parametrize("text", ["1" * 250_000, " tide" * 100_000], ids=["digits", "words"])
def test_tokenising_stops_soon_after_it_is_cancelled(tokenizer, read, monkeypatch, text):
    cancellation, encode = Cancellation(may_be_large=True), Tokenizer._encode_batch

    def cancel_and_encode(*call):
        cancellation.is_requested = True
        return encode(*call)

    monkeypatch.setattr(Tokenizer, "_encode_batch", cancel_and_encode)
    with pytest.raises(WorkCancelled):
        cancellation.run(lambda: tokenizer.encode(text))
    assert sum(read) < 2**17


def test_a_short_text_of_very_many_tokens_is_large_work(tokenizer):
    with pytest.raises(WorkTooLarge):
        Cancellation(may_be_large=False).run(lambda: tokenizer.encode("1" * 500_000))
