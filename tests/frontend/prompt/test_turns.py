"""Conversations as agents send them, through templates that were not written for them."""

import random

import pytest

from kvrelay.core.errors import InvalidRequestError
from kvrelay.frontend.prompt.templates import loops
from tests.frontend.prompt.test_templates import KNOWN, load
from tests.support.checkpoints import HI, TIDE, TURNS, Preprocessed, make_checkpoint

# Like Gemma 2's: no system message, no tools, and strict alternation.
STRICT = (
    "{% for m in messages %}{% if m.role != ['user', 'assistant'][loop.index0 % 2] %}{{ raise_exception('No.') }}"
    "{% endif %}[{{ m.role }}]{{ m.content }}{% endfor %}"
)
OWN = {"strict": STRICT, "plain": TURNS}
BARE = {"type": "function", "function": {"name": "bare"}}
LOOSE_PROPERTIES = {
    "any": {},
    "either": {"anyOf": [{"type": "string"}, {"type": "null"}], "default": None},
    "both": {"type": ["string", "number"]},
    "items": {"type": "array"},
    "map": {"type": "object", "additionalProperties": {"type": "string"}},
    "level": {"enum": [1, 2], "default": 1},
}
LOOSE = {"type": "function", "function": {"name": "loose", "parameters": {"properties": LOOSE_PROPERTIES}}}


@pytest.fixture(scope="module", params=[*OWN, *KNOWN])
def preprocessed(request, tmp_path_factory):
    folder, name = tmp_path_factory.mktemp("model"), request.param
    return Preprocessed(make_checkpoint(folder, None, OWN[name])) if name in OWN else load(name, folder, KNOWN[name][0])


def said(role, text):
    return {"role": role, "content": text}


def calling(*ports, prefix="toolu_01A09q90qw90lq917835lq9"):
    calls = [{"function": {"name": "get_tide", "arguments": {"port": port}}} for port in ports]
    return {"role": "assistant", "tool_calls": [c | {"id": prefix and f"{prefix}{at}"} for at, c in enumerate(calls)]}


def tangled(rng):
    """A conversation in any order, and the texts that it holds."""
    marks, messages = [], []

    def mark():
        marks.append(f"w{len(marks)}w")
        return marks[-1]

    for kind in rng.choices(
        ["system", "developer", "user", "assistant", "calls", "tool", "empty"], k=rng.randint(1, 7)
    ):
        if kind == "calls":
            messages.append(
                turn := calling(*(mark() for _ in range(rng.randint(1, 2))), prefix=rng.choice([None, "c"]))
            )
            messages += [said("system", mark())] if rng.random() < 0.2 else []
            messages += [said("tool", mark()) | {"tool_call_id": call["id"]} for call in turn["tool_calls"]]
        elif kind == "empty":
            messages.append(said(rng.choice(["system", "user", "assistant"]), rng.choice([None, "", []])))
        else:
            messages.append(said(kind, mark()))
    return messages, marks


def test_every_text_of_any_conversation_reaches_the_model_once(preprocessed):
    rng = random.Random(0)
    for _ in range(60):
        messages, marks = tangled(rng)
        prompt = preprocessed.prompt(messages=messages, tools=rng.choice([[], [TIDE]]))
        assert [mark for mark in marks if prompt.count(mark) != 1] == [], messages


@pytest.mark.parametrize("role", ["system", "developer"])
def test_a_later_instruction_stays_in_its_place_and_leaves_the_prompt_before_it_alone(preprocessed, role):
    loop = [calling("Brest") | {"reasoning_content": "My plan"}, said("tool", "LAST")]
    for before, after in [
        ([said("user", "LAST")], []),
        ([*HI, *loop], []),
        ([*HI, said("assistant", "LAST")], [said("user", "Next")]),
    ]:
        before = [said("system", "Be brief."), *before]
        without = preprocessed.prompt(messages=before + after, tools=[TIDE])
        prompt = preprocessed.prompt(messages=[*before, said(role, "REMINDER"), *after], tools=[TIDE])
        assert prompt.partition("LAST")[0] == without.partition("LAST")[0]
        assert prompt.index("LAST") < prompt.index("REMINDER") < (prompt + "Next").index("Next")


def test_tools_with_little_or_loose_schemas_reach_the_model(preprocessed):
    prompt = preprocessed.prompt(tools=[BARE, LOOSE])
    assert all(word in prompt for word in ("bare", "loose", *LOOSE_PROPERTIES))


def test_what_a_strict_template_is_given(tmp_path):
    messages = [said("system", "a"), *HI, said("user", "b"), said("developer", "c"), said("assistant", "d")]
    prompt = Preprocessed(make_checkpoint(tmp_path, None, STRICT)).prompt(messages=[*messages, said("assistant", "e")])
    assert prompt == "[user]a\n\nHi\n\nb\n\n<system>\nc\n</system>[assistant]d\n\ne"


def test_results_that_lack_ids_are_paired_by_order_in_the_same_way_each_time(tmp_path):
    template = (
        "{% for m in messages %}{% for c in m.tool_calls %}{{ c.id }}{{ c.function.arguments.values() | join }}"
        "{% endfor %}{{ m.tool_call_id }}{{ m.content }}{% endfor %}"
    )
    preprocessed = Preprocessed(make_checkpoint(tmp_path, None, template), tool_call_parser="none")
    results = [said("tool", "=B") | {"tool_call_id": "c1"}, said("tool", "=A")]
    assert preprocessed.prompt(messages=[*HI, calling("a", "b", prefix="c"), *results]) == "Hic0ac1bc1=Bc0=A"
    assert preprocessed.prompt(messages=[*HI, calling("a", prefix=None), results[1]]) == "Hicall00000acall00000=A"


def test_a_template_that_has_used_up_its_time_is_a_400(tmp_path, monkeypatch):
    preprocessed = Preprocessed(make_checkpoint(tmp_path, None, TURNS))
    monkeypatch.setattr(loops, "CPU_SECONDS", -1)
    monkeypatch.setattr(loops, "_LOOK_EVERY_S", 0)
    with pytest.raises(InvalidRequestError, match="Send fewer messages"):
        preprocessed.preprocess()


@pytest.mark.parametrize(
    ("body", "expected", "left"),
    [
        ("{% if not ns.found %}{{ i }}{% set ns.found = i == 2 %}{% endif %}", "12", "456"),
        ("{% if ns.found %}{% elif i == 2 %}{% set ns.found = true %}{% else %}{{ i }}{% endif %}", "1", "456"),
        ("{% if ns.found %}{{ i }}{% else %}{% set ns.found = i == 4 %}{% endif %}", "56", ""),
        ("{% if i.imag %}{% else %}{{ i }}{% endif %}", "123456", ""),
        ("{% if not loop.first %}{{ i }}{% endif %}", "23456", ""),
    ],
)
def test_a_loop_ends_early_only_when_the_rest_would_do_nothing(tmp_path, body, expected, left):
    start = "{% set ns = namespace(found=false) %}{% set items = range(1, 7) | select %}{% for i in items %}"
    template = start + body + "{% endfor %}|{{ items | join }}"
    assert Preprocessed(make_checkpoint(tmp_path, None, template)).prompt() == f"{expected}|{left}"
