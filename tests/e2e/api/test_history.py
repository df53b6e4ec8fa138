"""Whatever a conversation holds from earlier turns, it goes on."""

import json

import httpx
import pytest

from kvrelay.frontend.families.registry import load_registry
from tests.frontend.families.test_reasoning import whole_reply
from tests.frontend.families.tool_examples import first_example
from tests.support.apis import CHATS, LIMIT, ROUTES, ask, continued, post, prompts_of, tool_for
from tests.support.checkpoints import CALL, HARMONY_TOKENS, HI, K3_TOKENS, TIDE, TURNS

every_chat = pytest.mark.parametrize("api", CHATS)
MEDIA = {
    "chat": [{"type": "image_url", "image_url": {"url": "data:,"}}, {"type": "input_audio"}, {"type": "file"}],
    "responses": [{"type": "input_image", "image_url": "data:,"}, {"type": "input_audio"}, {"type": "input_file"}],
    "messages": [{"type": "image", "source": {}}, {"type": "document", "source": {"type": "base64", "data": "AA=="}}],
}


def history(api, *turns):
    return {"input" if api == "responses" else "messages": list(turns)}


def user(*parts):
    return {"role": "user", "content": list(parts)}


@every_chat
def test_media_in_an_earlier_turn_or_a_result_become_a_note(qwen, api, monkeypatch):
    prompts, tools = prompts_of(qwen, monkeypatch), [tool_for(api, TIDE["function"])]
    called = ask(qwen, api, CALL, tools=tools).whole
    for part in MEDIA[api]:
        [answered] = continued(api, HI, called).values()
        for body in (
            history(api, user(part), {"role": "assistant", "content": "No."}, *HI),
            history(api, user(part), *HI),  # As after a refusal.
            continued(api, HI, called, [part]),
            history(api, *answered, user(part)),  # As agents attach a tool's image.
        ):
            reply = ask(qwen, api, "Fine.", tools=tools, **body)
            assert "was left out here" in prompts[-1] and reply.ignored[0].endswith(f"content[].{part['type']}")


@every_chat
def test_an_image_that_the_user_has_just_sent_is_refused_in_the_words_that_agents_know(qwen, api):
    reminder = {"role": "system", "content": "Be brief."}
    refusal = post(qwen, api, **history(api, user({"type": "text", "text": "See."}, MEDIA[api][0]), reminder))
    assert (refusal.status_code, refusal.json()["error"]["message"]) == (400, "local does not support image input.")


@pytest.mark.parametrize(
    "part",
    [
        {"type": "reasoning", "text": "Add."},
        {"type": "thinking", "thinking": "Add.", "signature": "x"},
        {"type": "thinking", "thinking": [{"type": "text", "text": "Add."}]},
    ],
)
def test_a_reasoning_part_is_that_turns_reasoning(serve, part, monkeypatch):
    server = serve(None, TURNS.replace("{{ m.content }}", "({{ m.reasoning }}){{ m.content }}"))
    prompts, turn = prompts_of(server, monkeypatch), {"role": "assistant", "content": [part, {"text": "Four."}]}
    for api in ("chat", "responses"):
        ask(server, api, "Six.", **history(api, *HI, turn, *HI))
        assert "[assistant](Add.)Four.[user]" in prompts[-1]


@every_chat
@pytest.mark.parametrize("result", [{"text": "high", "height": 6}, [{"height": 6}], [{"type": "row"}], [1, "a"], 6])
def test_a_result_that_is_an_object_is_shown_as_json(qwen, api, result, monkeypatch):
    prompts, tools = prompts_of(qwen, monkeypatch), [tool_for(api, TIDE["function"])]
    ask(qwen, api, "x", tools=tools, **continued(api, HI, ask(qwen, api, CALL, tools=tools).whole, result))
    assert f"[tool]{json.dumps(result[0] if result == [{'type': 'row'}] else result)}" in prompts[-1]


@every_chat
def test_a_result_that_was_cut_inside_an_emoji_is_taken_back(qwen, api, monkeypatch):
    prompts, tools = prompts_of(qwen, monkeypatch), [tool_for(api, TIDE["function"])]
    called = ask(qwen, api, CALL.replace("Brest", "\\ud83d"), tools=tools)
    assert called.calls[0][1]["days"] == 2
    body = continued(api, HI, called.whole, "🌊 \\ud83d \udf0a cut \ud83d") | {"sim_output": "x", LIMIT[api]: 9}
    assert httpx.post(qwen.url + ROUTES[api], content=json.dumps(body)).status_code == 200
    assert "[tool]🌊 \\ud83d \ufffd cut \ufffd" in prompts[-1]


def test_a_closer_whose_opener_was_in_the_prompt_is_split_off(serve, monkeypatch):
    template = TURNS.replace("{{ m.content }}", "({{ m.reasoning }}){{ m.content }}")
    server = serve("qwen3", template + "{# enable_thinking #}<think>")
    prompts, whole = prompts_of(server, monkeypatch), ask(server, "chat", "a</think>b", separate_reasoning=False).whole
    ask(server, "chat", "x", **continued("chat", HI, whole))
    assert "[assistant](a)b[user]" in prompts[-1]


def test_what_only_another_server_could_read_is_left_out_and_named(qwen):
    items = [
        {"type": "item_reference", "id": "rs_1"},
        {"type": "compaction", "encrypted_content": "x"},
        {"type": "new"},
    ]
    reply = ask(qwen, "responses", "Fine.", input=[*items, *HI])
    assert reply.ignored == ["input[].item_reference", "input[].compaction", "input[].new"]
    assert "store: false" in post(qwen, "responses", input=[{"type": "item_reference", "id": "msg_1"}, *HI]).text


@pytest.mark.parametrize("arguments", ['{"port": "Br', "[1]", '"text"', 7, None, '{"a": NaN}'])
def test_arguments_that_are_no_object_are_shown_as_they_were(qwen, arguments, monkeypatch):
    prompts, function = prompts_of(qwen, monkeypatch), {"name": "get_tide", "arguments": arguments}
    ask(qwen, "chat", "x", messages=[*HI, {"role": "assistant", "tool_calls": [{"function": function}]}, *HI])
    ask(qwen, "responses", "x", input=[*HI, {"type": "function_call", **function}, *HI])
    use = {"type": "tool_use", "name": "get_tide", "input": arguments}
    ask(qwen, "messages", "x", messages=[*HI, {"role": "assistant", "content": [use]}, *HI])
    assert len(set(prompts)) == 1 and json.dumps({} if arguments is None else {"arguments": arguments}) in prompts[0]


def replay_every_cut(server, output, stride):
    """Each reply that a token limit makes of `output` is sent back, through each API in turn."""
    ways = [*((api, {}) for api in CHATS), ("chat", {"separate_reasoning": False})]
    for turn, limit in enumerate(range(1, ask(server, "chat", output).tokens + stride, stride)):
        api, fields = ways[turn % len(ways)]
        fields = fields | {"tools": [tool_for(api, TIDE["function"])]}
        whole = ask(server, api, output, **fields, **{LIMIT[api]: limit}).whole
        ask(server, api, "x", **fields, **continued(api, HI, whole))


@pytest.mark.parametrize(
    ("model_type", "template", "specials", "output"),
    [
        ("qwen3", TURNS + "{{ enable_thinking }}", [], f"<think>né</think>So.{CALL}"),
        (
            "gpt_oss",
            TURNS,
            HARMONY_TOKENS,
            "<|channel|>analysis<|message|>a<|end|><|start|>assistant" + first_example("gpt-oss").one,
        ),
        ("kimi_k3", None, K3_TOKENS, "a<|close|>think<|sep|>" + first_example("kimi_k3").one),
    ],
    ids=["qwen3", "gpt_oss", "kimi_k3"],
)
def test_a_strict_server_takes_back_its_own_reply_wherever_it_was_cut(serve, model_type, template, specials, output):
    replay_every_cut(serve(model_type, template, specials, strict_requests=True, prefill=0), output, stride=5)


def test_an_unseparated_reply_is_split_before_the_template_sees_it(serve, monkeypatch):
    template = TURNS.replace("{{ m.content }}", "({{ m.reasoning }}){{ m.content }}")
    server = serve("gpt_oss", template, HARMONY_TOKENS)
    prompts, output = prompts_of(server, monkeypatch), whole_reply(load_registry().reasoning_parsers["gpt-oss"])
    whole = ask(server, "chat", output, separate_reasoning=False).whole
    ask(server, "chat", "x", **continued("chat", HI, whole))
    assert "[assistant](plan)done[user]" in prompts[-1]
    ask(server, "chat", "x", messages=[*HI, {"role": "assistant", "content": "It ends with <|end|>"}, *HI])
    assert "[assistant]()It ends with <|end|>[user]" in prompts[-1]
