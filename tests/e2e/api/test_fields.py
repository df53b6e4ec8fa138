"""What becomes of each kind of request field, on all four APIs."""

import json
import re

import httpx
import pytest

from kvrelay.frontend import ignored_fields
from kvrelay.frontend.api.fields.other_servers import HINTS, REFUSED
from tests.support.apis import CHATS, LIMIT, ROUTES, ask, events, post, prompts_of, tool_for
from tests.support.checkpoints import HI, QWEN, TIDE
from tests.support.paths import ROOT

every_api = pytest.mark.parametrize("api", ROUTES)
NUMBER = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}


@every_api
@pytest.mark.parametrize("stream", [False, True])
def test_unknown_fields_and_hints_are_ignored_and_named(qwen, api, stream, caplog, monkeypatch):
    monkeypatch.setattr(ignored_fields, "_logged", set())  # A process logs only so many, and other tests send more.
    unknown = f"num_ctx_{api}_{stream}"
    fields = {unknown: 4096, "user": "u", "verbosity": "low", "a\r\nb: é, c": 1, "unset": None}
    for _ in range(2):
        response = post(qwen, api, sim_output="Fine.", stream=stream, **fields)
        assert response.status_code == 200
        assert response.headers["x-kvrelay-ignored"] == f"{unknown}, user, verbosity, a%0D%0Ab%3A%20%C3%A9%2C%20c"
    assert caplog.text.count(unknown) == 1
    assert "x-kvrelay-ignored" not in post(qwen, api, sim_output="Fine.", stream=stream).headers


@pytest.mark.parametrize("api", CHATS)
def test_an_unknown_key_of_a_tool_or_a_message_is_named_and_stays_out_of_the_prompt(qwen, api, monkeypatch):
    prompts, key = prompts_of(qwen, monkeypatch), "input" if api == "responses" else "messages"
    ask(qwen, api, "x", tools=[tool_for(api, TIDE["function"])])
    reply = ask(qwen, api, "x", tools=[tool_for(api, TIDE["function"], colour="red")], **{key: [HI[0] | {"mood": 1}]})
    assert set(reply.ignored) == {"tools[].colour", f"{key}[].mood"} and prompts[0] == prompts[1]


def test_the_header_stays_small_and_counting_routes_have_it_too(qwen):
    header = post(qwen, "chat", sim_output="x", **{f"{i}{'é' * 99}": 1 for i in range(200)}).headers[
        "x-kvrelay-ignored"
    ]
    assert len(header) < 2100 and header.endswith(", ...")
    assert httpx.post(f"{qwen.url}/tokenize", json={"prompt": "a", "b": 1}).headers["x-kvrelay-ignored"] == "b"


def test_a_strict_server_refuses_what_is_unknown_and_takes_hints(serve):
    strict = serve("qwen3", QWEN, strict_requests=True)
    for api in ROUTES:
        refusal = post(strict, api, num_ctx=1)
        assert refusal.status_code == 400 and "num_ctx is not supported" in refusal.text
        assert ask(strict, api, "x", user="me").ignored == ["user"]
    for fields, param in [
        ({"stream_options": {"pace": 1}}, "stream_options.pace"),
        ({"messages": [HI[0] | {"mood": 1}]}, "messages[0].mood"),
        ({"thinking": {"type": "enabled", "depth": 1}}, "thinking.depth"),
        ({"response_format": {"type": "text", "font": 1}}, "response_format.font"),
        ({"messages": [{"role": "user", "content": [{"text": "a", "font": 1}]}]}, "messages[].content[].font"),
    ]:
        assert post(strict, "chat", **fields).json()["error"]["param"] == param


@every_api
def test_a_documented_field_that_would_change_the_reply_is_refused_unless_it_asks_for_nothing(qwen, api):
    asking = {
        "use_beam_search": True,
        "bad_words": ["sea"],
        "truncate_prompt_tokens": 1,
        "lora_path": "a",
        "best_of": 2,
    }
    for name, value in asking.items():
        refusal = post(qwen, api, **{name: value})
        assert refusal.status_code == 400 and f"{name} is not supported" in refusal.text
    assert ask(qwen, api, "x", use_beam_search=False, bad_words=[], best_of=1, length_penalty=1.0).ignored == [""]


def test_the_docs_list_every_refused_field_and_every_hint():
    docs = (ROOT / "docs/reference/fields.md").read_text()
    assert sorted({*REFUSED, *HINTS} - set(re.findall(r"`(\w+)`", docs))) == []


@every_api
@pytest.mark.parametrize(
    ("field", "valid"),
    [
        ({"guided_json": NUMBER}, '{"n": 3}'),
        ({"json_schema": json.dumps(NUMBER)}, '{"n": 3}'),
        ({"guided_regex": "[0-9]+"}, "3"),
        ({"guided_choice": ["a.b", "c"]}, "a.b"),
        ({"guided_grammar": 'root ::= "yes"'}, "yes"),
        ({"structured_outputs": {"regex": "[0-9]+", "disable_any_whitespace": False}}, "3"),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_each_spelling_of_a_format_is_enforced(qwen, api, field, valid):
    assert ask(qwen, api, valid, **field).text == valid
    assert "grammar forbids" in post(qwen, api, sim_output="axb", **field).text


def token_of(server, text):
    (token,) = httpx.post(f"{server.url}/tokenize", json={"prompt": text, "add_special_tokens": False}).json()["tokens"]
    return token


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("field", "text", "cause"),
    [("stop_token_ids", "a", "stop tokens"), ("allowed_token_ids", "b", "allowed_token_ids")],
)
def test_a_grammar_that_no_token_may_begin_is_refused_before_the_headers(qwen, field, text, cause, stream):
    refusal = post(qwen, "completions", regex="ab", stream=stream, **{field: [token_of(qwen, text)]})
    assert refusal.status_code == 400 and cause in refusal.json()["error"]["message"]


@pytest.mark.parametrize(
    ("field", "text", "cause"),
    [("stop_token_ids", "b", "stop tokens"), ("allowed_token_ids", "a", "allowed_token_ids")],
)
def test_a_grammars_later_dead_end_is_the_requests_fault_too(qwen, field, text, cause):
    refusal = post(qwen, "completions", regex="ab", **{field: [token_of(qwen, text)]})
    assert refusal.status_code == 400 and cause in refusal.json()["error"]["message"]


def test_a_grammar_that_may_be_empty_needs_no_first_token(qwen):
    assert ask(qwen, "completions", regex="a*", allowed_token_ids=[token_of(qwen, "b")]).text == ""


def test_two_formats_are_refused(qwen):
    assert "only one of guided_json and regex" in post(qwen, "chat", guided_json=NUMBER, regex="a").text


@every_api
def test_minus_one_is_no_limit(qwen, api):
    assert ask(qwen, api, "x" * 40, **{LIMIT[api]: -1}).text == "x" * 40


def test_a_limit_over_the_context_is_refused_or_clamped(serve, qwen):
    clamping = serve("qwen3", QWEN, clamp_max_tokens=True, max_model_len=64)
    for api in ROUTES:
        limit = {LIMIT[api]: 10**6}
        response = post(qwen, api, sim_output="Fine.", **limit)
        assert response.status_code == 200 if api == "messages" else "context_length_exceeded" in response.text
        reply = ask(clamping, api, "x" * 99, **limit)
        assert reply.prompt_tokens + reply.tokens == 64
    assert ask(qwen, "completions", None, max_completion_tokens=5).tokens == 5


@pytest.mark.parametrize("api", ["chat", "completions"])
def test_every_chunk_can_carry_the_usage_so_far(qwen, api):
    options = {"include_usage": True, "continuous_usage_stats": True}
    chunks = events(
        post(qwen, api, sim_output="<think>a</think>four", max_tokens=99, stream=True, stream_options=options)
    )
    counts = [chunk["usage"]["completion_tokens"] for chunk in chunks]
    assert counts == sorted(counts) and len(set(counts)) > 3 and counts[-1] == 8
    assert chunks[-2]["usage"] == chunks[-1]["usage"]


def test_add_special_tokens_is_on_for_a_raw_prompt_and_off_for_a_chat(serve, tmp_path, monkeypatch):
    saved = json.loads((serve("qwen3", QWEN).launch.tokenizer_folder / "tokenizer.json").read_text())
    bos = next(token["id"] for token in saved["added_tokens"] if token["content"] == "<s>")
    single = [{"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
    saved["post_processor"] = {"type": "TemplateProcessing", "single": single, "pair": single}
    saved["post_processor"]["special_tokens"] = {"<s>": {"id": "<s>", "ids": [bos], "tokens": ["<s>"]}}
    server = serve("qwen3", QWEN, files={"tokenizer.json": saved})
    prompts = prompts_of(server, monkeypatch)
    for api in ROUTES:
        for given in (None, False, True):
            ask(server, api, "x", add_special_tokens=given)
            assert prompts[-1].startswith("<s>") == (api == "completions" if given is None else given)


@every_api
def test_a_stop_string_can_be_kept(qwen, api):
    stop = {"stop_sequences" if api == "messages" else "stop": ["two"]}
    assert ask(qwen, api, "one two three", include_stop_str_in_output=True, **stop).text == "one two"


def test_aliases_name_the_one_model(serve):
    server = serve("qwen3", QWEN, served_model_name="local", model_aliases="Sonnet, gpt-5, claude-*")
    assert [ask(server, api, "x", model="Sonnet").whole["model"] for api in ROUTES] == ["local"] * 4
    assert [it["id"] for it in httpx.get(f"{server.url}/v1/models").json()["data"]] == ["local", "Sonnet", "gpt-5"]
    assert ask(server, "chat", "x", model="claude-opus").text == "x"
    assert post(server, "chat", model="other").status_code == 404
    anything = serve("qwen3", QWEN, served_model_name="local", model_aliases="*")
    assert ask(anything, "chat", "x", model="other").text == "x"
    assert [it["id"] for it in httpx.get(f"{anything.url}/v1/models").json()["data"]] == ["local"]
