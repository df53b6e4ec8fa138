import random

import pytest

from kvrelay.core.protocol.wire import Request, SamplingParams
from kvrelay.workers.engine.sequence import Sequence
from kvrelay.workers.engine.speculation.context_drafter import ContextDrafter
from kvrelay.workers.engine.speculation.ngram_index import NgramIndex, hashes_at

TEXT = list(range(100, 200))


class Reply:
    def __init__(self, prompt, prediction=(), output=()):
        request = Request("", list(prompt), SamplingParams(1000), list(output), prediction=list(prediction))
        self.sequence = Sequence(request, b"", 0)
        self.drafter = ContextDrafter(self.sequence)

    def write(self, tokens, budget=4096):
        for token in tokens:
            self.sequence.tokens.append(token)
            assert self.drafter.follow(None, 0, budget) <= budget
        return self

    def draft(self, most=4):
        return list(self.drafter.propose(most).tokens) if self.drafter.chance else []


def test_a_copy_of_the_prompt_or_of_the_output_goes_on():
    assert Reply(TEXT).write([1, 120, 121]).draft() == [122, 123, 124, 125]
    assert Reply([1, 2]).write([*TEXT, 3, 120, 121]).draft() == [122, 123, 124, 125]
    assert Reply(TEXT).write([1, 2, 120]).draft() == []


def test_a_repetition_goes_on_past_the_end_of_the_text():
    assert Reply(TEXT).write([1, 2, 3, 1, 2]).draft(7) == [3, 1, 2, 3, 1, 2, 3]


def test_the_longer_match_wins_over_the_later_one():
    assert Reply([*TEXT, 0, 123, 124, 7, 7]).write(TEXT[20:25]).draft(2) == [125, 126]


@pytest.mark.parametrize("edit", [[1, 131], [1, 2, 3, 130], [140]], ids=["replace", "insert", "delete"])
def test_one_token_finds_the_copy_again_after_an_edit(edit):
    assert Reply(TEXT).write([*TEXT[:30], *edit]).draft(2) == [edit[-1] + 1, edit[-1] + 2]


def test_a_prediction_is_followed_from_its_first_token_and_to_its_end():
    reply = Reply([1, 2], TEXT).write([100])
    assert reply.draft() == [101, 102, 103, 104] and reply.drafter.propose(1).source == "prediction"
    assert reply.write(TEXT[1:-2]).draft() == [198, 199]
    assert reply.write([198, 199]).draft() == []


def test_a_prediction_is_found_after_a_long_preamble_and_after_a_migration():
    assert Reply([1, 2], TEXT).write([*range(500, 560), 100, 101]).draft(2) == [102, 103]
    assert Reply([1, 2], TEXT, output=TEXT[:60]).write([160]).draft(2) == [161, 162]


def test_a_long_prompt_is_indexed_a_slice_at_a_time_from_its_end():
    prompt = list(range(100, 100_100))
    reply = Reply(prompt).write([100_080, 100_081])
    assert reply.draft(1) == [100_082]
    assert reply.write([1, 200, 201]).draft() == []
    assert reply.write([*range(2, 40), *range(300, 305)]).draft(1) == [305]


def test_acceptance_falls_with_wrong_guesses_and_rises_with_right_ones_though_none_is_verified():
    rng, reply = random.Random(0), Reply(TEXT)
    for index in range(40):
        at = rng.randrange(90)
        reply.write([1000 + index, *TEXT[at : at + 2]])
    assert 0 < reply.drafter.chance < 0.1
    assert reply.write([1, *TEXT[:40]]).drafter.chance > 0.9


def test_slices_fill_the_index_as_single_tokens_do():
    text = random.Random(0).choices([0, 1, 2, 2**31 - 1], k=500)
    singly, sliced = NgramIndex(text, 500), NgramIndex(text, 500)
    for end in range(2, 501):
        singly.add(hashes_at(text, end), end)
    sliced.add_later(range(501))
    assert sum(iter(lambda: sliced.work_off(37), 0)) == 499
    hashes = [it for end in range(5, 501) for it in hashes_at(text, end)]
    assert list(map(sliced.find, hashes)) == list(map(singly.find, hashes))
