"""Anthropic's Messages API over real HTTP, on the simulated engine, through the official SDK."""

import json
import re
from itertools import groupby

import anthropic
import httpx
import pytest
from anthropic import types
from pydantic import BaseModel, TypeAdapter

from tests.support.checkpoints import CALL, HARMONY_TOKENS, HI, K3_TOKENS, QWEN, TIDE, TURNS, make_checkpoint
from tests.support.held_steps import held_stream
from tests.support.threads import sim_cluster

BREST = {"port": "Brest", "days": 2}
TOOL = {"name": "get_tide", "description": "High water.", "input_schema": TIDE["function"]["parameters"]}
SEARCH = {"type": "web_search_20250305", "name": "web_search", "max_uses": 3}
CONTEXT = 2000
# It shows earlier reasoning. A token is a byte here, so a prompt's size tells what is in it.
TEMPLATE = QWEN.replace("{{ m.content }}", "{{ m.reasoning_content }}{{ m.content }}")
EVENTS = [TypeAdapter(kind) for kind in (types.RawMessageStreamEvent, types.beta.BetaRawMessageStreamEvent)]
ORDER = r"message_start( content_block_start( content_block_delta)+ content_block_stop)* message_delta message_stop"


class Tide(BaseModel):
    port: str
    days: int


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = make_checkpoint(tmp_path_factory.mktemp("model"), "qwen3", TEMPLATE, ["</think>"])
    with sim_cluster(folder, tool_call_parser="hermes", max_model_len=CONTEXT) as cluster:
        yield connected(cluster)


def connected(cluster):
    cluster.api = anthropic.Anthropic(base_url=cluster.url, api_key="none", max_retries=0, timeout=60)
    cluster.http = httpx.Client(base_url=cluster.url, timeout=60)
    return cluster


def exactly(model):
    """Fails on a field that the SDK's type does not have, other than the report."""
    for value in model if isinstance(model, list) else [model]:
        if isinstance(value, BaseModel):
            assert (value.model_extra or {}).keys() <= {"kvrelay"}, value
            exactly([item for _, field in value for item in (field if isinstance(field, list) else [field])])


def events_of(text):
    frames = [re.fullmatch(r"event: (\w+)\ndata: (.*)", frame) for frame in text.split("\n\n")[:-1]]
    events = [json.loads(frame[2]) for frame in frames]
    assert [event["type"] for event in events] == [frame[1] for frame in frames]
    return events


def ask(server, output=None, **fields):
    """The whole reply, once it and every event have the SDK's types, and the stream and the count agree with it."""
    body = {"model": "", "max_tokens": 500, "messages": HI, "sim_output": output, "seed": 1} | fields
    response = server.http.post("/v1/messages", json=body)
    assert response.status_code == 200, response.text
    for kind in (types.beta.BetaMessage, types.Message):
        exactly(whole := kind.model_validate(response.json(), strict=True))

    events = events_of(server.http.post("/v1/messages", json=body | {"stream": True}).text)
    assert re.fullmatch(ORDER, " ".join(event["type"] for event in events))
    assert [at for at, _ in groupby(e["index"] for e in events if "index" in e)] == list(range(len(whole.content)))
    exactly([kind.validate_python(event, strict=True) for kind in EVENTS for event in events])

    with server.api.messages.stream(model="", max_tokens=1, messages=[], extra_body=body) as stream:
        streamed = stream.get_final_message()

    def essence(message):
        content = [block.model_dump(exclude={"id"}, exclude_none=True) for block in message.content]
        return content, message.stop_reason, message.stop_sequence, message.usage.output_tokens, prompt_size(message)

    assert essence(streamed) == essence(whole)
    assert count(server, **body) == prompt_size(whole)
    return whole


def prompt_size(message):
    usage = message.usage
    return usage.input_tokens + usage.cache_read_input_tokens + usage.cache_creation_input_tokens


def count(server, **body):
    return server.api.messages.count_tokens(model="", messages=HI, extra_body=body).input_tokens


def blocks(message):
    fields = {"text": "text", "thinking": "thinking", "tool_use": "input"}
    return [(block.type, getattr(block, fields[block.type])) for block in message.content]


def user(*content):
    return [{"role": "user", "content": list(content)}]


def test_thinking_then_text(server):
    reply = ask(
        server, "<think>plan</think>Früh 🌊", system="Be brief.", thinking={"type": "enabled", "budget_tokens": 1024}
    )
    assert (blocks(reply), reply.stop_reason) == ([("thinking", "plan"), ("text", "Früh 🌊")], "end_turn")
    assert reply.content[0].signature and reply.usage.output_tokens_details.thinking_tokens == 6
    assert prompt_size(reply) == len("[system]Be brief.[user]Hinull<tool_call></tool_call>")
    assert blocks(ask(server, "<think>plan</think>done", thinking={"type": "adaptive"}))[0] == ("thinking", "plan")
    assert blocks(ask(server, "done", thinking={"type": "disabled"}, output_config={"effort": "max"})) == [
        ("text", "done")
    ]
    assert ask(server, "", chat_template_kwargs={"enable_thinking": False}).content == []


def test_omitted_thinking_comes_back_in_its_signature(server):
    hidden = ask(server, "<think>my plän</think>done", thinking={"type": "adaptive", "display": "omitted"})
    assert blocks(hidden) == [("thinking", ""), ("text", "done")]

    def size_with(*content):
        return count(server, messages=[*HI, {"role": "assistant", "content": list(content)}, *HI])

    thinking, text = (block.model_dump() for block in hidden.content)
    assert size_with(thinking, text) == size_with(text) + len("my plän".encode())
    assert size_with(
        thinking | {"signature": "kvrelay:é"}, {"type": "redacted_thinking", "data": "x"}, text
    ) == size_with(text)


def test_every_stop_reason(server):
    stopped = ask(server, "</think>one, two", stop_sequences=["", "zebra", ", t"])
    assert (blocks(stopped), stopped.stop_reason, stopped.stop_sequence) == ([("text", "one")], "stop_sequence", ", t")
    cut = ask(server, "<think>a long plan", max_tokens=13)
    assert (blocks(cut), cut.stop_reason, cut.stop_sequence) == ([("thinking", "a long")], "max_tokens", None)
    full = ask(server, max_tokens=128_000, system="x" * (CONTEXT - 60), ignore_eos=True)
    assert (full.stop_reason, prompt_size(full) + full.usage.output_tokens) == (
        "model_context_window_exceeded",
        CONTEXT,
    )


def test_a_prompt_that_does_not_fit_is_refused_in_the_words_that_agents_look_for(server):
    size = count(server, system="x" * CONTEXT)
    with pytest.raises(anthropic.BadRequestError, match=f"prompt is too long: {size} tokens > {CONTEXT - 1} maximum"):
        server.api.messages.create(model="", max_tokens=1, messages=HI, system="x" * CONTEXT, stream=True)


def test_tool_calls_whole_and_cut_off(server):
    reply = ask(server, f"<think>plan</think>One moment.{CALL}\n{CALL}Done.", tools=[TOOL])
    calls = [("tool_use", BREST)] * 2
    assert blocks(reply) == [("thinking", "plan"), ("text", "One moment."), *calls, ("text", "Done.")]
    assert reply.stop_reason == "tool_use" and reply.content[2].id != reply.content[3].id
    bare = ask(server, '</think><tool_call>{"name": "get_tide"}</tool_call>', tools=[TOOL])
    assert blocks(bare) == [("tool_use", {})]
    for tokens, arguments in [(50, {}), (66, {"port": "Brest"})]:
        cut = ask(server, f"</think>{CALL}", tools=[TOOL], max_tokens=tokens)
        assert (blocks(cut), cut.stop_reason) == ([("tool_use", arguments)], "max_tokens")


def test_reasoning_in_the_middle_of_a_call_does_not_split_its_block(serve):
    server = connected(serve("apertus", QWEN, tool_call_parser="hermes"))
    reply = ask(server, CALL.replace(', "days"', '<|inner_prefix|>hm<|inner_suffix|>, "days"'), tools=[TOOL])
    assert blocks(reply) == [("tool_use", BREST), ("thinking", "hm")]


def test_tool_choice(server):
    fixed = TOOL | {"input_schema": TOOL["input_schema"] | {"properties": {k: {"const": v} for k, v in BREST.items()}}}
    off = {"tools": [SEARCH, fixed], "thinking": {"type": "disabled"}}
    for choice in ({"type": "any", "disable_parallel_tool_use": True}, {"type": "tool", "name": "get_tide"}):
        reply = ask(server, tool_choice=choice, **off)
        assert (blocks(reply), reply.stop_reason) == ([("tool_use", BREST)], "tool_use")
    assert blocks(ask(server, CALL, tool_choice={"type": "none"}, **off)) == [("text", CALL)]
    with pytest.raises(anthropic.InternalServerError, match="grammar"):  # The simulated engine will not break it.
        single = {"tool_choice": {"type": "auto", "disable_parallel_tool_use": True}, "sim_output": f"{CALL}\n{CALL}"}
        server.api.messages.create(model="", max_tokens=500, messages=HI, **off, extra_body=single)


def test_the_sdks_tool_runner_completes_a_loop_and_the_second_turn_reads_the_cache(server):
    asked = []

    @anthropic.beta_tool
    def get_tide(port: str, days: int) -> str:
        """High water."""
        asked.append((port, days))
        script["sim_output"] = "</think>At six."
        return "six"

    script = {"sim_output": f"<think>plan</think>{CALL}"}
    messages = [{"role": "user", "content": "When is high water at Brest, over the next two days?"}]
    runner = server.api.beta.messages.tool_runner(
        model="", max_tokens=500, messages=messages, tools=[get_tide], extra_body=script, max_iterations=3
    )
    first, second = runner
    assert (first.stop_reason, asked, blocks(second)) == ("tool_use", [("Brest", 2)], [("text", "At six.")])
    assert prompt_size(second) == prompt_size(first) + len(f"[assistant]plan{CALL}[tool]six")
    assert (first.usage.cache_read_input_tokens, second.usage.cache_read_input_tokens) == (0, 48)


def test_the_cache_is_not_shared_between_salts(server):
    usages = [ask(server, "x", system="y" * 100, cache_salt=salt).usage for salt in "aab"]
    assert [usage.cache_read_input_tokens for usage in usages] == [0, 128, 0]


def test_the_parse_helpers(server):
    request = {"model": "", "max_tokens": 500, "messages": HI, "output_format": Tide}
    request["extra_body"] = {"sim_output": f"<think>plan</think>{json.dumps(BREST)}"}
    for api in (server.api, server.api.beta):
        assert api.messages.parse(**request).parsed_output == Tide(**BREST)
        with api.messages.stream(**request) as stream:
            assert stream.get_final_message().parsed_output == Tide(**BREST)
    older = {"type": "json_schema", "schema": {"const": [1]}}
    assert json.loads(ask(server, output_format=older, thinking={"type": "disabled"}).content[0].text) == [1]


def test_a_final_assistant_turn_is_continued(server):
    reply = ask(server, " six.", messages=[*HI, {"role": "assistant", "content": "At"}])
    assert (blocks(reply), prompt_size(reply)) == ([("text", " six.")], len("[user]Hi[assistant]At"))
    assert count(server, messages=[*HI, {"role": "assistant", "content": []}]) == count(server)


def test_a_failure_in_a_stream_is_an_error_event(server):
    body = {"output_config": {"format": {"type": "json_schema", "schema": {"type": "object"}}}}
    body |= {"model": "", "max_tokens": 50, "messages": HI, "stream": True}
    script = {"sim_output": "<think>plan</think>prose"}
    events = events_of(server.http.post("/v1/messages", json=body | script).text)
    assert types.ErrorResponse.model_validate(events[-1], strict=True).error.type == "api_error"
    assert "message_stop" not in [event["type"] for event in events]
    with pytest.raises(anthropic.APIStatusError, match="grammar"):
        list(server.api.messages.create(**body, extra_body=script))


def test_a_slow_prefill_is_kept_alive_with_pings_and_a_model_that_cannot_reason_just_answers(serve):
    server = connected(serve(None, TURNS, sim_token_ms=1, sim_prefill_tokens_per_s=100, sse_keep_alive_ms=20))
    body = {"model": "", "max_tokens": 9, "messages": HI, "thinking": {"type": "enabled", "budget_tokens": 2000}}
    assert events_of(held_stream(server.http, "/v1/messages", body))[0] == {"type": "ping"}
    with server.api.messages.stream(**body, extra_body={"sim_output": "done"}) as stream:
        assert blocks(stream.get_final_message()) == [("text", "done")]


def test_thinking_controls_that_a_model_lacks_become_its_nearest(serve):
    server = connected(serve("gpt_oss", TURNS + "{{ reasoning_effort }}", HARMONY_TOKENS))
    for fields, level in [
        ({"thinking": {"type": "adaptive"}, "output_config": {"effort": "xhigh"}}, "high"),
        ({"thinking": {"type": "disabled"}}, "low"),
        ({"thinking": {"type": "enabled", "budget_tokens": 10_000}}, "medium"),
        ({"messages": [*HI, {"role": "system", "output_config": {"effort": "low"}}]}, "low"),
    ]:
        assert count(server, **fields) == len(f"[user]Hi{level}")


def test_kimi_k3_takes_adaptive_thinking_and_counts_as_it_bills(serve):
    server = connected(serve("kimi_k3", None, K3_TOKENS))
    reply = ask(server, "plan<|close|>think<|sep|><|open|>response<|sep|>done", thinking={"type": "adaptive"})
    assert blocks(reply) == [("thinking", "plan"), ("text", "done")]


IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AA=="}}
USE = {"type": "tool_use", "id": "1", "name": "f", "input": {}}


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"max_tokens": None}, "max_tokens is required"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"min_tokens": 10}, "min_tokens"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "system", "content": ""}]}, "empty"),
        ({"messages": user(IMAGE)}, " does not support image input."),
        ({"messages": user({"type": ["text"]})}, "messages[0].content[0]"),
        ({"messages": user(USE)}, "needs the role 'assistant'"),
        ({"messages": user(*[{"type": "tool_result"}] * 6000) * 2}, "the limit is 10000"),
        ({"system": 7}, "system"),
        ({"tools": [TIDE]}, "tools[0]: its type is not known"),
        ({"tools": [TOOL, TOOL]}, "declared twice"),
        ({"tools": [SEARCH], "tool_choice": {"type": "any"}}, "hosted"),
        ({"tools": [SEARCH, TOOL], "tool_choice": {"type": "tool", "name": "web_search"}}, "hosted"),
        ({"tools": [TOOL], "tool_choice": {"type": "tool", "name": "other"}}, "'other', which is not in tools"),
        ({"thinking": {"type": "on"}}, "thinking.type"),
        ({"output_config": {"format": {"type": "json_schema", "schema": {"type": 1}}}}, "output_config.format"),
        ({"thread": {"type": "create"}}, "thread is not supported"),
    ],
)
@pytest.mark.parametrize("stream", [False, True])
def test_a_bad_request_is_a_400_that_names_the_cause(server, fields, words, stream):
    response = server.http.post("/v1/messages", json={"max_tokens": 5, "messages": HI, "stream": stream} | fields)
    error = types.ErrorResponse.model_validate(response.json(), strict=True).error
    assert (response.status_code, error.type) == (400, "invalid_request_error") and words in error.message
