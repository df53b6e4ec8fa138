"""What coding agents and gateways really send."""

import json

import anthropic
import httpx
import openai
import pytest
from anthropic.types.beta.message_create_params import MessageCreateParamsStreaming
from hypothesis import given, settings
from hypothesis import strategies as st
from openai.types.chat.completion_create_params import CompletionCreateParamsStreaming

from kvrelay.core.errors import InvalidRequestError
from kvrelay.core.protocol.membership import Limits
from kvrelay.frontend.api.anthropic.request import MessagesBody
from kvrelay.frontend.api.openai.chat import ChatBody
from tests.support.checkpoints import CALL, HI, TIDE, TURNS, Preprocessed, make_checkpoint
from tests.support.clients import client
from tests.support.paths import ROOT
from tests.support.threads import sim_cluster

MARKER = {"cache_control": {"type": "ephemeral", "ttl": "1h"}}
TOOL = {"name": "get_tide", "description": "High water.", "input_schema": TIDE["function"]["parameters"]}
DOCS = ROOT / "docs/reference"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Like the default model, it has no tool format and does not reason."""
    return make_checkpoint(tmp_path_factory.mktemp("model"), None, TURNS)


@pytest.fixture(scope="module")
def server(folder):
    with sim_cluster(folder) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def preprocessed(folder):
    return Preprocessed(folder)


def billing(nonce):
    return f"x-anthropic-billing-header: cc_version=2.1.208.{nonce}; cc_entrypoint=cli; cch={nonce}a0;"


def text(words):
    return {"type": "text", "text": words}


def claude_code():
    return {
        "model": "",
        "max_tokens": 64_000,
        "system": [text(billing("1f2")), text("You are an agent.") | MARKER, text("Be brief.")],
        "messages": [
            {"role": "user", "content": [text("Context"), text("Hi") | MARKER]},
            {"role": "system", "content": "Old news", "clear_at": "next_user_message"},
            {"role": "system", "content": [text("Skills")]},
            {
                "role": "assistant",
                "content": [
                    {"type": "redacted_thinking", "data": "x"},
                    {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {}},
                    {"type": "web_search_tool_result", "tool_use_id": "s", "content": {"error_code": "unavailable"}},
                    text("Looking.") | {"citations": None, "parsed_output": None},
                ],
            },
            {"role": "assistant", "content": [{"type": "tool_use", "id": "t", "name": "get_tide", "caller": {}}]},
            {
                "role": "user",
                "content": [
                    {"type": "tool_result", "tool_use_id": "t", "is_error": True, "content": [text("No port")]}
                    | MARKER,
                    {"type": "document", "title": "Ports", "source": {"type": "text", "data": "Brest"}},
                ],
            },
        ],
        "tools": [TOOL | MARKER | {"defer_loading": True}, {"type": "web_search_20250305", "name": "web_search"}],
        "tool_choice": {"type": "auto"},
        "metadata": {"user_id": "u"},
        "thinking": {"type": "adaptive"},
        "output_config": {"effort": "xhigh"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
    }


def gateway():
    call = {"index": 0, "id": "c", "function": {"name": "get_tide", "arguments": "", "thought_signature": "x"}}
    dump = {
        "refusal": None,
        "audio": None,
        "annotations": [],
        "function_call": None,
        "images": [],
        "thinking_blocks": [],
    }
    return {
        "messages": [
            {"role": "developer", "content": [text("Be brief.") | MARKER]} | MARKER,
            {"role": "user", "content": None},
            {"role": "assistant", "content": None, "refusal": "No."},
            {"role": "user", "content": "Hi", "id": 7},
            {"role": "assistant", "content": None, "tool_calls": [call], "provider_specific_fields": {"a": 1}} | dump,
            {"role": "system", "content": "Hurry."},
            {"role": "tool", "content": []},
            {"role": "assistant", "function_call": {"name": "old", "arguments": "{}"}},
            {"role": "function", "name": "old", "content": "six"},
        ],
        "tools": [TIDE | MARKER, {"type": "web_search_preview"}],
        "tool_choice": "auto",
        "store": True,
        "metadata": {"a": "b"},
        "prompt_cache_retention": "24h",
        "stream_options": {"include_usage": True, "include_obfuscation": True},
    }


def prompt_for(preprocessed, body_type, body):
    request = body_type.parse(json.dumps(body).encode()).to_request()
    ids, _ = preprocessed._preprocessor.prompt_ids(request, Limits(50_000, preprocessed.tokenizer.size))
    return b"".join(map(preprocessed.tokenizer.vocabulary.bytes_of, ids)).decode()


def test_the_prompt_for_claude_codes_request(preprocessed):
    opening = preprocessed.prompt(
        messages=[{"role": "system", "content": "You are an agent.\nBe brief."}], tools=[TIDE]
    )
    assert prompt_for(preprocessed, MessagesBody, claude_code()) == opening + (
        '[user]Context\nHi[system]Skills[assistant]Looking.\n<tool_call>\n{"name": "get_tide", "arguments": {}}\n'
        "</tool_call>[user]<tool_response>\nError: No port\n</tool_response>[user]Ports\nBrest"
    )


def test_the_prompt_for_a_gateways_replayed_chat(preprocessed):
    opening = preprocessed.prompt(messages=[{"role": "system", "content": "Be brief."}], tools=[TIDE])
    assert preprocessed.prompt(**gateway()) == opening + (
        '[user][assistant]No.[user]Hi[assistant]<tool_call>\n{"name": "get_tide", "arguments": {}}\n</tool_call>'
        "[user]<tool_response>\n\n</tool_response>[system]Hurry."
        '[assistant]<tool_call>\n{"name": "old", "arguments": {}}\n</tool_call>'
        "[user]<tool_response>\nsix\n</tool_response>"
    )


def test_a_model_with_no_tool_format_calls_tools_for_both_sdks(server):
    api = anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0, timeout=60)
    betas = ["claude-code-20250219", "interleaved-thinking-2025-05-14"]  # These also add `?beta=true`.
    with api.beta.messages.stream(**claude_code(), betas=betas, extra_body={"sim_output": CALL}) as stream:
        assert stream.get_final_message().content[0].input == {"port": "Brest", "days": 2}

    def chat(messages, output):
        request = {"model": "", "tools": [TIDE], "extra_query": {"api-version": "1"}}
        return client(server).chat.completions.create(messages=messages, extra_body={"sim_output": output}, **request)

    asked = chat(HI, CALL).choices[0].message
    result = {"role": "tool", "tool_call_id": asked.tool_calls[0].id, "content": "six"}
    assert chat([*HI, asked.model_dump(), result], "At six.").choices[0].message.content == "At six."


@pytest.mark.parametrize("route", ["chat/completions", "responses", "messages"])
def test_the_billing_line_does_not_defeat_the_prefix_cache(server, route):
    def cached(nonce):
        system = f"{billing(nonce)}\n{'Be brief. ' * 10}"
        body = {
            "chat/completions": {"messages": [{"role": "system", "content": system}, *HI]},
            "responses": {"instructions": system, "input": "Hi"},
            "messages": {"system": system, "messages": HI, "max_tokens": 9},
        }[route] | {"sim_output": "x", "cache_salt": route}
        usage = httpx.post(f"{server.url}/v1/{route}", json=body).json()["usage"]
        details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details")
        return details["cached_tokens"] if details else usage["cache_read_input_tokens"]

    assert [cached("1f2"), cached("9ab")] == [0, 112]


@pytest.mark.parametrize(
    "opening",
    [[billing("1") + joint + "Be brief."] for joint in ("", " ", "\r\n\r\n")]
    + [[[text(billing("1")), text("Be brief.")]], [billing("1"), "Be brief."]],
)
def test_the_billing_line_goes_however_a_gateway_joined_it_and_a_users_text_stays(preprocessed, opening):
    messages = [*({"role": "system", "content": c} for c in opening), {"role": "user", "content": billing("2")}]
    assert preprocessed.prompt(messages=messages) == f"[system]Be brief.[user]{billing('2')}"


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"tools": [{"type": "web_search"}], "tool_choice": "required"}, "hosted"),
        ({"tools": [{"type": "web_search"}, TIDE], "tool_choice": {"type": "web_search"}}, "hosted"),
        ({"tools": [{"type": "custom", "custom": {"name": "patch"}}]}, r"tools\[0\].type"),
        ({"web_search_options": {}}, "web_search_options is not supported"),
    ],
)
def test_what_chat_cannot_do_is_a_400(server, fields, words):
    with pytest.raises(openai.BadRequestError, match=words):
        client(server).chat.completions.create(model="", messages=HI, extra_body=fields)


@pytest.mark.parametrize(
    ("params", "body_type", "page"),
    [
        (CompletionCreateParamsStreaming, ChatBody, "fields.md"),
        (MessageCreateParamsStreaming, MessagesBody, "messages.md"),
    ],
)
def test_each_of_an_sdks_fields_is_supported_ignored_or_documented_as_refused(params, body_type, page):
    refused = params.__annotations__.keys() - body_type.model_fields.keys() - body_type.ignored
    rows = [line for line in (DOCS / page).read_text().splitlines() if "Refused" in line]
    assert [name for name in refused if not any(f"`{name}`" in row for row in rows)] == []


def places(value):
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        yield value, key
        if isinstance(item, dict | list):
            yield from places(item)


ODD = [
    None,
    "",
    "\ud800",
    "text",
    "user",
    "assistant",
    "system",
    "tool",
    -1,
    1e308,
    True,
    [],
    {},
    [[]],
    [{}],
    {"type": {}},
]


@settings(max_examples=200)
@given(st.sampled_from([(MessagesBody, claude_code), (ChatBody, gateway)]), st.data())
def test_odd_values_anywhere_give_a_prompt_or_a_400(preprocessed, api, data):
    body_type, body = api[0], json.loads(json.dumps(api[1]()))
    for parent, key in data.draw(st.lists(st.sampled_from(list(places(body))), min_size=1, max_size=2)):
        parent[key] = data.draw(st.sampled_from(ODD))
    try:
        assert prompt_for(preprocessed, body_type, body).startswith("[")
    except InvalidRequestError as error:
        assert str(error).encode()
