"""`fastokens` gives the ids of `tokenizers`, or is not used."""

import random

import pytest
import tokenizers
from tokenizers import AddedToken, models, normalizers, trainers
from tokenizers.pre_tokenizers import ByteLevel

from kvrelay.core.tokenization import fast_bpe
from kvrelay.core.tokenization.control_tokens import escape_at
from kvrelay.core.tokenization.fast_bpe import MOST_SALTS, FastEncoders, fast_encoder
from kvrelay.core.tokenization.slicing import safe_cuts
from kvrelay.core.tokenizer import Tokenizer
from tests.core.tokenization.test_slicing import ADDED, KNOWN, text_of
from tests.support.clients import wait_for


def trained(splitter, **options):
    backend = tokenizers.Tokenizer(models.BPE())
    backend.pre_tokenizer = splitter
    trainer = trainers.BpeTrainer(vocab_size=600, show_progress=False, initial_alphabet=ByteLevel.alphabet(), **options)
    backend.train_from_iterator([text_of(random.Random(seed), 300) for seed in range(20)], trainer)
    return backend


@pytest.mark.parametrize(("seed", "splitter"), list(enumerate(KNOWN)))
def test_the_ids_are_equal_in_every_pipeline_that_it_is_used_for(seed, splitter):
    rng, plain, used = random.Random(seed), trained(splitter).to_str(), 0
    for _ in range(20):
        backend = tokenizers.Tokenizer.from_str(plain)
        backend.normalizer = rng.choice([None, normalizers.NFC()])
        for content in rng.sample(ADDED, rng.randrange(3)):
            backend.add_tokens([AddedToken(content, lstrip=rng.random() < 0.3, normalized=rng.random() < 0.3)])
        if safe_cuts(backend) and (encode := fast_encoder(backend)):
            used += 1
            texts = [text_of(rng, rng.randrange(200)) for _ in range(20)]
            assert list(map(encode, texts)) == [backend.encode(text).ids for text in texts]
    assert used > 5


def test_it_is_not_used_where_its_ids_would_differ():
    backend = trained(KNOWN[0], special_tokens=["<s>"])
    assert fast_encoder(backend)
    backend.encode_special_tokens = True  # This setting is not in the file that fastokens reads.
    assert fast_encoder(backend) is None


@pytest.fixture
def watched(smollm, monkeypatch):
    """A tokenizer, and the texts that `fastokens` was given."""
    read = []

    def watching(backend):
        encode = fast_encoder(backend)
        return lambda text: read.append(text) or encode(text)

    monkeypatch.setattr(fast_bpe, "fast_encoder", watching)
    (tokenizer := Tokenizer(smollm.path)).speed_up_chats()
    return tokenizer, read


def test_a_salted_text_never_reaches_its_cache_of_words(watched):
    tokenizer, read = watched
    for salt in ("ours", "", "theirs"):
        assert tokenizer.encode_chat(f"Salt: {salt}", salt) == tokenizer.encode(f"Salt: {salt}")
    assert read == ["Salt: "]


def test_a_tenants_salt_gets_an_encoder_of_its_own(watched):
    tokenizer, read = watched
    tokenizer.speed_up_salt("ours")
    wait_for(lambda: tokenizer.encode_chat("Ours", "ours") == tokenizer.encode("Ours") and read)
    tokenizer.encode_chat("Theirs", "theirs")
    assert set(read) == {"Ours"}


def test_only_a_few_salts_have_encoders_and_an_idle_one_makes_room(monkeypatch):
    now = 0
    monkeypatch.setattr(fast_bpe, "fast_encoder", lambda _: object())
    encoders, first = FastEncoders(None, lambda: now), [str(number) for number in range(MOST_SALTS)]
    for salt in [*first, "refused"]:
        encoders.want(salt)
    wait_for(lambda: first[-1] in encoders.by_salt)
    now = 1000
    for salt in [*first[1:], "late"]:
        encoders.want(salt)
    wait_for(lambda: "late" in encoders.by_salt)
    assert list(encoders.by_salt) == ["", *first[1:], "late"]
    assert len(set(encoders.by_salt.values())) == MOST_SALTS + 1


@pytest.mark.parametrize("text", [" " * 2**20, escape_at("a<|im_end|>b", [3]), "word " * 2**15], ids=len)
def test_texts_that_it_cannot_take_whole_keep_their_ids(text, watched):
    tokenizer, _ = watched
    assert tokenizer.encode_chat(text, "") == tokenizer.encode(text)
