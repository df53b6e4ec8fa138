"""The reasoning splitters."""

import random

import pytest

from kvrelay.frontend.families.registry import find, load_registry
from kvrelay.frontend.output.events import Delta
from kvrelay.frontend.output.reply import ReplyParser, ReplyRules
from kvrelay.frontend.parsing.reasoning import ModelFacts, ReasoningState

PARSERS = load_registry().reasoning_parsers
TOOLS_K3 = '<|open|>tools<|sep|><|open|>call tool="f"<|sep|><|close|>call<|sep|><|close|>tools<|sep|>'
CALL_INKLING = "<|message_model|>f<|content_invoke_tool_json|>{}<|end_message|>"
CALL_HARMONY = "<|start|>assistant<|channel|>commentary to=functions.f<|message|>{}<|call|>"

# A whole reply that reasons "plan" and answers "done", where that is not start + plan + end + done.
WHOLE_REPLIES = {
    "gpt-oss": "<|channel|>analysis<|message|>plan<|end|><|start|>assistant<|channel|>final<|message|>done<|return|>",
    "cohere_command4": "<|START_THINKING|>plan<|END_THINKING|><|START_TEXT|>done<|END_TEXT|>",
    "inkling": "<|content_thinking|>plan<|end_message|><|message_model|><|content_text|>done<|end_message|>"
    "<|content_model_end_sampling|>",
    "kimi_k3": "<|open|>think<|sep|>plan<|close|>think<|sep|><|open|>response<|sep|>done<|close|>response<|sep|>"
    "<|close|>message<|sep|>",
}


def split(parser, pieces, inside, **options):
    splitter = parser.splitter(parser, ReasoningState(on=True, inside=inside), **options)
    delta = Delta(0, [event for piece in pieces for event in splitter.push(piece)] + splitter.finish(), [])
    return delta.reasoning, delta.text


def cut(text, rng):
    edges = sorted(rng.choices(range(len(text) + 1), k=rng.choice([1, 3, len(text)])))
    return [text[start:end] for start, end in zip([0, *edges], [*edges, len(text)], strict=True)]


def whole_reply(parser):
    return WHOLE_REPLIES.get(parser.name, f"{parser.start}plan{parser.end}done")


def test_all_26_parsers_are_there_with_their_aliases():
    assert len(PARSERS) == 26
    aliases = {
        "deepseek-r1": "deepseek_r1 DeepSeek-R1",
        "deepseek-v3": "deepseek_v3 deepseek_v3_1 deepseek_v3_2",
        "deepseek-v4": "deepseek_v4 deepseekv4",
        "gemma4": "gemma-4",
        "gpt-oss": "gpt_oss",
        "kimi_k3": "kimi-k3",
        "minimax": "minimax_m2",
        "minimax-append-think": "minimax_m2_append_think",
        "minimax-m3": "minimax_m3 minimax_m3_nom minimax-m3-nom",
        "nemotron_3": "nemotron3 nemotron_v3 nemotron_nano nemotron-v3 nano-v3",
    }
    for name, others in aliases.items():
        assert {find(PARSERS, other).name for other in others.split()} == {name}


@pytest.mark.parametrize("inside", [False, True])
@pytest.mark.parametrize("name", sorted(PARSERS.keys() - {"minimax-append-think"}))
def test_no_marker_leaks_however_a_reply_is_cut(name, inside):
    parser, rng = PARSERS[name], random.Random(0)
    reply = whole_reply(parser)
    # Inside, the model may or may not write the opener again.
    for text in [reply, *([reply.removeprefix(parser.start)] if inside else [])]:
        for pieces in [[text], list(text), *(cut(text, rng) for _ in range(20))]:
            assert split(parser, pieces, inside) == ("plan", "done")


@pytest.mark.parametrize("name", PARSERS)
def test_any_cutting_of_any_output_gives_the_result_of_the_whole(name):
    parser, rng = PARSERS[name], random.Random(name)
    words = [*parser.markers, "a", " ", "\n", "<", " to=functions.f", "analysis", "<|message|>"]
    for _ in range(300):
        chosen = rng.choices(words, k=rng.randrange(9))
        text = "".join(word[: rng.randrange(len(word))] if rng.random() < 0.2 else word for word in chosen)
        options = {"inside": rng.random() < 0.5, "constrained": rng.random() < 0.2}
        assert split(parser, cut(text, rng), **options) == split(parser, [text], **options), text


@pytest.mark.parametrize(
    ("name", "inside", "output", "reasoning", "content"),
    [
        ("qwen3", False, "no markers", "", "no markers"),
        ("qwen3", False, "so <think>a</think>b", "a", "so b"),
        ("qwen3", True, "\n<think>\na\n</think>\n\nb</think>", "\na\n", "\n\nb</think>"),
        ("qwen3", True, "a</think>\n</think>\nb", "a", "\nb"),
        ("qwen3", True, "cut off </thi", "cut off </thi", ""),
        ("qwen3", True, "a<tool_call>x</think>", "a<tool_call>x", ""),
        ("deepseek-r1", True, "a<tool_call>x</think>b", "a<tool_call>x", "b"),
        ("minimax-append-think", True, "a</think>b", "", "<think>a</think>b"),
        ("minimax-m3", False, "\n</mm:think>b", "", "b"),
        ("minimax-m3", False, "\nb", "", "\nb"),
        ("gemma4", False, "<|channel>thought\na<channel|>b<|channel>thought\nc<channel|>d", "ac", "bd"),
        ("kimi_k3", False, "b<|close|>response<|sep|><|close|>message<|sep|>", "", "b"),
        ("kimi_k3", True, "a<|open|>response<|sep|>b<|close|>response", "a", "b"),
        ("kimi_k3", True, "a<|close|>", "a", ""),
        ("kimi_k3", True, "a" + TOOLS_K3, "a", TOOLS_K3),
        ("cohere_command4", True, "<|START_TEXT|>b<|END_TEXT|>", "", "b"),
        ("cohere_command4", True, "a<|START_ACTION|>[]<|END_ACTION|>", "a", "<|START_ACTION|>[]<|END_ACTION|>"),
        (
            "apertus2509",
            False,
            "<|inner_prefix|>a<|tools_prefix|>[x]<|tools_suffix|>b<|inner_suffix|>c<|inner_prefix|>d",
            "abd",
            "<|tools_prefix|>[x]<|tools_suffix|>c",
        ),
        ("inkling", False, f"x<|content_thinking|>a{CALL_INKLING}y", "a", f"x{CALL_INKLING}y"),
        ("gpt-oss", False, "<|channel|>commentary<|message|>b<|end|>", "", "b"),
        ("gpt-oss", False, "<|channel|>analysis to=python<|message|>1+1<|call|>", "1+1", ""),
        ("gpt-oss", False, " to=functions.f<|channel|>commentary json<|message|>{}<|call|>", "", CALL_HARMONY),
        ("gpt-oss", False, "<|channel|>analysis<|message|>a<|end|><|start|>assistant<|channel|>fin", "a", ""),
    ],
)
def test_each_familys_rules(name, inside, output, reasoning, content):
    assert split(PARSERS[name], list(output), inside) == (reasoning, content)


def test_under_a_constraint_a_marker_in_the_content_is_data():
    assert split(PARSERS["qwen3"], ['{"a": "<think>"}'], False, constrained=True) == ("", '{"a": "<think>"}')


@pytest.mark.parametrize("name", sorted(PARSERS.keys() - {"minimax-append-think"}))
def test_constrained_content_may_hold_any_of_the_familys_markers(name):
    parser = PARSERS[name]
    data = f'"{"".join(parser.markers)}"'
    reply = whole_reply(parser).removesuffix("<|return|>").removesuffix("<|content_model_end_sampling|>")
    assert split(parser, list(reply.replace("done", data)), True, constrained=True) == ("plan", data)


def test_hunyuans_markers_take_the_vocabularys_suffix():
    parser = PARSERS["hunyuan"].adapt(PARSERS["hunyuan"], ModelFacts("m", None, None, ("<a>", "<think:opensource>")))
    assert split(parser, ["<think:opensource>a</think:opensource>b"], False) == ("a", "b")


@pytest.mark.parametrize(
    ("output", "reasoning", "content", "calls"),
    [
        ("plan</think>done", "plan", "done", 0),
        ("plan</think>\n\ndone", "plan", "\n\ndone", 0),
        ("plan", "", "plan", 0),
        ("plan</think>", "", "plan", 0),
        ("plan</think>\n", "", "plan", 0),
        (" </think>\n", "", "\n", 0),
        ("", "", "", 0),
        ('plan</think><tool_call>{"name": "f", "arguments": {}}</tool_call>', "plan", "", 1),
    ],
)
def test_force_nonempty_content(output, reasoning, content, calls):
    qwen3, hermes = PARSERS["qwen3"], load_registry().tool_formats["hermes"]
    splitter = qwen3.splitter(qwen3, ReasoningState(on=True, inside=True))
    parser = ReplyParser(
        ReplyRules(splitter=lambda: splitter, tool_parser=lambda: hermes.parser([]), forces_content=True)
    )
    early = [part for char in output[:4] for part in parser.push(char)]
    delta = Delta(0, [part for char in output[4:] for part in parser.push(char)] + parser.finish(by_itself=True), [])
    assert (early, delta.reasoning, delta.text, len(delta.calls)) == ([], reasoning, content, calls)
