"""What an assistant wrote beside its calls stays in the prompt, and nothing that it wrote makes a template refuse."""

import json
import random

import pytest

from tests.support.chat_templates import every_template, own_and_public, preprocessor
from tests.support.checkpoints import HI, TIDE, TURNS, Preprocessed, make_checkpoint, needs_templates

THINKING = {"chat_template_kwargs": {"enable_thinking": True}, "tools": [TIDE]}
CLOSING = [{"role": "assistant", "content": "ANSWER"}, {"role": "user", "content": "NEXT"}]


def step(number, calls=1, **fields):
    made = [
        {"id": f"c{number}{at}", "function": {"name": "get_tide", "arguments": {"port": f"PORT{number}{at}"}}}
        for at in range(calls)
    ]
    turn = {"role": "assistant", "content": f"TEXT{number}", "reasoning": f"PLAN{number}", "tool_calls": made}
    results = [{"role": "tool", "tool_call_id": call["id"], "content": f"RESULT{call['id']}"} for call in made]
    return [turn | fields, *results]


@every_template
def test_reasoning_and_text_come_once_and_before_their_calls(name):
    prompt = preprocessor(name).prompt(messages=[*HI, *step(0), *CLOSING, *step(1, calls=2), *step(2)], **THINKING)
    marks = [
        "TEXT0",
        "PORT00",
        "NEXT",
        "PLAN1",
        "TEXT1",
        "PORT10",
        "RESULTc11",
        "PLAN2",
        "TEXT2",
        "PORT20",
        "RESULTc20",
    ]
    if name == "harmony-with-no-extension":  # The template takes that text for reasoning, and drops it at the answer.
        marks.remove("TEXT0")
    assert [prompt.count(mark) for mark in marks] == [1] * len(marks) and sorted(marks, key=prompt.index) == marks
    assert "<tool_response>" not in prompt or "tool_response" in preprocessor(name).family.templates.choose().source


@every_template
def test_a_tool_loop_keeps_its_prefix(name):
    messages, prompts = list(HI), []
    for number, fields in enumerate([{}, {"content": None}, {"reasoning": None}, {}, {}]):
        messages += step(number, **fields)
        prompts.append(preprocessor(name).prompt(messages=messages, **THINKING))
    for at in range(4):
        assert prompts[at + 1].startswith(prompts[at][: prompts[at].index(f"RESULTc{at}0")])


@own_and_public("harmony", "openai-gpt-oss-120b")
def test_harmony_has_reasoning_in_analysis_until_the_answer_and_a_preamble_in_commentary(name):
    analysis = "<|start|>assistant<|channel|>analysis<|message|>PLAN0<|end|>"
    rest = "<|start|>assistant<|channel|>commentary<|message|>TEXT0<|end|><|start|>assistant to=functions.get_tide<"
    assert "Hi<|end|>" + analysis + rest in preprocessor(name).prompt(messages=[*HI, *step(0)], tools=[TIDE])
    for messages in (step(0, reasoning=None), [*step(0), *CLOSING]):
        assert "Hi<|end|>" + rest in preprocessor(name).prompt(messages=[*HI, *messages], tools=[TIDE])


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("declaring", "[assistant]<thought>PLAN0</thought>TEXT0<call>get_tide"),
        ("demanding", '[assistant]PLAN0\n\nTEXT0[assistant]{"name"'),
        ("chunked", "[assistant][THINK]PLAN0[/THINK]TEXT0[CALL]"),
        ("empty-thinking", "[assistant]<think>PLAN0</think>TEXT0<call>"),
        *(
            pytest.param(*case, marks=needs_templates)
            for case in [
                ("google-gemma-4-31B-it", "PLAN0\n<channel|>TEXT0<|tool_call>call:get_tide"),
                ("mistralai-Mistral-Nemo-Instruct-2407", "[/INST]PLAN0\n\nTEXT0[TOOL_CALLS][{"),
                ("mistralai-Ministral-3-14B-Reasoning-2512", "[/INST][THINK]PLAN0[/THINK]TEXT0[TOOL_CALLS]"),
                ("meta-llama-Llama-3.1-8B-Instruct", "TEXT0<|eot_id|><|start_header_id|>assistant"),
                ("deepseek-ai-DeepSeek-V3.1", "<｜Assistant｜><think>PLAN0</think>TEXT0<｜tool▁calls▁begin｜>"),
            ]
        ),
    ],
)
def test_they_are_written_in_the_templates_own_form(name, expected):
    assert expected in preprocessor(name).prompt(messages=[*HI, *step(0)], **THINKING)


@own_and_public("empty-thinking", "deepseek-ai-DeepSeek-V3.1")
def test_a_finished_turn_loses_its_block_of_reasoning(name):
    assert "PLAN0" not in preprocessor(name).prompt(messages=[*HI, *step(0), *CLOSING], **THINKING)


def test_reasoning_stays_beside_calls_that_are_written_as_text(tmp_path):
    preprocessed = Preprocessed(make_checkpoint(tmp_path, None, TURNS + "{# </think> #}"))
    assert "[assistant]<think>PLAN0</think>TEXT0\n<tool_call>" in preprocessed.prompt(
        messages=[*HI, *step(0)], tools=[TIDE]
    )


def test_a_marker_that_a_template_refuses_changes_nothing_else():
    def prompt(text):
        return preprocessor("harmony").prompt(messages=[*HI, *step(0, reasoning=text), *step(1)], tools=[TIDE])

    assert prompt("a <|channel|> b") == prompt("MARKER").replace("MARKER", "a <|channel|> b")


MARKERS = [
    "<|channel|>analysis<|message|>", "<|channel|>final<|message|>", "<think>", "</think>", "[THINK]", "<|channel>",
    "<channel|>", "<tool_call>", "<tool_response>x</tool_response>", "{{ x }}", " ", "", "\n", "plain",
]  # fmt: skip
VALUES = [None, True, -0.0, 1e308, 10**900, "", "<|end|>", [], {}, [None, [{}]], {"items": {"keys": None}}]
DEEP = json.loads('{"a": [' * 95 + "]}" * 95)
KEYS = ["items", "keys", "get", "values", "update", "", "a b", "__class__", "type", "0"]


def awkward(rng):
    def text():
        return "".join(rng.choices(MARKERS, k=rng.randint(1, 2)))

    def call():
        arguments = {key: rng.choice(VALUES) for key in rng.sample(KEYS, rng.randint(0, 3))}
        function = {"name": rng.choice(["get_tide", "", "no such", "<|end|>"])}
        function["arguments"] = json.dumps(DEEP if rng.random() < 0.05 else arguments)
        return {"id": rng.choice([None, "", "c", "123456789"]), "function": function}

    messages = []
    for role in rng.choices(["system", "user", "assistant", "tool"], [1, 2, 4, 2], k=rng.randint(1, 5)):
        message = {"role": role, "content": rng.choice([None, text(), text(), [{"type": "text", "text": text()}]])}
        if role == "assistant":
            message["reasoning"] = rng.choice([None, text()])
            message["tool_calls"] = [call() for _ in range(rng.choice([0, 0, 1, 2]))]
        if role == "tool":
            message["tool_call_id"] = rng.choice([None, "", "c", "123456789"])
        messages.append(message)
    return messages


@every_template
def test_no_history_is_refused(name):
    rng = random.Random(0)
    for _ in range(60):
        ending = rng.choice([[], [{"role": "user", "content": "LAST"}]])
        prompt = preprocessor(name).prompt(messages=awkward(rng) + ending, tools=rng.choice([[], [TIDE]]))
        assert prompt.count("LAST") == len(ending)


def test_a_call_that_a_template_refuses_is_written_as_text():
    turn, result = step(0)
    turn["tool_calls"][0]["function"]["name"] = ""
    prompt = preprocessor("chunked").prompt(messages=[*HI, turn, result])
    assert 'TEXT0\n{"name": "", "arguments": {"port": "PORT00"}}[user]<tool_response>\nRESULTc00' in prompt
