"""`Constraint` on real llguidance and SmolLM2's vocabulary, called as vLLM's `StructuredOutputManager` calls it."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

from kvrelay.core.grammars import spellings_of
from kvrelay.core.protocol import wire
from kvrelay.core.protocol.token_masks import token_mask
from kvrelay.workers.engine.step import STOP
from kvrelay.workers.sampling.grammar_matcher import MatcherFactory
from kvrelay.workers.vllm.child.constraint import Constraint

VOCAB_SIZE = 49_152 + 40  # Models pad their vocabularies, and this one ends within a word of the bitmask.
END = 2
PIN = "start: /[0-9]{3}/"
NUMBER = "start: /[0-9]+/"
ANY = None


@pytest.fixture(scope="module")
def spellings(tokenizer):
    return spellings_of(tokenizer)


@pytest.fixture(scope="module")
def digits(spellings):
    """By value. SmolLM2 has no token of several digits."""
    return [spellings.index(b"%d" % digit) for digit in range(10)]


@pytest.fixture(scope="module")
def letter(spellings):
    return spellings.index(b"x")


@pytest.fixture(scope="module")
def constrain(spellings):
    factory = MatcherFactory(lambda: spellings, VOCAB_SIZE)

    def make(grammar=None, output=(), **params):
        grammar = grammar and f'%llguidance {{"no_forcing": true}}\n{grammar}'  # As frontends write them.
        params = wire.SamplingParams(99, grammar=grammar, **{"stop_token_ids": frozenset([END])} | params)
        request = wire.Request("r", [], params, list(output))
        return Constraint(request, grammar and factory.make(request))

    yield make
    factory.close()


def only(*tokens):
    return token_mask(VOCAB_SIZE, frozenset(tokens), frozenset())


def allowed(constraint):
    """The tokens in the row that it fills, or `ANY`. The row holds an earlier request's bits, as in vLLM."""
    words = np.full(-(-VOCAB_SIZE // 32), 0x55555555, np.int32)
    constraint.fill_bitmask({3: SimpleNamespace(numpy=lambda: words)}, 3)
    bits = np.unpackbits(words.view(np.uint8), bitorder="little")
    return ANY if bits.all() else set(np.flatnonzero(bits).tolist())


def step(constraint, *tokens):
    constraint.accept_tokens("r", list(tokens))
    return constraint.judge(len(tokens))


def draft_rows(constraint, drafts, kept_invalid):
    """The masks of a step with draft tokens. vLLM 0.36 keeps the first invalid one among them, and 0.32 does not."""
    rows, advanced = [], 0
    for token in drafts[: len(constraint.validate_tokens(drafts)) + kept_invalid]:
        rows.append(allowed(constraint))
        if constraint.is_terminated() or not constraint.accept_tokens("r", [token]):
            break
        advanced += 1
    else:
        rows.append(allowed(constraint))
    if advanced:
        constraint.rollback(advanced)
    return rows


def test_the_mask_has_the_tokens_that_can_continue_the_text(constrain, spellings):
    constraint = constrain("start: /(sea|ship)[a-z]*;/")
    assert step(constraint, spellings.index(b"sea")) == (1, None)
    fitting = {token for token, text in enumerate(spellings) if (text.isalpha() and text.islower()) or text == b";"}
    assert allowed(constraint) == fitting and len(fitting) > 1000


def test_a_request_ends_with_the_token_that_completes_its_grammar(constrain, digits):
    constraint = constrain(PIN)
    for digit in digits[:2]:
        assert allowed(constraint) == set(digits) and step(constraint, digit) == (1, None)
    assert step(constraint, digits[2]) == (1, STOP)
    assert allowed(constraint) is ANY  # A step that is in flight must still sample something.


def test_a_stop_token_may_come_only_once_the_text_is_whole(constrain, digits):
    constraint = constrain(NUMBER)
    assert allowed(constraint) == set(digits)
    step(constraint, digits[7])
    assert allowed(constraint) == {*digits, END}
    assert step(constraint, END) == (1, STOP)


def test_a_special_token_is_matched_as_its_text(constrain, spellings):
    constraint, marker = constrain("start: /<\\|im_(start|x)\\|>/"), spellings.index(b"<|im_start|>")
    assert marker in allowed(constraint) and step(constraint, marker) == (1, STOP)


def test_it_goes_on_from_earlier_output(constrain, digits):
    assert step(constrain(PIN, digits[:2]), digits[5]) == (1, STOP)
    assert allowed(constrain(NUMBER, digits[:1])) == {*digits, END}


def test_earlier_output_that_is_complete_gets_no_further_token(constrain, digits, letter):
    constraint = constrain(PIN, digits[:3])
    assert allowed(constraint) is ANY and step(constraint, letter) == (0, STOP)


@pytest.mark.parametrize(("grammar", "is_resumed"), [("start: missing", False), (PIN, True)])
def test_a_grammar_that_cannot_be_followed_ends_the_request_with_no_token(constrain, letter, grammar, is_resumed):
    constraint = constrain(grammar, [letter] * is_resumed)
    assert allowed(constraint) is ANY
    count, finish = step(constraint, letter)
    assert count == 0 and finish.error.startswith("The output's grammar could not be followed")


def test_the_first_token_has_its_own_mask_unless_it_has_come_already(constrain):
    masks = {"token_mask": only(5, 6, VOCAB_SIZE - 1), "first_token_mask": only(7)}
    constraint = constrain(**masks)
    assert allowed(constraint) == {7} and step(constraint, 7) == (1, None)
    assert allowed(constraint) == allowed(constrain(output=[7], **masks)) == {5, 6, VOCAB_SIZE - 1}


def test_any_token_may_follow_a_first_one_that_alone_is_masked(constrain):
    constraint = constrain(first_token_mask=only(7))
    step(constraint, 7)
    assert allowed(constraint) is ANY and step(constraint, 9) == (1, None)


def test_a_token_must_pass_both_the_grammar_and_the_mask(constrain, digits, letter):
    assert allowed(constrain(PIN, token_mask=only(digits[4], letter))) == {digits[4]}
    count, finish = step(constrain(PIN, token_mask=only(letter)), letter)
    assert count == 0 and finish.is_invalid and "allowed_token_ids" in finish.error


@pytest.mark.parametrize("stray", [-1, END, 300, VOCAB_SIZE - 1, 10**6])
def test_a_token_that_got_past_the_mask_is_dropped_and_fails_the_request(constrain, digits, stray):
    count, finish = step(constrain("start: /[0-9]{3,}/"), digits[1], stray, digits[2])
    assert count == 1 and "does not allow" in finish.error


@pytest.mark.parametrize("kept_invalid", [0, 1], ids=["0.32", "0.36"])
class TestDraftTokens:
    def test_each_gets_the_mask_of_its_own_position(self, constrain, digits, letter, kept_invalid):
        constraint = constrain(NUMBER)
        rows = draft_rows(constraint, [digits[1], letter, digits[2]], kept_invalid)
        assert rows == [set(digits), {*digits, END}]
        assert allowed(constraint) == set(digits) and step(constraint, digits[1], digits[3]) == (2, None)

    def test_those_that_would_complete_the_grammar_leave_no_trace(self, constrain, digits, letter, kept_invalid):
        constraint = constrain(PIN)
        step(constraint, digits[0])
        assert draft_rows(constraint, [digits[1], digits[2], letter], kept_invalid) == [set(digits)] * 2 + [ANY] * 2
        assert allowed(constraint) == set(digits) and step(constraint, digits[5]) == (1, None)
        assert allowed(constraint) == set(digits) and step(constraint, digits[6]) == (1, STOP)

    def test_a_stop_token_among_them_leaves_no_trace(self, constrain, digits, letter, kept_invalid):
        constraint = constrain("start: /[0-9]{1,3}/")
        step(constraint, digits[0])
        draft_rows(constraint, [digits[1], END, letter], kept_invalid)
        assert step(constraint, digits[1]) == (1, None) and step(constraint, digits[2]) == (1, STOP)

    def test_those_that_are_accepted_past_the_end_are_dropped(self, constrain, digits, letter, kept_invalid):
        constraint, drafts = constrain(PIN), [digits[1], digits[2], letter]
        step(constraint, digits[0])
        draft_rows(constraint, drafts, kept_invalid)
        assert step(constraint, *drafts, letter) == (2, STOP)

    def test_the_first_tokens_mask_comes_back(self, constrain, kept_invalid):
        constraint = constrain(token_mask=only(5), first_token_mask=only(7))
        assert draft_rows(constraint, [7, 5, 7], kept_invalid) == [{7}, {5}, {5}]
        assert allowed(constraint) == {7}


def test_a_mask_that_was_prepared_on_another_thread_is_the_one_used(constrain, digits):
    constraint = constrain(NUMBER)
    step(constraint, digits[0])
    with ThreadPoolExecutor(1) as threads:
        constraint.prepare_mask(threads)
        assert allowed(constraint) == {*digits, END}
    assert not constraint.is_busy
