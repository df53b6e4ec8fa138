"""Choosing a checkpoint's parsers and extension, plug-ins, and where constraints are placed."""

import re

import pytest

from kvrelay.core.config import ServeConfig
from kvrelay.core.errors import StartupError
from kvrelay.frontend.constraints import Json, Regex, Series
from kvrelay.frontend.extensions import Placement, ServingExtension
from kvrelay.frontend.families.registry import GENERIC, Registry, find, load_registry
from kvrelay.frontend.families.selection import check_names
from kvrelay.frontend.output.reply import ReplyParser
from kvrelay.frontend.parsing.reasoning import ReasoningState
from kvrelay.frontend.parsing.tools import Text
from tests.frontend.families.test_reasoning import PARSERS, split
from tests.support.checkpoints import TURNS, Preprocessed, make_checkpoint
from tests.support.grammars import accepts
from tests.support.paths import ROOT

OBJECT = Json({"type": "object"})


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Installs a package with one entry point."""

    def install(name, source):
        (tmp_path / f"{name}.py").write_text(source)
        (info := tmp_path / f"{name}-1.dist-info").mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1\n")
        (info / "entry_points.txt").write_text(f"[kvrelay.families]\n{name} = {name}\n")
        monkeypatch.syspath_prepend(tmp_path)
        return load_registry.__wrapped__()

    return install


@pytest.mark.parametrize(
    ("folder", "model_type", "template", "parser"),
    [
        ("m", "qwen3", "{{ enable_thinking }}", "qwen3"),
        ("m", "qwen3_moe", "<think>", "qwen3-thinking"),
        ("m", "qwen3_moe", TURNS, None),
        ("m", "qwen3", None, "qwen3"),
        ("DeepSeek-R1", "deepseek_v3", TURNS, "deepseek-r1"),
        ("user1/DeepSeek-V3", "deepseek_v3", TURNS, "deepseek-v3"),
        ("m", "kimi_k25", "<think>", "kimi_k25"),
        ("m", "minimax_m3_vl", TURNS, "minimax-m3"),
        ("m", "llama", TURNS, None),
        ("m", "unheard_of", "</think>", "qwen3-thinking"),
        ("m", "unheard_of", "<mm:think>", "minimax-m3"),
    ],
)
def test_the_reasoning_parser_is_chosen_from_the_checkpoint(folder, model_type, template, parser, tmp_path):
    chosen = Preprocessed(make_checkpoint(tmp_path / folder, model_type, template)).family.reasoning
    assert (chosen and chosen.name) == parser


@pytest.mark.parametrize(
    ("model_type", "ending"),
    [("unheard_of", "{# </think> #}"), ("glm4_moe", ""), ("qwen3", "{% if enable_thinking %}<think>{% endif %}")],
)
def test_an_answer_with_no_markers_is_not_swallowed_where_the_template_shows_no_reasoning(model_type, ending, tmp_path):
    rules = Preprocessed(make_checkpoint(tmp_path, model_type, TURNS + ending)).preprocess()[1].rules
    assert ReplyParser(rules).push("answer") == [Text("answer")]


def test_flags_override_the_choice_and_the_summary_says_why(tmp_path):
    folder = make_checkpoint(tmp_path, "gpt_oss", TURNS + "<mm:think>")
    flags = {"reasoning_parser": "Qwen3", "tool_call_parser": "qwen25", "serving_extension": "none"}
    assert Preprocessed(folder, **flags).family.summary == {
        "template": "the tokenizer's",
        "reasoning": "qwen3 (from the flag)",
        "tools": "hermes (from the flag)",
        "extension": None,
    }
    assert Preprocessed(folder).family.summary["extension"] == "gpt_oss"


@pytest.mark.parametrize(
    ("flag", "known"), [("reasoning_parser", "qwen3"), ("tool_call_parser", "hermes"), ("serving_extension", "kimi_k3")]
)
def test_an_unknown_name_lists_the_known_ones(flag, known):
    with pytest.raises(StartupError, match=f"--{flag.replace('_', '-')} nonesuch is not known.*{known}"):
        check_names(ServeConfig(model="m", **{flag: "nonesuch"}))


def test_extensions_are_found_by_either_key_and_anything_else_is_generic():
    registry = load_registry.__wrapped__()
    assert registry.extension_for_model("gpt_oss") is registry.extension_for_parser("gpt-oss") is not GENERIC
    assert registry.extension_for_model("kimi_k3") is registry.extension_for_parser("kimi_k3") is not GENERIC
    for key in (None, "other"):
        assert registry.extension_for_model(key) is registry.extension_for_parser(key) is GENERIC


@pytest.mark.parametrize(("model_type", "calls"), [("mine", 1), ("other", 0), (None, 0)])
def test_a_hook_gets_the_request_once_and_only_for_its_model_type(model_type, calls, tmp_path):
    class Counting(ServingExtension):
        name, model_types, seen = "counting", ("mine",), []

        def preprocess(self, request, config):
            self.seen.append(request)

    (registry := Registry()).register(extension := Counting())
    Preprocessed(make_checkpoint(tmp_path, model_type, TURNS), registry).preprocess(n=2)
    assert len(extension.seen) == calls


@pytest.mark.parametrize(("result", "expected"), [(None, False), (Series("PREFIX", OBJECT), True)])
def test_the_placing_hook_decides_the_grammar(result, expected, tmp_path):
    class Placing(ServingExtension):
        name, reasoning_parsers = "placing", ("qwen3",)

        def place_constraint(self, placement):
            return result

    (registry := Registry()).register(Placing())
    registry.register(PARSERS["qwen3"])
    preprocessed = Preprocessed(make_checkpoint(tmp_path, "qwen3", TURNS + "{{ enable_thinking }}"), registry)
    grammar = preprocessed.preprocess(response_format={"type": "json_object"})[1].params.grammar
    assert ("PREFIX" in grammar, "think" in grammar) == (expected, False)


def test_the_family_in_the_docs_installs_as_a_plug_in(install, tmp_path):
    docs = (ROOT / "docs/models/adding-a-family.md").read_text()
    registry = install("acme_family", re.search(r"```python\n(.*?)```", docs, re.DOTALL)[1])
    preprocessed = Preprocessed(make_checkpoint(tmp_path / "m", "acme", TURNS + "{{ persona }}"), registry)
    assert preprocessed.family.summary["reasoning"] == "acme (from model_type)"
    assert preprocessed.prompt().endswith("concise")


@pytest.mark.parametrize(
    ("name", "source", "words"),
    [
        ("raising", "raise OSError('no licence file')", "no licence file"),
        ("miswritten", "from kvrelay.frontend.parsing.reasoning import *\nP = ReasoningParser(colour=1)", "colour"),
        ("clashing", "from kvrelay.frontend.parsing.reasoning import *\nP = ReasoningParser(name='QWEN3')", "taken"),
    ],
)
def test_a_broken_plug_in_stops_start_up(install, name, source, words):
    with pytest.raises(StartupError, match=f"plug-in '{name}'.*{words}"):
        install(name, source)


def placed(name, on, inside, content=OBJECT, kind="json"):
    placement = Placement(content, kind, PARSERS[name], ReasoningState(on, inside))
    return load_registry().extension_for_parser(name).place_constraint(placement)


@pytest.mark.parametrize(
    ("name", "inside", "before", "after"),
    [
        ("qwen3", True, "plan</think>\n\n", ""),
        ("minimax-m3", False, "<mm:think>plan</mm:think>", ""),
        ("gemma4", True, "<|channel>thought\nplan<channel|>", ""),
        (
            "gpt-oss",
            False,
            "<|channel|>analysis<|message|>plan<|end|><|start|>assistant<|channel|>final<|message|>",
            "",
        ),
        ("kimi_k3", True, "plan<|close|>think<|sep|><|open|>response<|sep|>", "<|close|>response<|sep|>"),
        ("cohere_command4", True, "plan<|END_THINKING|><|START_TEXT|>", "<|END_TEXT|>"),
        (
            "inkling",
            False,
            "<|content_thinking|>plan<|end_message|><|message_model|><|content_text|>",
            "<|end_message|>",
        ),
    ],
)
def test_the_constraint_applies_to_exactly_what_the_splitter_calls_content(name, inside, before, after):
    constraint = placed(name, True, inside)
    reply = before + '{"a": 1}' + after
    assert accepts(constraint, reply)
    assert not accepts(constraint, before + "prose" + after) and not accepts(constraint, before)
    reasoning, content = split(PARSERS[name], [reply], inside, constrained=True)
    assert (reasoning, content.strip()) == ("plan", '{"a": 1}')


def test_with_reasoning_off_the_plain_grammar_applies():
    assert placed("qwen3", False, False) is None and placed("kimi_k3", False, False) is None


def test_a_model_that_decides_for_itself_may_skip_reasoning():
    assert accepts(placed("minimax-m3", True, False), "{}")


def test_reasoning_may_hold_a_tool_marker_and_no_space_precedes_a_regex():
    assert accepts(placed("qwen3", True, True), "a<tool_call>b</think>{}")
    constraint = placed("qwen3", True, True, Regex("[a-z]+"), "exact")
    assert accepts(constraint, "a</think>b") and not accepts(constraint, "a</think> b")


def test_vllms_names_for_tool_formats_work():
    formats = load_registry().tool_formats
    ours = {"llama3_json": "llama3", "qwen3_xml": "qwen3_coder", "openai": "gpt-oss", "deepseek_v31": "deepseekv31"}
    assert {name: find(formats, name).name for name in ours} == ours
