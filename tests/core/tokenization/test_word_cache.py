"""A text has the same tokens word by word as it has whole, wherever that way is taken."""

import random

import pytest
import tokenizers
from tokenizers import AddedToken, Regex, decoders, models, normalizers, trainers
from tokenizers.pre_tokenizers import ByteLevel, Digits, Metaspace, Sequence, Split

from kvrelay.core.tokenization import word_cache
from kvrelay.core.tokenization.vocabulary import Vocabulary
from kvrelay.core.tokenization.word_cache import PATTERNS, WordCache, splits_into_words
from kvrelay.core.tokenizer import Tokenizer
from tests.support.checkpoints import make_checkpoint

BITS = [*"ab'.1潮é\u0301\n\r\t\x1c\x85\xa0\u2003", "'s", "12", "<s>", *"<s>;\u037e", *" " * 8]
ADDED = ["<s>", "a b", "  ", " a", "a ", "\n ", "\n\n", "ab", "潮 ", "a;", "a.b", "b\n", ".a.", "s>a"]


def split_by(pattern):
    return Sequence([Split(Regex(pattern), "isolated"), ByteLevel(add_prefix_space=False, use_regex=False)])


KNOWN = [ByteLevel(add_prefix_space=False), Sequence([Digits(True), ByteLevel(False)]), *map(split_by, PATTERNS)]
OTHERS = [None, ByteLevel(), ByteLevel(add_prefix_space=False, use_regex=False), Metaspace(), split_by(r"\S+ ")]


def text_of(rng, length):
    return "".join(rng.choices(BITS, k=length))


def trained(splitter):
    """With merges across any cut that the splitter does not make."""
    backend = tokenizers.Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = splitter, decoders.ByteLevel()
    texts = [text_of(random.Random(seed), 300) for seed in range(20)]
    backend.train_from_iterator(texts, trainers.BpeTrainer(vocab_size=600, show_progress=False))
    return backend


def cache_over(backend, read, **settings):
    def encode(texts):
        read.extend(texts)
        return [backend.encode(text).ids for text in texts]

    added = {number: token.content for number, token in backend.get_added_tokens_decoder().items()}
    vocabulary = Vocabulary(backend.id_to_token, backend.decoder.decode, added, set())
    return WordCache(encode, vocabulary.bytes_of, added.values(), **settings)


@pytest.mark.parametrize(("seed", "splitter"), list(enumerate(KNOWN + OTHERS)))
def test_the_tokens_are_those_of_the_whole_text_in_every_pipeline_that_is_accepted(seed, splitter, monkeypatch):
    monkeypatch.setattr(word_cache, "_SLICE_CHARS", 20)
    rng, plain, accepted = random.Random(seed), trained(splitter).to_str(), 0
    for _ in range(80):
        backend = tokenizers.Tokenizer.from_str(plain)
        backend.normalizer = rng.choice([None, None, normalizers.NFC(), normalizers.NFC(), normalizers.Prepend("a")])
        for content in rng.sample(ADDED, rng.randrange(3)):
            flags = {name: rng.random() < 0.3 for name in ("lstrip", "rstrip", "single_word", "normalized")}
            backend.add_tokens([AddedToken(content, **flags)])
        if splits_into_words(backend):
            accepted += 1
            texts = [text_of(rng, rng.randrange(100)) for _ in range(10)]
            cache = cache_over(backend, [], max_words=30)
            assert list(map(cache.encode, texts)) == [backend.encode(text).ids for text in texts]
    assert accepted > 15 if seed < len(KNOWN) else not accepted


def test_a_word_is_tokenised_once_until_the_table_is_full():
    cache = cache_over(trained(KNOWN[0]), read := [], max_words=4)

    def reads(text):
        read.clear()
        cache.encode(text)
        return sorted(" ".join(read).split())

    assert reads("a b b") == ["a", "b"]
    assert reads("a b ab 1") == ["1", "ab"]
    assert reads("a") == ["a"]


def test_code_shares_its_names_and_signs_with_other_lines():
    cache = cache_over(trained(KNOWN[0]), read := [])
    cache.encode("a.b(ab) = b.a")
    read.clear()
    cache.encode("a.a(ab) = b.b")
    assert read == []


def test_a_salted_text_neither_finds_words_nor_leaves_any(tmp_path, monkeypatch):
    read, encode = [], Tokenizer._encode_each
    monkeypatch.setattr(Tokenizer, "_encode_each", lambda *call: read.append("".join(call[1])) or encode(*call))
    tokenizer = Tokenizer(make_checkpoint(tmp_path, files={"tokenizer.json": trained(KNOWN[0]).to_str()}))
    for salt in ("ours", "", "", "theirs"):
        assert tokenizer.encode_chat(" ab ab", salt) == tokenizer.encode(" ab ab")
    assert read == [" ab ab", " ab", " ab ab"]
