"""Whether reasoning is on, where a reply starts, and what reaches the template."""

from collections import Counter

import pytest

from kvrelay.core.errors import InvalidRequestError
from kvrelay.frontend.families.registry import load_registry
from kvrelay.frontend.parsing.reasoning import ReasoningParser, ReasoningState
from kvrelay.frontend.prompt import thinking
from tests.support.checkpoints import TURNS, Preprocessed, make_checkpoint

PARSERS = load_registry().reasoning_parsers
READS_ALL = TURNS + "{{ thinking }}{{ enable_thinking }}{{ thinking_mode }}{{ reasoning_effort }}"
M3 = TURNS + "{{ {'enabled': '<mm:think>', 'disabled': '</mm:think>'}.get(thinking_mode, '') }}"


def unreachable():
    raise AssertionError("the template's default was asked for")


def test_every_parser_declares_a_mode_that_is_implemented():
    assert len(thinking.MODES) == 6
    assert {parser.mode for parser in PARSERS.values()} == thinking.MODES.keys()
    assert Counter(parser.mode for parser in PARSERS.values()) == {
        "always": 11, "enable_thinking": 6, "explicit_enable_thinking": 3, "explicit_thinking": 2, "thinking": 3,
        "mistral": 1,
    }  # fmt: skip
    assert {name: p.mode for name, p in PARSERS.items() if p.gate} == {
        "minimax-m3": "always", "hunyuan": "always", "mistral": "mistral"
    }  # fmt: skip


@pytest.mark.parametrize(
    ("name", "kwargs", "effort", "on"),
    [
        *[(name, {}, None, True) for name in ("kimi_k3", "kimi_k2", "qwen3", "minimax-m3", "deepseek-r1")],
        *[(name, {}, None, False) for name in ("deepseek-v3", "gemma4", "hunyuan", "mistral")],
        ("kimi_k3", {"thinking": False}, None, False),
        ("kimi_k2", {"thinking": False}, None, False),
        ("qwen3", {"enable_thinking": False}, None, False),
        *[("qwen3", {"enable_thinking": value}, None, True) for value in (0, None, "false")],
        ("deepseek-v3", {"thinking": True}, None, True),
        ("deepseek-v3", {"thinking": 1}, None, False),
        ("gemma4", {"enable_thinking": True}, None, True),
        ("minimax-m3", {"thinking_mode": "disabled"}, None, False),
        *[("hunyuan", {}, effort, effort in ("low", "high")) for effort in ("none", "no_think", "low", "high")],
        ("mistral", {}, "none", False),
        ("mistral", {}, "high", True),
        ("mistral", {"reasoning_effort": "high"}, "none", False),
        ("mistral", {"reasoning_effort": "none"}, "high", True),
        ("mistral", {"reasoning_effort": "high"}, None, True),
    ],
)
def test_is_reasoning_on(name, kwargs, effort, on):
    assert thinking.is_on(PARSERS[name], kwargs, effort, unreachable) is on


def test_a_seventh_mode_warns_once_and_falls_back_on_the_template(caplog):
    parser = ReasoningParser(name="novel", mode="on_tuesdays")
    assert [thinking.resolve(parser, {}, prompt, None).on for prompt in ("x", "x", "x<think>\n")] == [
        False,
        False,
        True,
    ]
    assert caplog.text.count("on_tuesdays") == 1


@pytest.mark.parametrize(
    ("name", "kwargs", "prompt", "prefix", "on", "inside"),
    [
        ("minimax-m3", {}, "x", None, True, False),
        ("minimax-m3", {"thinking_mode": "enabled"}, "x<mm:think>", None, True, True),
        ("minimax-m3", {"thinking_mode": "disabled"}, "x</mm:think>", None, False, False),
        ("minimax-m3", {"thinking_mode": "disabled"}, "x<mm:think>\n", None, True, True),
        ("qwen3", {}, "x", None, True, False),
        ("deepseek-r1", {}, "x<think>\n\n</think>\n\n", None, False, False),
        ("minimax", {"enable_thinking": False}, "x", None, True, True),
        ("kimi", {}, "x", None, True, False),
        ("gemma4", {"enable_thinking": True}, "<|channel>thought\n", None, True, True),
        ("qwen3", {}, "x<think>so", "<think>so", True, True),
        ("qwen3", {}, "x<think>so</think>it", "<think>so</think>it", False, False),
        ("qwen3", {}, "xit", "it", False, False),
    ],
)
def test_the_start_state(name, kwargs, prompt, prefix, on, inside):
    assert thinking.resolve(PARSERS[name], kwargs, prompt, prefix) == ReasoningState(on, inside)


def switches(on):
    return {"thinking": on, "enable_thinking": on, "thinking_mode": "enabled" if on else "disabled"}


@pytest.mark.parametrize(
    ("parser", "body", "expected"),
    [
        ("qwen3", {}, {}),
        ("qwen3", {"reasoning_effort": "none"}, switches(False) | {"reasoning_effort": "none"}),
        ("qwen3", {"reasoning_effort": "low"}, switches(True) | {"reasoning_effort": "low"}),
        ("qwen3", {"thinking": False, "chat_template_kwargs": {"enable_thinking": True}}, switches(False)),
        ("qwen3", {"chat_template_kwargs": {"thinking": True, "enable_thinking": False}}, switches(True)),
        ("qwen3", {"chat_template_kwargs": {"thinking_mode": "DISABLED"}}, switches(False)),
        (
            "qwen3",
            {"thinking": {"type": "adaptive"}, "chat_template_kwargs": {"thinking": True}},
            {"thinking_mode": "adaptive"},
        ),
        ("hunyuan", {"reasoning_effort": "none"}, switches(False) | {"reasoning_effort": "no_think"}),
        ("hunyuan", {"thinking": True}, switches(True) | {"reasoning_effort": "high"}),
        ("mistral", {"thinking": False, "reasoning_effort": "high"}, switches(False) | {"reasoning_effort": "none"}),
        ("deepseek-v4", {"reasoning_effort": "low"}, switches(True)),
        ("deepseek-v4", {"thinking": False}, switches(False)),
        ("deepseek-v4", {"reasoning_effort": "max"}, switches(True) | {"reasoning_effort": "max"}),
        ("gpt-oss", {"thinking": True}, switches(True)),
    ],
)
def test_one_decision_is_written_for_the_template(parser, body, expected, tmp_path):
    assert (
        Preprocessed(make_checkpoint(tmp_path, template=READS_ALL), reasoning_parser=parser).kwargs(**body) == expected
    )


def test_only_what_the_template_or_the_parser_reads_is_written(tmp_path):
    preprocessed = Preprocessed(make_checkpoint(tmp_path, template=TURNS), reasoning_parser="deepseek-v3")
    assert preprocessed.kwargs(reasoning_effort="high") == {"thinking": True}


def test_the_deployments_default_applies_only_to_a_request_that_does_not_say(tmp_path):
    preprocessed = Preprocessed(
        make_checkpoint(tmp_path, template=TURNS), reasoning_parser="qwen3", default_thinking="disabled"
    )
    assert [preprocessed.kwargs(), preprocessed.kwargs(reasoning_effort="low")] == [
        {"enable_thinking": on} for on in (False, True)
    ]


@pytest.mark.parametrize(
    ("parser", "body", "words"),
    [
        ("qwen3", {"thinking": "yes"}, "boolean or an object"),
        ("qwen3", {"thinking": {"type": "sometimes"}}, "enabled, disabled or adaptive"),
        ("qwen3", {"thinking": {"type": "enabled", "budget_tokens": "9"}}, "budget_tokens"),
        ("qwen3", {"reasoning_effort": "extreme"}, "reasoning_effort"),
        ("gpt-oss", {"reasoning_effort": "none"}, "takes low, medium, high"),
        ("gpt-oss", {"thinking": False}, "cannot be turned off"),
        ("hunyuan", {"reasoning_effort": "medium"}, "'medium' is not supported"),
    ],
)
def test_a_control_that_cannot_be_honoured_is_refused(parser, body, words, tmp_path):
    with pytest.raises(InvalidRequestError, match=words):
        Preprocessed(make_checkpoint(tmp_path, template=READS_ALL), reasoning_parser=parser).preprocess(**body)


@pytest.mark.parametrize(
    ("parser", "force", "control", "may_hold"),
    [
        ("minimax_m3", True, {"thinking_mode": "disabled"}, True),
        ("minimax-m3", True, {"thinking_mode": "disabled"}, True),
        ("minimax-m3", True, {"reasoning_effort": "none"}, True),
        ("minimax-m3", True, {}, True),
        ("minimax-m3", True, {"thinking_mode": "adaptive"}, True),
        ("minimax-m3", None, {"thinking_mode": "disabled"}, False),
        ("minimax-m3", "true", {}, False),
        ("kimi_k25", True, {"thinking": False}, False),
        ("nemotron_3", True, {}, True),
        ("nemotron_3", True, {"enable_thinking": False}, False),
        ("none", True, {}, False),
    ],
)
def test_may_the_stream_hold_all_output(parser, force, control, may_hold, tmp_path):
    preprocessed = Preprocessed(make_checkpoint(tmp_path, template=M3), reasoning_parser=parser)
    _, child = preprocessed.preprocess(chat_template_kwargs={"force_nonempty_content": force} | control)
    assert child.rules.may_hold_output is may_hold
