"""Reasoning is not the answer: stop strings, log probabilities and calls come from the answer alone."""

import pytest

from tests.support.apis import CHATS, LIMIT, ask, events, post, prompts_of, tool_for
from tests.support.checkpoints import CALL, HARMONY_TOKENS, TIDE, TURNS

every_chat = pytest.mark.parametrize("api", CHATS)
BREST = ("get_tide", {"port": "Brest", "days": 2})
DRAFT = CALL.replace("Brest", "Cork")


def streamed(server, output, **body):
    deltas = [it["choices"][0]["delta"] for it in events(post(server, "chat", sim_output=output, stream=True, **body))]
    return [[delta[key] for delta in deltas if delta.get(key)] for key in ("reasoning", "content")]


@every_chat
@pytest.mark.parametrize(
    ("output", "reasoning", "text", "calls"),
    [
        ("Hello there.", "", "Hello there.", []),
        ("So.</think>Hello.", "", "So.Hello.", []),
        ("<think>No <tool_call> is needed.</think>Hello.", "No <tool_call> is needed.", "Hello.", []),
        (f"<think>Or {DRAFT} but no.</think>{CALL}", f"Or {DRAFT} but no.", "", [BREST]),
        (f"<think>Or {DRAFT}</think>Hello.", f"Or {DRAFT}", "Hello.", []),
        (f"<think>Look.{CALL}\n{CALL}", "Look.", "", [BREST, BREST]),
        (f"<think>Or {DRAFT} but no.{CALL}", f"Or {DRAFT} but no.", "", [BREST]),
        (f"<think>Look.{CALL} Wait.", f"Look.{CALL} Wait.", "", [BREST]),
        (CALL.replace("Brest", "<think></think>"), "", "", [("get_tide", {"port": "<think></think>", "days": 2})]),
    ],
    ids=range(9),
)
def test_each_piece_of_a_reply_goes_where_it_belongs(qwen, api, output, reasoning, text, calls):
    reply = ask(qwen, api, output, tools=[tool_for(api, TIDE["function"])])
    assert (reply.reasoning, reply.text, reply.calls) == (reasoning, text, calls)


def test_a_call_in_reasoning_that_is_cut_off_stays_a_draft(qwen):
    reply = ask(qwen, "chat", f"<think>{CALL} but no", tools=[TIDE], max_tokens=len(CALL) + 1)
    assert (reply.reasoning, reply.calls) == (CALL, [])


def test_a_call_in_open_reasoning_counts_only_if_it_is_whole_and_allowed(qwen):
    other = {"type": "function", "function": {"name": "other"}}
    only_other = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [other]}}
    for output, body in [(CALL, {"tool_choice": only_other}), (CALL[:50], {})]:
        reply = ask(qwen, "chat", f"<think>{output}", tools=[TIDE, other], **body)
        assert (reply.reasoning, reply.calls) == (output, [])
    assert ask(qwen, "chat", f"<think>{CALL}{DRAFT}", tools=[TIDE], parallel_tool_calls=False).calls == [BREST]


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_a_draft_is_no_call_in_reasoning_that_is_not_separated(qwen, choice):
    block = f"<think>\nOr {DRAFT} but no.</think>"
    reply = ask(qwen, "chat", block + CALL, tools=[TIDE], tool_choice=choice, separate_reasoning=False)
    assert (reply.text, reply.calls) == (block, [BREST])


def test_a_bare_closer_is_dropped_with_reasoning_off_too(qwen):
    assert ask(qwen, "chat", "So.</think>Hello.", enable_thinking=False).text == "So.Hello."


def test_a_budget_never_cuts_a_marker_of_several_tokens(serve):
    server = serve("qwen3", TURNS + "{{ enable_thinking }}")
    for budget in range(14):
        reply = ask(server, "chat", "<think>plan</think>{}", thinking_token_budget=budget, guided_json={})
        assert (reply.reasoning, reply.text) == ("plan"[: max(budget - 1, 0)], "{}")
    assert ask(server, "chat", f"<think>{'<' * 99}</think>x", thinking_token_budget=2).tokens < 60
    assert ask(server, "chat", "<think>a</think>b", stop="think", separate_reasoning=False).text == "<think>a</think>b"


def test_no_stream_is_held_back_to_find_out_what_its_text_is(serve):
    slow = serve("qwen3", TURNS + "{{ enable_thinking }}", tool_call_parser="hermes", sim_token_ms=1)
    assert len(streamed(slow, "Hello there, sailor.")[1]) > 5
    reasoning, _ = streamed(slow, f"<think>{DRAFT} but that is not the port.</think>", tools=[TIDE])
    assert len(reasoning) > 5


@every_chat
@pytest.mark.parametrize(
    ("output", "stop", "reasoning", "text"),
    [
        ("<think>A Q: is easy.</think>Four. Q: next", "Q:", "A Q: is easy.", "Four. "),
        ("<think>a\n\nb</think>\n\nOne\n\nTwo", "\n\n", "a\n\nb", "\n\nOne"),
        ("<think>a</think>b<", "<<", "a", "b<"),
    ],
)
def test_stop_strings_end_only_the_answer(qwen, api, output, stop, reasoning, text):
    reply = ask(qwen, api, output, **{"stop_sequences" if api == "messages" else "stop": [stop]})
    assert (reply.reasoning, reply.text) == (reasoning, text)


def test_stop_strings_skip_reasoning_that_is_not_separated(qwen):
    assert ask(qwen, "chat", "<think>Q</think>aQb", stop="Q", separate_reasoning=False).text == "<think>Q</think>a"


@pytest.mark.parametrize(
    ("output", "body"),
    [
        ("<think>Yes, think.</think>think né 🌊", {}),
        ("a</think>a</s>", {}),
        ("<think>a</think>aaaab", {"stop": "aab"}),
        (f"<think>{DRAFT}.</think>port {CALL}port", {"tools": [TIDE]}),
        ("<think>only</think>", {"chat_template_kwargs": {"force_nonempty_content": True}}),
        ("<think>a</think>b", {"separate_reasoning": False}),
        ("<think>a</think>", {}),
    ],
    ids=range(7),
)
def test_the_logprobs_spell_the_content(qwen, output, body):
    def spelt(choices):
        entries = (entry for choice in choices if choice["logprobs"] for entry in choice["logprobs"]["content"])
        return b"".join(bytes(entry["bytes"]) for entry in entries).decode()

    reply = ask(qwen, "chat", output, logprobs=True, **body)
    chunks = events(post(qwen, "chat", sim_output=output, logprobs=True, stream=True, **body))
    assert spelt(reply.whole["choices"]) == spelt(chunk["choices"][0] for chunk in chunks)
    assert spelt(reply.whole["choices"]) == reply.text.replace(" port", "port")  # That space stood before the call.


@every_chat
def test_reasoning_can_be_hidden_or_turned_off(qwen, api, monkeypatch):
    hidden = ask(qwen, api, "<think>Greet.</think>Hello.", include_reasoning=False)
    assert (hidden.reasoning, hidden.text) == ("", "Hello.")
    prompts = prompts_of(qwen, monkeypatch)
    for switch in ({"enable_thinking": False}, {"chat_template_kwargs": {"enable_thinking": False}}, {}):
        ask(qwen, api, "Hello.", **switch)
    assert prompts[0] == prompts[1] != prompts[2]


@pytest.mark.parametrize(
    ("api", "budget"),
    [
        *((api, {"thinking_token_budget": 5}) for api in CHATS),
        ("messages", {"thinking": {"type": "enabled", "budget_tokens": 5}}),
        ("chat", {"thinking": {"type": "enabled", "budget_tokens": 5}}),
        ("chat", {"reasoning": {"max_tokens": 5}}),
    ],
)
def test_reasoning_is_closed_when_its_budget_is_spent(qwen, api, budget):
    reply = ask(qwen, api, "<think>a very long plan</think>Hello.", **budget)
    assert (reply.reasoning, reply.text, reply.tokens) == ("a ve", "Hello.", 13)
    assert ask(qwen, api, "<think>ok</think>Hello.", **budget).reasoning == "ok"
    assert ask(qwen, api, "<think>abc🌊d</think>Hello.", **budget).reasoning == "abc🌊"
    cut = ask(qwen, api, "<think>a very long plan</think>Hello.", **budget, **{LIMIT[api]: 6})
    assert (cut.reasoning, cut.text, cut.tokens) == ("a ve", "", 6)


def test_a_budget_works_with_a_grammar_several_choices_and_channels(qwen, serve):
    reply = ask(qwen, "chat", "<think>a long plan</think>\n\n{}", thinking_token_budget=2, n=3, guided_json={})
    assert [(it["message"]["reasoning"], it["message"]["content"]) for it in reply.whole["choices"]] == [
        ("a", "{}")
    ] * 3
    assert reply.whole["kvrelay"]["migrations"] == 0
    output = "<|channel|>analysis<|message|>a long plan<|end|><|start|>assistant<|channel|>final<|message|>Six."
    reply = ask(serve("gpt_oss", TURNS, HARMONY_TOKENS), "chat", output, thinking_token_budget=2)
    assert (reply.reasoning, reply.text) == ("a", "Six.")
