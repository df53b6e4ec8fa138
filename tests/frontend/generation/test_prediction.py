"""A prediction's tokens, and the count of those that a reply has."""

import random

import pytest

from kvrelay.core.protocol import wire
from kvrelay.core.protocol.membership import Limits
from kvrelay.core.protocol.screening import fault_in, is_sound
from kvrelay.core.tokenizer import Tokenizer
from kvrelay.frontend.generation.prediction import Prediction, encode_prediction
from kvrelay.frontend.output.dummy_spaces import NO_DUMMY_SPACES, encode_reply, in_chat
from tests.support.checkpoints import QWEN, make_checkpoint
from tests.support.sentencepieces import make_sentencepiece_checkpoint


@pytest.mark.parametrize(
    ("predicted", "output", "accepted"),
    [
        ("abcdefghij", "abcdefghij", 10),
        ("abcdefghij", "abcdXfghij", 9),
        ("abcdefghij", "abcdeXYZfghij", 10),
        ("abcdXYZefgh", "abcdefgh", 8),
        ("abcdefghij", "fghijabcde", 10),
        ("abcdefghij", "aXcdXfghXj", 0),
        ("abcdef", "abcdefabcdef", 6),
        ("abcdefabcdef", "abcdef", 6),
        ("a" * 50, "a" * 20, 20),
        ("ab", "ab", 2),
        ("ab", "XXabX", 2),
        ("abcdefgh", "ab", 2),
        ("abcdefgh", "b", 0),
        ("", "abcd", 0),
        ("abcd", "", 0),
    ],
)
def test_runs_count_once_and_stray_matches_do_not(predicted, output, accepted):
    assert Prediction(list(predicted.encode())).count_accepted(output.encode()) == accepted


@pytest.mark.parametrize("seed", range(20))
def test_edits_to_a_repetitive_text_cost_about_their_own_tokens(seed):
    rng = random.Random(seed)
    lines = [rng.choices(range(30), k=rng.randint(3, 12)) for _ in range(15)]
    predicted = [token for line in rng.choices(lines, k=200) for token in line]
    output, removed = list(predicted), 0
    for at in sorted(rng.sample(range(20, len(predicted) - 40, 20), 10), reverse=True):
        removed += (length := rng.randint(0, 10))
        output[at : at + length] = rng.choices(range(100, 200), k=rng.randint(1, 10))
    assert Prediction(predicted).count_accepted(output) == len(predicted) - removed


@pytest.mark.parametrize("legacy", [True, False])
@pytest.mark.parametrize("continues", [True, False])
def test_it_has_the_tokens_of_a_reply_with_a_dummy_space_only_where_that_has_one(tmp_path, legacy, continues):
    tokenizer = Tokenizer(make_sentencepiece_checkpoint(tmp_path, QWEN, legacy=legacy))
    spaces = in_chat(tokenizer, (), continues=continues)
    ids = encode_prediction("Hello world", tokenizer, spaces, Limits(100, 400))
    assert ids == encode_reply(tokenizer, "Hello world", spaces)


def test_it_is_cut_to_the_context_and_to_the_models_vocabulary(tmp_path):
    tokenizer = Tokenizer(make_checkpoint(tmp_path))
    assert encode_prediction("a</s>b", tokenizer, NO_DUMMY_SPACES, Limits(100, 256)) == tokenizer.encode("ab")
    assert len(encode_prediction("a" * 10**7, tokenizer, NO_DUMMY_SPACES, Limits(100, 256))) == 100


def test_a_worker_refuses_an_impossible_prediction_and_a_router_impossible_counts():
    def fault(prediction):
        request = wire.Request("r", [1], wire.SamplingParams(1), prediction=prediction)
        return fault_in(wire.Submit(request), Limits(10, 12), 16)

    assert [fault(it) for it in ([11] * 10, [12], [-1], [1] * 11)] == [None, "token ids", "token ids", "prediction"]
    statuses = (wire.Status(total_blocks=1, drafts={"context": wire.Drafts(3, it)}) for it in (3, 4, -1))
    assert list(map(is_sound, statuses)) == [True, False, False]
