import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models

from kvrelay.core.tokenization.vocabulary import Vocabulary
from kvrelay.frontend.output.detokenizer import Detokenizer


def vocabulary_of(backend):
    return Vocabulary(backend.id_to_token, backend.decoder.decode, {}, set())


def stream(vocabulary, ids, skip_special_tokens=True):
    detokenizer = Detokenizer(vocabulary, vocabulary.special_ids if skip_special_tokens else set())
    return [*map(detokenizer.push, ids), detokenizer.flush()]


@pytest.fixture(scope="module")
def backend(smollm):
    return Tokenizer.from_file(str(smollm.path / "tokenizer.json"))


@pytest.fixture(scope="module")
def sentencepiece():
    pieces = ["<0xE6>", "<0xBD>", "<0xAE>", "▁high", "▁", "tide"]
    backend = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, [], byte_fallback=True))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.decoder = decoders.Sequence(steps)
    return vocabulary_of(backend)


@given(st.lists(st.one_of(st.integers(0, 400), st.integers(0, 49_200))), st.booleans())
def test_any_ids_give_the_text_of_a_whole_decode(backend, tokenizer, ids, skip):
    assert "".join(stream(tokenizer.vocabulary, ids, skip_special_tokens=skip)) == backend.decode(ids, skip)


def test_a_split_character_is_held_until_it_is_whole_or_the_stream_ends(sentencepiece):
    assert stream(sentencepiece, [0, 1, 2]) == ["", "", "潮", ""]
    assert stream(sentencepiece, [0, 1]) == ["", "", "\ufffd"]


def test_sentencepiece_spaces_survive(sentencepiece):
    assert stream(sentencepiece, [3, 4, 5]) == [" high", " ", "tide", ""]


def test_an_unknown_id_decodes_to_nothing_even_inside_a_character(sentencepiece):
    assert "".join(stream(sentencepiece, [0, 999, 1, 2, 999])) == "潮"


def test_bytes_that_never_form_a_character_do_not_pile_up(sentencepiece):
    assert stream(sentencepiece, [1] * 1000)[:-1] == ["\ufffd"] * 1000


@pytest.mark.parametrize(
    ("decoder", "pieces", "text"),
    [
        (decoders.Metaspace(), ["▁high", "er"], " higher"),
        (decoders.WordPiece(), ["high", "##er"], " higher"),
        (decoders.BPEDecoder(), ["high", "er</w>"], "higher "),
    ],
)
def test_other_decoders(decoder, pieces, text):
    backend = Tokenizer(models.WordLevel({piece: index for index, piece in enumerate(pieces)}))
    backend.decoder = decoder
    assert "".join(stream(vocabulary_of(backend), [0, 1])) == text
