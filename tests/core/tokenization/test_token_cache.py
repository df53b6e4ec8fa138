"""A conversation has the same tokens whether or not its beginning was remembered."""

import random
from itertools import product

import pytest
import tokenizers
from tokenizers import AddedToken, models, normalizers, pre_tokenizers, trainers

from kvrelay.core.tokenization.token_cache import TokenCache, safe_markers
from kvrelay.core.tokenizer import Tokenizer
from tests.support.checkpoints import HI, TURNS, Preprocessed, make_checkpoint

WORDS = ["a", "b", "ab", "B", " ", "  ", "\n", "1", "é", "\u0301", "<", ">", "[", "]", "'s"]
MARKERS = ["<s>", "<t>", "[I]", "< >"]
# These hold a marker, begin with one, or overlap one.
RIVALS = ["a<s>", "<s>a", "b<", "<t><s>", "]<t", ">[", " <", "\na", "ab", "<[I]>"]
NORMALIZERS = [
    None,
    normalizers.NFC(),
    normalizers.Sequence([normalizers.Strip(), normalizers.Lowercase()]),
    normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]),
]
SPLITTERS = [
    None,
    pre_tokenizers.ByteLevel(add_prefix_space=False),
    pre_tokenizers.ByteLevel(add_prefix_space=True),
    pre_tokenizers.Metaspace(prepend_scheme="first"),
    pre_tokenizers.Metaspace(prepend_scheme="always", split=False),
]


class Counted:
    """A cache over a tokenizer, and the text that the tokenizer was last given."""

    def __init__(self, backend, **settings):
        self.backend, self.markers = backend, safe_markers(backend.get_added_tokens_decoder().values())
        self.cache = TokenCache(self.encode, self.markers, **settings)

    def encode(self, texts, salt):
        self.read = "".join(texts)
        return [encoding.ids for encoding in self.backend.encode_batch(texts, add_special_tokens=False)]

    def reads(self, text, salt=""):
        assert self.cache.encode(text, salt) == self.backend.encode(text, add_special_tokens=False).ids, repr(text)
        return self.read


def text_of(rng, length):
    return "".join(rng.choices(WORDS + MARKERS * 2 + RIVALS, k=length))


def trained(normalizer=None, splitter=None):
    backend = tokenizers.Tokenizer(models.BPE())
    backend.normalizer, backend.pre_tokenizer = normalizer, splitter
    texts = [text_of(random.Random(seed), 50) for seed in range(20)]
    backend.train_from_iterator(texts, trainers.BpeTrainer(vocab_size=120, show_progress=False))
    return backend


@pytest.mark.parametrize(("seed", "pipeline"), list(enumerate(product(NORMALIZERS, SPLITTERS))))
def test_the_tokens_are_those_of_the_whole_text_whatever_the_pipeline_and_its_added_tokens(seed, pipeline):
    rng, plain, spared = random.Random(seed), trained(*pipeline).to_str(), 0
    for _ in range(25):
        backend = tokenizers.Tokenizer.from_str(plain)
        for content in MARKERS + rng.sample(RIVALS, rng.randrange(4)):
            flags = {name: rng.random() < 0.2 for name in ("lstrip", "rstrip", "single_word", "normalized")}
            backend.add_tokens([AddedToken(content, **flags)])
        counted, text = Counted(backend, piece_chars=rng.randint(1, 8)), ""
        for _ in range(12):
            text = text[: len(text) - rng.randrange(4)] + text_of(rng, 8)
            spared += len(text) - len(counted.reads(text))
    assert spared > 1000


def conversation(name, turns):
    return "".join(f"<s>{name} {turn:09b}".replace("0", "b") for turn in range(turns))


@pytest.fixture
def backend():
    (backend := trained()).add_special_tokens(["<s>"])
    return backend


def test_only_the_same_salt_and_the_same_beginning_find_a_piece(backend):
    counted, text = Counted(backend, piece_chars=4), conversation("a", 5)
    assert counted.reads(text, "ours") == text
    assert counted.reads(text + "<s>more", "ours") == text[-14:] + "<s>more"
    assert counted.reads(text, "theirs") == text
    assert counted.reads("<s>before" + text, "ours") == "<s>before" + text


def test_a_full_cache_drops_the_end_of_the_conversation_that_was_used_least_recently(backend):
    counted = Counted(backend, piece_chars=4, budget_bytes=9000)
    old, new, huge = conversation("a", 20), conversation("b", 20), conversation("B", 500)
    counted.reads(old), counted.reads(new)
    assert counted.reads(new) == new[-14:]
    assert 14 < len(counted.reads(old)) < len(old)
    counted.reads(huge)
    assert len(huge) - 40 * 14 < len(counted.reads(huge)) < len(huge)


def test_a_checkpoint_that_splits_its_special_tokens_is_not_cut_at_them(tmp_path):
    (backend := trained()).add_special_tokens(["<s>"])
    files = {"tokenizer.json": backend.to_str(), "tokenizer_config.json": {"split_special_tokens": True}}
    tokenizer, text = Tokenizer(make_checkpoint(tmp_path, files=files)), text_of(random.Random(0), 3000)
    assert tokenizer.encode_chat(text, "") == tokenizer.encode(text)


def test_a_request_has_its_earlier_turns_tokenised_once_for_each_cache_salt(tmp_path, monkeypatch):
    tokenised, encode = [], Tokenizer._encode_pieces
    monkeypatch.setattr(Tokenizer, "_encode_pieces", lambda *call: tokenised.append(call[1]) or encode(*call))
    preprocessed = Preprocessed(make_checkpoint(tmp_path, "llama", TURNS.replace("[", "<s>[")))
    messages = [{"role": "user", "content": "tide " * 200}, {"role": "assistant", "content": "Yes."}, *HI]
    prompts = {preprocessed.prompt(messages=messages, cache_salt=salt) for salt in ("ours", "ours", "theirs")}
    assert prompts == {f"<s>[user]{'tide ' * 200}<s>[assistant]Yes.<s>[user]Hi"}
    assert ["tide" in "".join(texts) for texts in tokenised] == [True, False, True]
