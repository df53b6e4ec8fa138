"""What a grammar cannot hold is checked on the finished reply, over real HTTP."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import date
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Literal

import httpx
import pytest
from pydantic import BaseModel, Field

from kvrelay.frontend.chat_request import ChatRequest, Options, OutputFormat
from kvrelay.frontend.grammar import reply_check
from kvrelay.frontend.parsing.reasoning import ReasoningState
from kvrelay.frontend.parsing.tools import Tool
from kvrelay.frontend.preprocessing.enforcement import for_chat, for_text
from tests.frontend.families.tool_examples import FORMATS, INTEGER, STRING, object_of
from tests.frontend.families.written_calls import written
from tests.support.checkpoints import HI, QWEN, TIDE, Preprocessed, make_checkpoint
from tests.support.clients import wait_for
from tests.support.threads import sim_cluster
from tests.support.tool_grammars import APPLY_PATCH, PATCH

SET = {"type": "array", "items": INTEGER, "uniqueItems": True}
TAGS = object_of(tags=SET)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = make_checkpoint(tmp_path_factory.mktemp("qwen"), "qwen3", QWEN, ["<think>", "</think>", "<pad>"])
    with (
        sim_cluster(folder, prefill=0, tool_call_parser="qwen3_coder") as cluster,
        httpx.Client(base_url=cluster.url, timeout=60, verify=False) as http,
    ):
        yield http


def chat(server, output, **body):
    return server.post("/v1/chat/completions", json={"messages": HI, "sim_output": output} | body)


def as_schema(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "out", "schema": schema}}}


def strict(schema):
    return {"tools": [{"type": "function", "function": {"name": "f", "parameters": schema, "strict": True}}]}


def message(reply):
    assert reply.status_code == 200, reply.text
    return reply.json()["choices"][0]["message"]


def violation(reply):
    assert (reply.status_code, reply.json()["error"]["code"]) == (500, "invalid_output"), reply.text
    return reply.json()["error"]["message"]


class Yacht(BaseModel):
    kind: Literal["yacht"] = "yacht"
    masts: set[int] | None = None


class Tug(BaseModel):
    kind: Literal["tug"] = "tug"
    power: int


class Berth(BaseModel):
    boat: Annotated[Yacht | Tug, Field(discriminator="kind")]
    price: Decimal = Decimal(0)
    log: Path = Path()
    since: date | None = None
    size: tuple[int, str] = (0, "")
    stock: dict[Literal["rope", "tar"], int] = {}


BERTH = {
    "boat": {"kind": "yacht", "masts": [1, 2]},
    "price": "12.50",
    "log": "logs/a.txt",
    "since": "2024-02-29",
    "size": [3, "m"],
    "stock": {"tar": 1},
}
ZOD_EMAIL = r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"
DRAFT_4 = {
    "$schema": "http://json-schema.org/draft-04/schema#",
    "id": "urn:example:pair",
    "items": [{"minimum": 0, "exclusiveMinimum": True, "multipleOf": 1e-12}, {"$ref": "#/items/0"}],
    "additionalItems": False,
    "uniqueItems": True,
}
LINKED = {
    "$ref": "#link",
    "$defs": {"a": {"$anchor": "link", "properties": {"next": {"$ref": "#link", "required": ["n"]}, "n": INTEGER}}},
}


@pytest.mark.parametrize(
    ("schema", "valid", "invalid", "fault"),
    [
        (TAGS, {"tags": [1, 2]}, {"tags": [1, 1]}, "'uniqueItems' at /tags"),
        (
            Berth.model_json_schema(),
            BERTH,
            {"boat": {"kind": "yacht", "masts": [1, 1]}},
            "'uniqueItems' at /boat/masts",
        ),
        (Berth.model_json_schema(), BERTH, BERTH | {"since": "2023-02-29"}, "'format' at /since"),
        (Berth.model_json_schema(), BERTH, {"boat": {"power": 1}}, "'oneOf' at /boat"),
        (STRING | {"format": "email", "pattern": ZOD_EMAIL}, "a.b@c.org", "a" * 65 + "@c.org", "'format'"),
        (STRING | {"pattern": r"^(?![.]*$)[\w-.]{,9}\Z"}, "1-.5", "..", "'pattern' at the top"),
        (STRING | {"pattern": r"^(.)\1$"}, "aa", "ab", "'pattern'"),
        (STRING | {"format": "uri-reference"}, "a/b", "a b", "'format'"),
        (STRING | {"format": "time"}, "03:04:05", "03:04:60Z", "'format'"),
        ({"not": {"const": 1}}, 2, 1, "'not'"),
        ({"if": {"required": ["a"]}, "then": {"required": ["b"]}}, {"b": 1}, {"a": 1}, "/then/required"),
        ({"contains": {"const": 1}}, [2, 1], [2], "'contains'"),
        ({"propertyNames": {"maxLength": 1}}, {"a": 1}, {"ab": 1}, "/propertyNames/maxLength"),
        ({"dependencies": {"a": ["b"]}}, {"a": 1, "b": 1}, {"a": 1}, "'dependencies'"),
        (object_of([], a={}, b={}, c={}) | {"minProperties": 2}, {"a": 1, "c": 1}, {"b": 1}, "'minProperties'"),
        ({"patternProperties": {"^a": INTEGER, "b$": {"minimum": 2}}}, {"ab": 2}, {"ab": 1}, "'minimum' at /ab"),
        ({"allOf": [object_of(a={})], "unevaluatedProperties": False}, {"a": 1}, {"a": 1, "b": 1}, "'unevaluatedP"),
        ({"type": "integer", "maximum": 2**64 - 1}, 2**64 - 1, 2**64, "'maximum'"),
        ({"enum": [1234567890123456789]}, 1234567890123456789, 1234567890123456768, "'enum'"),
        ({"const": {"id": [10**25 + 1]}}, {"id": [10**25 + 1]}, {"id": [10**25]}, "'const'"),
        ({"type": "number", "maximum": 1 / 3}, 1 / 3, 0.333333333333334, "'maximum'"),
        (DRAFT_4, [1, 2], [1, 1], "'uniqueItems'"),
        (LINKED, {"next": {"n": 1}}, {"next": {}}, "'required' at /next"),
    ],
)
def test_a_valid_reply_comes_back_and_an_invalid_one_names_the_keyword(server, schema, valid, invalid, fault):
    assert message(chat(server, json.dumps(valid), **as_schema(schema)))["content"] == json.dumps(valid)
    assert fault in violation(chat(server, json.dumps(invalid), **as_schema(schema)))


@pytest.mark.parametrize(
    ("keywords", "valid", "invalid"),
    [
        ({"format": "time"}, ["03:04:05.000006", "03:04:05+01:00"], ["03:04", "24:00:00"]),
        ({"format": "duration"}, ["PT1.5S", "-P1D", "PT1H5S", "P1Y35D", "P2W", "P1Y2M3DT4H5M6S"], ["P", "P1DT", "P1S"]),
        ({"format": "date-time", "pattern": "Z$"}, ["2024-01-02T03:04:05Z"], ["2024-01-02T03:04:05", "Z"]),
        ({"format": "time", "pattern": r"^\d\d:\d\d(?::\d\d)?$"}, ["03:04", "03:04:05"], ["03:04:05Z"]),
        ({"format": "date-time", "pattern": r"^[\d-]+T[\d:]+Z?$"}, ["2024-01-02T03:04:05"], ["2024-01-02"]),
        ({"pattern": r"^[\.-\w]+$"}, ["a-1.b"], ["a/b"]),
        ({"pattern": r"^\w+$"}, ["Jose_1"], ["José"]),
        ({"pattern": r"^[\p{L}\d_]+$"}, ["José"], ["a b"]),
    ],
)
def test_strings_are_taken_as_pydantic_and_zod_write_them(server, keywords, valid, invalid):
    schema = object_of(v=STRING | keywords)
    for text in valid + invalid:
        as_json = chat(server, json.dumps({"v": text}, ensure_ascii=False), **as_schema(schema))
        as_call = chat(server, written("qwen3_coder", {"v": text}), **strict(schema))
        assert as_json.status_code == as_call.status_code == (200 if text in valid else 500), text


def test_a_key_spelt_with_an_escape_does_not_pass_for_another(server):
    assert "'type' at /a" in violation(chat(server, r'{"a": 1, "\u0061": "x"}', **as_schema(object_of(a=INTEGER))))


def test_the_grammar_still_steers_by_what_it_can_hold(server):
    schemas = [(STRING | {"pattern": "^(?!0)[0-9]+$"}, "x"), (Berth.model_json_schema(), BERTH | {"stock": {"oil": 1}})]
    for schema, wrong in schemas:
        assert "The grammar forbids" in chat(server, json.dumps(wrong), **as_schema(schema)).text


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("chat/completions", {"messages": HI} | as_schema(TAGS)),
        ("completions", {"prompt": "a", "max_tokens": 50} | as_schema(TAGS)),
        ("responses", {"input": "a", "text": {"format": {"type": "json_schema", "name": "out", "schema": TAGS}}}),
        (
            "messages",
            {"messages": HI, "max_tokens": 50, "output_config": {"format": {"type": "json_schema", "schema": TAGS}}},
        ),
    ],
)
def test_every_api_reports_a_violation_in_place_of_its_ending(server, path, body, stream):
    endings = ['"finish_reason":"stop"', '"response.completed"', '"end_turn"', '"status":"completed"']
    for tags, is_valid in (([1, 2], True), ([1, 1], False)):
        reply = server.post(f"/v1/{path}", json=body | {"stream": stream, "sim_output": json.dumps({"tags": tags})})
        assert ("uniqueItems' at" not in reply.text) == any(ending in reply.text for ending in endings) == is_valid


def test_a_reply_that_a_limit_cuts_short_is_not_checked(server):
    reply = chat(server, '{"tags": [1, 1]}', max_tokens=15, **as_schema(TAGS))
    assert reply.json()["choices"][0]["finish_reason"] == "length"


def test_reasoning_that_stays_in_the_content_is_not_checked(server):
    body = as_schema(TAGS) | {"separate_reasoning": False}
    assert message(chat(server, '<think>Hm.</think>\n\n{"tags": [1]}', **body))["content"].startswith("<think>")
    assert "uniqueItems" in violation(chat(server, '<think>Hm.</think>\n\n{"tags": [1, 1]}', **body))


def test_a_requests_stop_token_does_not_end_an_invalid_reply_normally(server):
    closer = server.post("/tokenize", json={"prompt": "}"}).json()["tokens"][-1]
    reply = chat(server, "{}", stop_token_ids=[closer], **as_schema({"type": "object", "additionalProperties": False}))
    assert reply.status_code == 500


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_a_strict_call_is_checked(server, choice):
    body = strict(TAGS) | {"tool_choice": choice}
    assert message(chat(server, written("qwen3_coder", {"tags": [1, 2]}), **body))["tool_calls"]
    assert "call to 'f' violates 'uniqueItems' at /tags" in violation(
        chat(server, written("qwen3_coder", {"tags": [1, 1]}), **body)
    )


def test_special_tokens_that_the_client_never_sees_do_not_make_a_call_valid(server):
    body = strict(object_of(a=STRING | {"minLength": 3})) | {"ignore_eos": True}
    assert "'minLength'" in violation(chat(server, written("qwen3_coder", {"a": "<pad>"}), **body))


def test_reasoning_may_draft_any_call_and_one_that_counts_is_checked(server):
    good, bad = (written("qwen3_coder", {"tags": tags}) for tags in ([1], "x"))
    for choice in ("auto", "required"):
        reply = message(chat(server, f"<think>Say {bad}?</think>\n\n{good}", tool_choice=choice, **strict(TAGS)))
        assert (reply["reasoning_content"], len(reply["tool_calls"])) == (f"Say {bad}?", 1)
    assert message(chat(server, f"<think>So:\n{good}", **strict(TAGS)))["tool_calls"]
    assert "'type' at /tags" in violation(chat(server, f"<think>So:\n{bad}", **strict(TAGS)))
    assert len(message(chat(server, f"First {good}\n\nthen {good} and done.", **strict(TAGS)))["tool_calls"]) == 2


def test_a_custom_tools_grammar_is_enforced(server):
    def respond(output, definition=APPLY_PATCH):
        tool = {
            "type": "custom",
            "name": "f",
            "format": {"type": "grammar", "syntax": "lark", "definition": definition},
        }
        return server.post("/v1/responses", json={"input": "Hi", "tools": [tool], "sim_output": output})

    good, bad = (written("qwen3_coder", {"input": text}) for text in (PATCH, "diff"))
    assert respond(f"I will.\n{good}").json()["output"][-1]["input"] == PATCH
    assert "The grammar forbids" in respond(bad).text
    assert "'grammar' in line 1" in violation(respond(f"<think>{bad}"))
    assert respond("Hi", "start: missing").status_code == 400
    for terminal in ("(?!x)[a-z]+", "[a-z]+(?<!b)"):
        reply = respond(written("qwen3_coder", {"input": "xb"}), f"start: /{terminal}/")
        assert reply.status_code == 400 and "look-around" in reply.text, reply.text


def test_free_text_may_call_only_the_allowed_tools(server):
    tools = [TIDE, {"type": "function", "function": {"name": "f"}}]
    for name, status in (("f", 200), ("get_tide", 500)):
        allowed = {"mode": "auto", "tools": [{"type": "function", "function": {"name": name}}]}
        choice = {"type": "allowed_tools", "allowed_tools": allowed}
        assert chat(server, written("qwen3_coder", {}), tools=tools, tool_choice=choice).status_code == status


@pytest.mark.parametrize(
    ("output_format", "answer"),
    [
        ({"choice": ["salt", "fresh"]}, "salt"),
        ({"regex": "(?s:.){4,5000}"}, "salt"),
        ({"grammar": 'start: "sa" "lt"'}, "salt"),
        ({"grammar": 'root ::= "\\n" "salt"'}, "\nsalt"),
        ({"regex": r"\nsalt"}, "\nsalt"),
    ],
)
def test_the_blank_line_after_reasoning_is_allowed_and_is_not_content(server, output_format, answer):
    for gap in ("\n\n", "\n", ""):
        reply = chat(server, f"<think>\nSea.\n</think>{gap}{answer}", structured_outputs=output_format)
        if answer.startswith("\n") and gap != "\n\n":  # The splitter would take the content's own newline.
            assert reply.status_code == 500
        else:
            assert message(reply)["content"] == answer


@pytest.mark.parametrize("keyword", ["$ref", "$dynamicRef"])
def test_no_reference_is_fetched(server, tmp_path, keyword):
    (tmp_path / "other.json").write_text("{}")
    for address in ((tmp_path / "other.json").as_uri(), str(server.base_url.join("/health"))):
        schema = {"not": {keyword: address}}
        for body in (as_schema(schema), strict(schema)):
            reply = chat(server, "{}", **body)
            assert reply.status_code == 400 and "none is fetched" in reply.text


def test_a_check_that_takes_too_long_fails_its_request_and_holds_up_no_other(server, monkeypatch):
    slow = {"items": {"not": {"anyOf": [{"pattern": rf"^(a|(?=a)a)+\1{n}$"} for n in "cdefghij" * 25]}}}
    helpers, tried, release = reply_check._JUDGES._processes, [], threading.Event()
    ask = helpers._ask

    def ask_and_hold(pickled, **options):
        """A slow check keeps its place in the pool until the test has seen what passes it."""
        if b"a" * 16 not in pickled:
            return ask(pickled, **options)
        tried.append(pickled)
        answer = ask(pickled, **options)
        release.wait(60)
        return answer

    def slow_chat():
        with httpx.Client(base_url=server.base_url, timeout=120, verify=False) as http:
            return chat(http, json.dumps(["a" * 16] * 16), **as_schema(slow))

    monkeypatch.setattr(helpers, "_ask", ask_and_hold)
    with ThreadPoolExecutor(3) as threads:
        try:
            first = threads.submit(slow_chat)
            wait_for(lambda: tried, 60)
            for _ in range(4):
                assert message(chat(server, '{"tags": [1]}', **as_schema(TAGS)))
            assert not first.done()
            release.set()
            assert "too long to check" in violation(first.result())

            # Of the next ones with that schema, one is tried and the others fail at once.
            release.clear()
            later = [threads.submit(slow_chat) for _ in range(3)]
            wait_for(lambda: sum(it.done() for it in later) == 2, 60)
        finally:
            release.set()
    assert all("too long to check" in violation(it.result()) for it in later) and len(tried) == 2


def test_what_the_grammar_holds_exactly_costs_no_check(tmp_path):
    family = Preprocessed(make_checkpoint(tmp_path, "qwen3", QWEN)).family
    schema, state = TIDE["function"]["parameters"], ReasoningState(on=True, inside=False)
    outputs = [OutputFormat("json_schema", schema), OutputFormat("json_object"), OutputFormat("regex", source="a")]
    for output in outputs:
        request = ChatRequest(HI, Options(output_format=output))
        assert for_text(output).check is for_chat(family, request, [], None, state).check is None
    forced, tools = ChatRequest(HI, tool_choice="required"), [Tool("f", schema, strict=True)]
    assert for_chat(family, forced, tools, FORMATS["hermes"], state).check is None
    assert for_chat(family, forced, tools, FORMATS["qwen3_coder"], state).check
