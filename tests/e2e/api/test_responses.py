"""The Responses API over real HTTP, on the simulated engine, through the official SDK and against its types."""

import json
import re
from typing import get_type_hints

import httpx
import jsonschema
import openai
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from openai.types.responses import Response, ResponseStreamEvent
from openai.types.responses.response_create_params import ResponseCreateParamsStreaming

from kvrelay.core.errors import UnavailableError
from kvrelay.frontend.api.openai.responses.encoder import ResponsesEncoder
from kvrelay.frontend.api.openai.responses.request import ResponsesBody
from kvrelay.frontend.generation.generation import Generation
from kvrelay.frontend.output.events import Call, Delta, Finish, Usage, fold
from kvrelay.frontend.parsing.reasoning import Thought
from kvrelay.frontend.parsing.tools import Text
from tests.support.apis import events as sent_events
from tests.support.checkpoints import CALL, QWEN, SHARED_TEMPLATES, TURNS, make_checkpoint
from tests.support.checkpoints import TIDE as CHAT_TIDE
from tests.support.clients import client
from tests.support.held_steps import held_stream
from tests.support.paths import ROOT
from tests.support.threads import sim_cluster

TIDE = {"type": "function", **CHAT_TIDE["function"]}
BREST = '{"port": "Brest", "days": 2}'
PATCH = {
    "type": "custom",
    "name": "patch",
    "format": {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"},
}
SEA = {"type": "namespace", "name": "mcp__sea__", "description": "Sea data.", "tools": [TIDE, PATCH]}
SEARCH = {"type": "web_search", "external_web_access": False}
NAMED = {"type": "function", "name": "get_tide"}
LOGPROBS = ["message.output_text.logprobs"]
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)
# What the server adds to the SDK's types. All but `kvrelay` are there for other clients and other versions.
ADDED = {"bytes", "kvrelay", "store", "error", "status", "name", "presence_penalty", "frequency_penalty"}
OPEN_RESPONSES = SHARED_TEMPLATES.parent / "openresponses/openapi.json"


class Tide(pydantic.BaseModel):
    port: str
    days: int


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = make_checkpoint(tmp_path_factory.mktemp("qwen"), "qwen3", QWEN, ["<think>", "</think>"])
    with sim_cluster(folder, tool_call_parser="hermes") as cluster:
        cluster.http = httpx.Client(base_url=cluster.url, timeout=60)
        cluster.api = client(cluster)
        yield cluster
        cluster.http.close()


def unknown_fields(value):
    if isinstance(value, pydantic.BaseModel):
        return set(value.model_extra or ()) | unknown_fields(list(value.__dict__.values()))
    return set().union(*map(unknown_fields, value)) if isinstance(value, list) else set()


def read_stream(text):
    """The events, once their framing, types and order are known to be right, and their deltas to add up."""
    events = []
    *frames, done = text.removesuffix("\n\n").split("\n\n")
    assert done == "data: [DONE]"
    for frame in frames:
        if frame != ":":
            name, data = re.fullmatch(r"event: (.*)\ndata: (.*)", frame).groups()
            events.append(json.loads(data))
            assert events[-1]["type"] == name
            assert unknown_fields(EVENT.validate_json(data, strict=True)) <= ADDED
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    names = " ".join(event["type"].removeprefix("response.") for event in events)
    if names.endswith("failed"):
        return events

    part = r"content_part.added (?P<a>\w+_text.delta )*\w+_text.done content_part.done"
    item = rf"output_item.added ({part}|(\w+_(arguments|input).delta )*\w+_(arguments|input).done) output_item.done "
    assert re.fullmatch(rf"created in_progress ({item})*(completed|incomplete)", names), names
    for index, item in enumerate(events[-1]["response"]["output"]):
        own = [event for event in events if event.get("output_index") == index]
        assert {event.get("item_id") or event["item"]["id"] for event in own} == {item["id"]}
        assert (own[0]["item"]["status"], own[-1]["item"]) == ("in_progress", item)
        assert "".join(event.get("delta", "") for event in own) == essence(item)[1]
        streamed = [entry["logprob"] for event in own if "delta" in event for entry in event.get("logprobs", ())]
        assert streamed == [entry["logprob"] for part in item.get("content", ()) for entry in part.get("logprobs", ())]
    return events


def essence(item):
    text = item["content"][0]["text"] if "content" in item else item.get("arguments", item.get("input"))
    return item["type"], text, item["status"]


def stable(response):
    """Without what differs from one request to the next."""
    varying = {"id", "call_id", "created_at", "completed_at", "kvrelay", "cached_tokens"}
    return json.loads(json.dumps(response), object_hook=lambda d: {k: v for k, v in d.items() if k not in varying})


def respond(server, output=None, **body):
    """The whole reply, once it is known to agree with the stream."""
    body = {"input": "Hi", "sim_output": output, "seed": 1} | body
    whole = server.http.post("/v1/responses", json=body)
    assert whole.status_code == 200, whole.text
    assert unknown_fields(Response.model_validate_json(whole.text, strict=True)) <= ADDED
    events = read_stream(server.http.post("/v1/responses", json=body | {"stream": True}).text)
    assert stable(events[-1]["response"]) == stable(whole.json())
    return whole.json()


def items(response):
    return [essence(item)[:2] for item in response["output"]]


def parsed(**body):
    return ResponsesBody.parse(json.dumps({"input": "Hi"} | body).encode()).to_request()


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def test_reasoning_and_text_are_items_and_usage_counts_them(server):
    reply = respond(server, "<think>plan</think>\n\ndone ✓", instructions="Be brief.", store=True, metadata={"a": "b"})
    assert items(reply) == [("reasoning", "plan"), ("message", "\n\ndone ✓")]
    assert (reply["status"], reply["store"], reply["metadata"]) == ("completed", False, {"a": "b"})
    assert (reply["usage"]["output_tokens"], reply["usage"]["output_tokens_details"]["reasoning_tokens"]) == (17, 6)
    assert reply["kvrelay"]["decode_worker"]
    assert items(respond(server, "use <think>", reasoning={"effort": "none"})) == [("message", "use <think>")]
    assert items(respond(server, "<think>a</think>b", separate_reasoning=False)) == [("message", "<think>a</think>b")]
    assert items(respond(server, "", thinking=False)) == [("message", "")]


def test_a_repeated_prompt_is_cached_unless_its_salt_differs(server):
    def cached(salt):
        body = {"input": "tide " * 40, "cache_salt": salt, "max_output_tokens": 2}
        return server.http.post("/v1/responses", json=body).json()["usage"]["input_tokens_details"]["cached_tokens"]

    assert (cached("a"), cached("a") >= 192, cached("b")) == (0, True, 0)


@pytest.mark.parametrize(
    ("limit", "last"),
    [
        (3, ("reasoning", "pl", "incomplete")),
        (8, ("message", "So", "incomplete")),
        (68, ("function_call", '{"port": "Bre', "incomplete")),
    ],
)
def test_a_reply_that_is_cut_off_is_incomplete(server, limit, last):
    reply = respond(server, f"<think>plan</think>So.{CALL}", tools=[TIDE], max_output_tokens=limit)
    assert (reply["status"], reply["incomplete_details"]) == ("incomplete", {"reason": "max_output_tokens"})
    assert essence(reply["output"][-1]) == last
    assert {item["status"] for item in reply["output"][:-1]} <= {"completed"}


def test_text_and_calls_keep_their_order_and_layout_makes_no_message(server):
    reply = respond(server, f"<think>plan</think>\n\n{CALL}\n{CALL}Also:{CALL}\n", tools=[TIDE, SEARCH])
    made = ("function_call", BREST)
    assert items(reply) == [("reasoning", "plan"), made, made, ("message", "Also:"), made]
    assert len({item.get("call_id") for item in reply["output"]}) == 4
    assert reply["tools"] == [TIDE | {"strict": None}]


def test_custom_and_namespaced_tools_are_called_under_the_clients_names(server):
    diff = '*** Begin\n+"é"\\\n'
    output = call("patch", input=diff) + call("mcp__sea__patch", text="x") + call("mcp__sea__get_tide") + call("nope")
    free = PATCH | {"format": {"type": "text"}}
    reply = respond(server, output, tools=[free, SEA | {"tools": [TIDE, free]}], thinking=False)
    assert [(item.get("namespace"), item["name"], *essence(item)[:2]) for item in reply["output"]] == [
        (None, "patch", "custom_tool_call", diff),
        ("mcp__sea__", "patch", "custom_tool_call", "x"),
        ("mcp__sea__", "get_tide", "function_call", "{}"),
        (None, "nope", "function_call", "{}"),
    ]
    chat = parsed(input=reply["output"], tools=[PATCH, SEA]).prompts[0]
    replayed = [made["function"] for made in chat.messages[0]["tool_calls"]]
    assert [tool["function"]["name"] for tool in chat.tools] == [function["name"] for function in replayed[:3:2]] + [
        replayed[1]["name"]
    ]
    assert replayed[0]["arguments"] == {"input": diff}
    assert "start: /.+/" in json.dumps(chat.tools[0])
    assert json.dumps(chat.tools).count("Sea data.") == 1

    cut = respond(server, call("patch", input="abcdef"), tools=[PATCH], thinking=False, max_output_tokens=57)
    assert essence(cut["output"][0]) == ("custom_tool_call", "abc", "incomplete")


@pytest.mark.parametrize(
    ("choice", "namespace"),
    [
        ({"type": "function", "name": "ping"}, None),
        ({"type": "function", "name": "net.ping"}, "net"),
        ({"type": "allowed_tools", "mode": "required", "tools": [{"type": "function", "name": "ping"}, SEARCH]}, None),
        ({"type": "allowed_tools", "mode": "required", "tools": [{"type": "namespace", "name": "net"}]}, "net"),
    ],
)
def test_tool_choice_forces_a_call(server, choice, namespace):
    ping = {"type": "function", "name": "ping", "parameters": {"type": "object", "additionalProperties": False}}
    tools = [TIDE, ping, {"type": "namespace", "name": "net", "tools": [ping]}, SEARCH]
    reply = respond(server, tools=tools, tool_choice=choice, parallel_tool_calls=False, thinking=False)
    assert [(item.get("namespace"), item["name"]) for item in reply["output"]] == [(namespace, "ping")]


def test_tool_choice_none_parses_no_call(server):
    assert items(respond(server, CALL, tools=[TIDE], tool_choice="none", thinking=False)) == [("message", CALL)]


def test_the_format_is_enforced(server):
    schema = {"type": "object", "properties": {"ok": {"const": 7}}, "required": ["ok"], "additionalProperties": False}
    reply = respond(server, text={"format": {"type": "json_schema", "name": "ok", "schema": schema}}, thinking=False)
    assert json.loads(items(reply)[0][1]) == {"ok": 7}
    as_object = respond(server, text={"format": {"type": "json_object"}}, thinking=False, max_output_tokens=8)
    assert items(as_object)[0][1].startswith("{")


@pytest.mark.parametrize("streamed", [False, True])
def test_the_sdks_helpers_run_a_tool_loop(server, streamed):
    def ask(history, output):
        request = {"model": "", "input": history, "tools": [openai.pydantic_function_tool(Tide, name="get_tide")]}
        request |= {"text_format": Tide, "extra_body": {"sim_output": output}}
        if not streamed:
            return server.api.responses.parse(**request)
        with server.api.responses.stream(**request) as stream:
            snapshots = [event.snapshot for event in stream if hasattr(event, "snapshot")]
            assert snapshots[-1] == BREST
            return stream.get_final_response()

    history = [{"role": "user", "content": "When is high water?"}]
    first = ask(history, f"<think>look it up</think>{CALL}")
    made = first.output[-1]
    assert made.parsed_arguments == Tide(port="Brest", days=2)
    history += [*first.output, {"type": "function_call_output", "call_id": made.call_id, "output": "06:12"}]
    second = ask(history, f"<think>known</think>{BREST}")
    assert second.output_parsed == Tide(port="Brest", days=2)
    assert second.usage.input_tokens > first.usage.input_tokens + len(BREST)


@pytest.mark.parametrize(
    ("output", "texts"),
    [
        ("né 🌊", ["né 🌊"]),
        ("<think>42</think>42", ["42"]),
        ("<think>plan</think>" + "long enough " * 4, ["long enough " * 4]),
        (f"<think>plan</think>One{CALL}Two", ["One", "Two"]),
    ],
)
def test_logprobs_are_those_of_each_messages_own_tokens(server, output, texts):
    request = {"tools": [TIDE], "top_logprobs": 2, "thinking": "<think>" in output}
    reply = respond(server, output, include=LOGPROBS, **request)
    listed = [item["content"][0]["logprobs"] for item in reply["output"] if item["type"] == "message"]
    assert [b"".join(bytes(entry["bytes"]) for entry in entries).decode() for entries in listed] == texts

    request |= {"messages": [{"role": "user", "content": "Hi"}], "tools": [CHAT_TIDE], "logprobs": True}
    chat = server.http.post("/v1/chat/completions", json=request | {"sim_output": output, "seed": 1}).json()
    assert [entry for entries in listed for entry in entries] == chat["choices"][0]["logprobs"]["content"]


CODEX_INPUT = [
    {"type": "message", "role": "developer", "content": [{"type": "input_text", "text": "Sandbox."}]},
    {"role": "user", "content": [{"type": "input_text", "text": "a"}, {"text": "b"}], "turn_metadata": {"id": 1}},
    {"type": "reasoning", "summary": [], "content": None, "encrypted_content": "gAAA"},
    {"type": "web_search_call", "status": "completed", "action": {"type": "search", "query": "tides"}},
    {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Look."}]},
    {"role": "assistant", "content": [{"type": "output_text", "text": "Looking."}], "phase": "commentary"},
    {"name": "get_tide", "arguments": BREST, "call_id": "c1"},
    {"type": "function_call", "name": "get_tide", "arguments": '{"port": "Br', "call_id": "c2", "id": None},
    {"call_id": "c1", "output": [{"type": "input_text", "text": "06:12"}]},
    {"type": "function_call_output", "call_id": "c2", "output": None},
    {"type": "message", "role": "assistant", "content": None},
    {"type": "message", "role": "system", "content": []},
    {"type": "message", "role": "developer", "content": "Mode changed."},
    {"type": "additional_tools", "role": "developer", "tools": [PATCH, TIDE]},
    {"type": "message", "role": "user", "content": ""},
]


def test_what_a_coding_agent_sends_becomes_a_conversation(server):
    body = {
        "instructions": "You are an agent.",
        "input": CODEX_INPUT,
        "tools": [TIDE | {"strict": False}, SEARCH, {"type": "local_shell"}, {"type": "image_generation"}],
        "tool_choice": "auto",
        "reasoning": {"effort": "medium", "summary": "auto"},
        "include": ["reasoning.encrypted_content"],
        "text": {"verbosity": "low"},
        "prompt_cache_key": "thread",
        "client_metadata": {"x-codex-window-id": "w"},
        "stream_options": {"include_obfuscation": True},
        "truncation": "auto",
        "previous_response_id": None,
        "background": False,
    }
    assert items(respond(server, "</think>ok", **body))[-1] == ("message", "ok")

    def made(call_id, arguments):
        return {"id": call_id, "type": "function", "function": {"name": "get_tide", "arguments": arguments}}

    chat = parsed(**body).prompts[0]
    assert [tool["function"]["name"] for tool in chat.tools + chat.deferred_tools] == [
        "get_tide",
        "local_shell",
        "patch",
    ]
    assert '"name": "patch"' in chat.messages.pop(-2)["content"]
    assert chat.messages == [
        {"role": "system", "content": "You are an agent."},
        {"role": "developer", "content": "Sandbox."},
        {"role": "user", "content": [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]},
        {"role": "assistant", "content": "Looking.", "reasoning_content": "Look.", "reasoning": "Look."}
        | {"tool_calls": [made("c1", BREST), made("c2", '{"port": "Br')]},
        {"role": "tool", "content": "06:12", "tool_call_id": "c1"},
        {"role": "tool", "content": "", "tool_call_id": "c2"},
        {"role": "developer", "content": "Mode changed."},
        {"role": "user", "content": ""},
    ]
    assert "reasoning" not in parsed(input=CODEX_INPUT, reasoning={"context": "current_turn"}).prompts[0].messages[2]


def test_sampling_fields_mean_what_they_do_in_chat():
    sampling = {"temperature": 0.5, "top_p": 0.9, "top_k": 5, "min_p": 0.1, "repetition_penalty": 1.1, "min_tokens": 2}
    request = parsed(**sampling, seed=3, ignore_eos=True, stop="x", chat_template_kwargs={"a": 1}, include=LOGPROBS)
    assert request.options.sampling == sampling | {"logprobs": 0}
    assert (request.seed, request.ignore_eos, request.stop) == (3, True, ["x"])
    assert request.prompts[0].template_kwargs == {"a": 1}


def user(*parts):
    return [{"role": "user", "content": list(parts)}]


REFUSALS = [
    ({"previous_response_id": "resp_1"}, "previous_response_id", "stores nothing"),
    ({"conversation": {"id": "conv_1"}}, "conversation", "stores nothing"),
    ({"prompt": {"id": "pmpt_1"}, "input": None}, "prompt", "stores nothing"),
    ({"background": True}, "background", "stream"),
    ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "input[0]", "stores nothing"),
    ({"input": [{"id": "msg_1"}]}, "input[0]", "stores nothing"),
    ({"input": None}, "input", "required"),
    ({"input": ""}, "input", "empty"),
    ({"input": 3}, "input", "a string or a list"),
    ({"input": "x" * 50_000}, "input", "context length"),
    ({"input": [{"type": ["message"]}]}, "input[0]", "a string"),
    ({"input": [{"role": "tool", "content": "x"}]}, "input[0].role", "assistant"),
    ({"input": [{"role": "assistant", "tool_calls": [{}]}]}, "input[0]", "function_call"),
    ({"input": user({"type": "input_image", "image_url": "data:,"})}, "input", "does not support image input."),
    ({"tools": [SEARCH]}, "tools", "cannot run here"),
    ({"max_output_tokens": 0}, "max_output_tokens", "1"),
    ({"max_output_tokens": 10**6}, "max_output_tokens", "context length"),
    ({"max_tokens": 5}, "max_tokens", "not supported"),
    ({"stop": ["x"] * 65}, "stop", "64"),
    ({"presence_penalty": 3}, "presence_penalty", "2"),
    ({"input": [{"role": "user"}] * 30_001}, "input", "30000"),
    ({"metadata": {"turn": 1}}, "metadata.turn", "string"),
    ({"tools": [PATCH | {"format": {"type": "grammar"}}]}, "tools[0].format", "definition"),
    ({"n": 2}, "n", "not supported"),
    ({"thinking": 3}, "thinking", "boolean"),
    ({"reasoning": {"effort": "some"}}, "reasoning.effort", "medium"),
    ({"prompt_cache_options": {"prewarm": True}}, "prompt_cache_options.prewarm", "not supported"),
    ({"text": {"format": {"type": "json_schema", "name": "x"}}}, "text.format", "schema"),
    ({"text": {"format": {"type": "json_schema", "schema": {"type": "what"}}}}, "text.format", "what"),
    ({"tools": [CHAT_TIDE]}, "tools[0]", "beside 'type'"),
    ({"tools": [{"type": "funtion"}]}, "tools[0]", "funtion"),
    ({"tools": [SEA | {"tools": [TIDE | {"name": "a b"}]}]}, "tools[0].tools[0].name", "pattern"),
    ({"tools": [TIDE, TIDE]}, "tools", "twice"),
    ({"tools": [TIDE, SEA | {"tools": [PATCH | {"name": f"t{i}"} for i in range(1024)]}]}, "tools", "1024"),
    ({"tools": [SEARCH], "tool_choice": {"type": "web_search"}}, "tool_choice", "hosted"),
    ({"tools": [TIDE], "tool_choice": {"type": "function", "name": "other"}}, "tool_choice", "other"),
]


@pytest.mark.parametrize(("body", "param", "cause"), REFUSALS, ids=[param for _, param, _ in REFUSALS])
def test_a_refusal_names_the_field_and_the_cause(server, body, param, cause):
    for stream in (False, True):
        reply = server.http.post("/v1/responses", json={"input": "Hi", "stream": stream} | body)
        assert (reply.status_code, reply.json()["error"]["param"]) == (400, param)
        assert cause in reply.json()["error"]["message"]


def test_a_templates_refusal_names_the_input(serve):
    server = serve(None, TURNS + "{{ raise_exception('Not that.') if messages[0].content == 'that' else '' }}")
    error = httpx.post(f"{server.url}/v1/responses", json={"input": "that"}).json()["error"]
    assert error["param"] == "input" and "Not that." in error["message"]


def test_the_docs_list_every_field_and_the_schema_can_be_made():
    docs = "".join((ROOT / "docs/reference" / page).read_text() for page in ("responses.md", "fields.md"))
    schema = ResponsesBody.model_json_schema()
    names = {*get_type_hints(ResponseCreateParamsStreaming), *schema["properties"], *ResponsesBody.ignored}
    assert sorted(name for name in names if not re.search(rf"`{name}[`.:]", docs)) == []
    assert {"MessageItem", "FunctionTool", "TextPart"} <= schema["$defs"].keys()


def test_keep_alives_before_the_first_token_disturb_nothing(serve):
    slow = serve("qwen3", QWEN, prefill=0, sim_token_ms=1, sse_keep_alive_ms=10, sim_prefill_tokens_per_s=1000)
    body = {"model": "", "input": "x" * 200}
    with client(slow).responses.stream(**body, extra_body={"sim_output": "ok", "thinking": False}) as stream:
        assert stream.get_final_response().output_text == "ok"
    with httpx.Client(base_url=slow.url, timeout=60, verify=False) as http:
        text = held_stream(http, "/v1/responses", {"input": "y", "sim_output": ""})
    assert text.startswith(":\n\n")
    assert read_stream(text)[-1]["type"] == "response.completed"


@pytest.mark.parametrize("tokens", [0, 60])
def test_a_stream_that_fails_never_looks_complete(server, monkeypatch, tokens):
    deliver = Generation._on_tokens

    def lose_worker(generation, choice, arrived, reason):
        if room := tokens - choice.num_tokens:
            deliver(generation, choice, arrived[:room], None)
        if choice.num_tokens == tokens:
            generation.fail(UnavailableError("The worker was lost."))

    monkeypatch.setattr(Generation, "_on_tokens", lose_worker)
    body, extra = {"model": "", "input": "Hi", "tools": [TIDE]}, {"sim_output": CALL, "thinking": False}
    events = read_stream(server.http.post("/v1/responses", json=body | extra | {"stream": True}).text)
    names, failed = [event["type"] for event in events], events[-1]["response"]
    assert (names[0], names[-2:]) == ("response.created", ["error", "response.failed"])
    assert not any(name.endswith(".done") for name in names)
    assert (failed["status"], failed["error"]) == (
        "failed",
        {"code": "server_error", "message": "The worker was lost."},
    )
    assert [item["status"] for item in failed["output"]] == (["incomplete"] if tokens else [])

    with pytest.raises(openai.APIError, match="was lost"), server.api.responses.stream(**body, extra_body=extra) as s:
        s.until_done()
    assert server.http.post("/v1/responses", json=body | extra).status_code == 503


@pytest.mark.skipif(not OPEN_RESPONSES.is_file(), reason="the Open Responses schema is absent")
@pytest.mark.parametrize(
    "body",
    [
        {"sim_output": "<think>plan</think>né", "include": LOGPROBS, "reasoning": {"effort": "minimal"}},
        {"sim_output": "<think>plan</think>done", "max_output_tokens": 3, "instructions": "Be brief."},
        {"sim_output": f"Now.{CALL}", "tools": [TIDE, {"type": "function", "name": "bare"}, SEARCH]},
        {"sim_output": CALL, "tools": [TIDE], "tool_choice": {"type": "function", "name": "get_tide"}},
        {"sim_output": CALL, "tools": [TIDE], "tool_choice": {"type": "allowed_tools", "tools": [NAMED]}},
        {"sim_output": "{}", "text": {"format": {"type": "json_schema", "name": "any", "schema": {}}}},
        {"sim_output": "prose", "text": {"format": {"type": "json_object"}}},  # It fails after its headers.
    ],
)
def test_replies_and_events_are_valid_under_the_open_responses_schema(server, body):
    components = json.loads(OPEN_RESPONSES.read_text())["components"]
    schemas = components["schemas"]
    schemas["JsonSchemaResponseFormat"]["properties"]["schema"] = {}  # As published, it allows only null.
    by_type = {it["properties"]["type"]["enum"][0]: name for name, it in schemas.items() if "StreamingEvent" in name}
    for event in read_stream(server.http.post("/v1/responses", json={"input": "Hi", "stream": True} | body).text):
        event["type"] = event["type"].replace("reasoning_text", "reasoning")  # Here we follow OpenAI's SDK.
        schema = {"$ref": f"#/components/schemas/{by_type[event['type']]}", "components": components}
        jsonschema.Draft202012Validator(schema).validate(event)


def test_a_reply_says_how_it_was_sampled_and_its_prompt_can_be_counted(server):
    reply = respond(server, "ok", top_p=0.5, tools=[TIDE], max_output_tokens=-1)
    settings = ("temperature", "top_p", "presence_penalty", "max_output_tokens", "service_tier")
    assert [reply[name] for name in settings] == [1.0, 0.5, 0.0, None, "default"]
    counted = server.api.responses.input_tokens.count(input="Hi", tools=[TIDE])
    assert (counted.object, counted.input_tokens) == ("response.input_tokens", reply["usage"]["input_tokens"])


def test_codex_is_told_to_compact_when_its_reply_fills_the_context(serve):
    small = serve("qwen3", QWEN, max_model_len=64)

    def ending(**body):
        body |= {"input": "Hi", "stream": True, "sim_output": "x" * 99}
        response = sent_events(httpx.post(f"{small.url}/v1/responses", json=body))[-1]["response"]
        return response["status"], response["error"] and response["error"]["code"]

    assert ending(client_metadata={}) == ("failed", "context_length_exceeded")
    assert ending() == ending(client_metadata={}, max_output_tokens=5) == ("incomplete", None)


_PIECES = st.sampled_from(["a", " ", "\n"])
_PARTS = st.one_of(_PIECES.map(Text), _PIECES.map(Thought), st.just("call"))


@settings(max_examples=40)
@given(st.lists(_PARTS, max_size=12), st.sampled_from(["stop", "length"]))
def test_any_order_of_parts_makes_whole_items_and_loses_nothing(drawn, reason):
    parts, steps = [], 0
    for part in drawn:  # Each call takes three steps, between which anything may come.
        if part == "call":
            index, step = divmod(steps, 3)
            part = Call(index, "", f"c{index}", "f") if step == 0 else Call(index, "{}"[step - 1])
            steps += 1
        parts.append(part)
    deltas = [*(Delta(0, [part], []) for part in parts), Delta(0, [], [], Finish(reason, None))]
    head = {"model": "m", "tools": [], "tool_choice": "auto", "parallel_tool_calls": True}
    (streaming, plain), usage = (ResponsesEncoder("1", head, {}, None) for _ in range(2)), Usage(1, 0, 1, 0)
    frames = [streaming.stream_start(1, usage), *map(streaming.stream_delta, deltas), streaming.stream_end(usage)]
    response = read_stream(b"".join(frames).decode())[-1]["response"]
    assert stable(response) == stable(plain.whole(fold(deltas), usage))

    def texts(kind):
        return [text for own, text in items(response) if own == kind]

    [folded] = fold(deltas)
    assert "".join(texts("reasoning")) == folded.reasoning
    assert "".join(texts("message")).count("a") == folded.text.count("a")
    assert texts("function_call") == [made.arguments for made in folded.calls]
