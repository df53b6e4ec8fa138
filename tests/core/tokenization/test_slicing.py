"""A text has the same tokens in slices as it has whole, in every pipeline that allows cuts."""

import random

import pytest
import tokenizers
from tokenizers import AddedToken, Regex, decoders, models, normalizers, trainers
from tokenizers.pre_tokenizers import ByteLevel, Digits, Metaspace, Sequence, Split

from kvrelay.core.tokenization import slicing
from kvrelay.core.tokenization.slicing import PATTERNS, safe_cuts, slices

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


@pytest.mark.parametrize(("seed", "splitter"), list(enumerate(KNOWN + OTHERS)))
def test_the_tokens_are_those_of_the_whole_text_in_every_pipeline_that_is_accepted(seed, splitter, monkeypatch):
    monkeypatch.setattr(slicing, "_SLICE_CHARS", 3)
    rng, plain, accepted = random.Random(seed), trained(splitter).to_str(), 0
    for _ in range(80):
        backend = tokenizers.Tokenizer.from_str(plain)
        backend.normalizer = rng.choice([None, None, normalizers.NFC(), normalizers.NFC(), normalizers.Prepend("a")])
        for content in rng.sample(ADDED, rng.randrange(3)):
            flags = {name: rng.random() < 0.3 for name in ("lstrip", "rstrip", "single_word", "normalized")}
            backend.add_tokens([AddedToken(content, **flags)])
        if cuts := safe_cuts(backend):
            accepted += 1
            texts = [text_of(rng, rng.randrange(100)) for _ in range(10)]
            sliced = [[i for part in slices(text, cuts) for i in backend.encode(part).ids] for text in texts]
            assert sliced == [backend.encode(text).ids for text in texts]
    assert accepted > 15 if seed < len(KNOWN) else not accepted
