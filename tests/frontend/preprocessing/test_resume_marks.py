"""The marks lie where another conversation, and a next turn, really part from a prompt."""

from itertools import takewhile
from operator import eq

from tests.support.chat_templates import every_template, preprocessor
from tests.support.checkpoints import TIDE, TURNS, Preprocessed, make_checkpoint

SYSTEM = {"role": "system", "content": "You know the tides. " * 20}
QUESTION = {"role": "user", "content": "When is high water in Brest? " * 10}
REPLY = {"role": "assistant", "content": "At noon.", "reasoning_content": "The moon is full."}


@every_template
def test_later_prompts_share_all_before_a_mark_and_little_more(name):
    def child(*messages, wants_marks=False):
        return preprocessor(name).preprocess(wants_marks, messages=[SYSTEM, *messages], tools=[TIDE])[1]

    first, unmarked = child(QUESTION, wants_marks=True), child(QUESTION)
    assert (unmarked.prompt, unmarked.resume_marks) == (first.prompt, [])
    other, next_turn = child({"role": "user", "content": "Hi"}), child(QUESTION, REPLY, QUESTION)
    shared = [len(list(takewhile(bool, map(eq, first.prompt, it.prompt)))) for it in (other, next_turn)]
    assert first.resume_marks[0] == shared[0]
    if "istral" not in name:  # These move the tools to the last question.
        assert 0 <= shared[1] - first.resume_marks[1] <= 60  # A token is a byte here.


def test_a_template_that_refuses_the_probe_costs_only_the_marks(tmp_path):
    template = "{{ raise_exception('Too short.') if messages[-1].content | length < 5 }}" + TURNS
    child = Preprocessed(make_checkpoint(tmp_path, None, template)).preprocess(True, messages=[QUESTION])[1]
    assert child.prompt and child.resume_marks == []
