"""Bodies as people really save them work. Bad ones get a 400 that names the cause."""

import gzip
import json
import tracemalloc

import httpx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvrelay.core import json_input
from kvrelay.core.errors import InvalidRequestError
from kvrelay.core.json_input import MAX_VALUES, load_object
from kvrelay.core.tokenizer import TooManyTokensError
from kvrelay.frontend.api.openai.chat import ChatBody
from tests.support.checkpoints import HI, QWEN, TIDE, make_checkpoint
from tests.support.clients import wait_until_idle
from tests.support.threads import sim_cluster

CHAT, TEXT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"
WORDS = "Marée 潮 прилив 🌊\0\r\n"
LONG = [{"role": "user", "content": "x" * 5000}]


@pytest.fixture(scope="module")
def http(tmp_path_factory):
    folder = make_checkpoint(tmp_path_factory.mktemp("bad"), "qwen3", QWEN)
    with sim_cluster(folder, kv_blocks=256) as server, httpx.Client(base_url=server.url, timeout=60) as session:
        yield session
        wait_until_idle(server)


def nested(depth):
    schema = {"type": "string"}
    for _ in range(depth):
        schema = {"type": "array", "items": schema}
    return {"type": "object", "properties": {"a": schema}}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_a_body_saved_on_windows_reads_the_same(http, encoding):
    text = json.dumps({"prompt": "a", "sim_output": WORDS, "max_tokens": 99}, ensure_ascii=False, indent=1)
    response = http.post(TEXT, content=(text + "\n").replace("\n", "\r\n").encode(encoding))
    assert response.json()["choices"][0]["text"] == WORDS


def test_a_whole_number_may_have_a_point(http):
    assert http.post(TEXT, content=b'{"prompt": "a", "max_tokens": 3.0}').json()["usage"]["completion_tokens"] == 3
    assert http.post(TEXT, content=b'{"prompt": "a", "max_tokens": 3.5}').json()["error"]["param"] == "max_tokens"


def test_the_last_of_a_repeated_key_counts(http):
    assert http.post("/tokenize", content=b'{"prompt": "a", "prompt": "abc"}').json()["count"] == 3


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "empty"),
        (b"[]", "must be a JSON object"),
        (b'{"prompt": "a",}', "trailing comma at line 1 column 16"),
        ('{"prompt": "Marée"}'.encode("cp1252"), "not UTF-8"),
        ('{"prompt": "a"}'.encode("utf-16")[:-1], "utf-16"),
        (rb'{"prompt": "\ud83c"}', "surrogate"),
        (rb'{"prompt": "\udf0a a"}', "surrogate"),
        (b'{"prompt": "a\0"}', "control character"),
        (b'{"prompt": "a", "temperature": NaN}', "no NaN"),
        (b'{"prompt": "a", "temperature": 1e999}', "temperature"),
        (b'{"prompt": "a", "max_tokens": %s}' % (b"9" * 1000), "max_tokens"),
        (b'{"prompt": "a", "max_tokens": %s}' % (b"9" * 4300), "digits"),
        (b'{"prompt": ' + b"[" * 100_000, "nested more than 200"),
        (json.dumps({"prompt": "a"} | {f"k{i}": 1 for i in range(300)}).encode(), "more than 256 fields"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_body_that_cannot_be_read_is_refused_with_the_cause(http, content, words):
    response = http.post(TEXT, content=content)
    assert response.status_code == 400 and words in response.json()["error"]["message"]


def test_a_compressed_body_is_refused_by_name(http):
    response = http.post(TEXT, content=gzip.compress(b'{"prompt": "a"}'), headers={"content-encoding": "gzip"})
    assert response.status_code == 415 and "Content-Encoding 'gzip'" in response.text


@pytest.mark.parametrize(
    ("path", "body", "field"),
    [
        (TEXT, {"prompt": ""}, "prompt"),
        (TEXT, {"prompt": [[1], []]}, "prompt"),
        (TEXT, {"prompt": [2**70]}, "prompt"),
        (TEXT, {"prompt": [-1]}, "prompt"),
        (TEXT, {"prompt": [1] * 5000}, "prompt"),  # The model has room for it, and no pool has.
        (TEXT, {"prompt": ["a"] * 129}, "prompt"),
        (TEXT, {"prompt": "a", "n": 129}, "n"),
        (TEXT, {"prompt": "a", "seed": 2**64}, "seed"),
        (TEXT, {"prompt": "a", "temperature": "0.5"}, "temperature"),
        (TEXT, {"prompt": "a", "stop": ["a"] * 65}, "stop"),
        (TEXT, {"prompt": "a", "stop": "a" * 1025}, "stop"),
        (TEXT, {"prompt": "a", "stop_token_ids": [10**6]}, "stop_token_ids"),
        (TEXT, {"prompt": "a", "logit_bias": {"-1": 1}}, "logit_bias"),
        (TEXT, {"prompt": "a", "logit_bias": {"9" * 4000: 1}}, "logit_bias"),
        (CHAT, {"messages": HI, "max_tokens": 0}, "max_tokens"),
        (CHAT, {"messages": HI, "max_completion_tokens": 0}, "max_completion_tokens"),
        (CHAT, {"messages": LONG}, "messages"),
        (CHAT, {"messages": HI, "tools": [TIDE] * 1025}, "tools"),
        (CHAT, {"messages": HI, "structured_outputs": {"json": {"const": "a" * 2**21}}}, "structured_outputs"),
        (CHAT, {"messages": HI, "structured_outputs": {"json": nested(190)}}, "nested too deeply"),
        (RESPONSES, {"input": "a", "max_output_tokens": 0}, "max_output_tokens"),
        (RESPONSES, {"input": LONG}, "input"),
        (MESSAGES, {"messages": HI, "max_tokens": "1"}, "max_tokens"),
        (MESSAGES, {"messages": [], "max_tokens": 1}, "messages"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_field_is_named_whether_streaming_or_not(http, path, body, field):
    for stream in (False, True):
        response = http.post(path, json=body | {"stream": stream})
        error = response.json()["error"]
        assert response.status_code == 400 and field in f"{error.get('param')} {error['message']}"


@pytest.mark.parametrize(
    ("path", "body", "field"),
    [
        ("/tokenize", {}, "prompt"),
        ("/tokenize", {"prompt": "a", "messages": HI}, "prompt"),
        ("/tokenize", {"messages": HI, "add_special_tokens": "yes"}, "add_special_tokens"),
        ("/detokenize", {"tokens": [1, -1]}, "tokens[1]"),
        ("/detokenize", {"tokens": [2**40]}, "tokens"),
    ],
)
def test_the_token_routes_name_a_bad_field(http, path, body, field):
    response = http.post(path, json=body)
    assert (response.status_code, response.json()["error"]["param"]) == (400, field)


@pytest.mark.parametrize("item", [b"[],", b"0,", b'"",', b'{"a":0},'])
def test_32_mib_of_small_values_is_refused_in_little_memory(item):
    raw = b'{"prompt": [' + item * (2**25 // len(item) - 8) + b"0]}"
    tracemalloc.start()
    try:
        with pytest.raises(InvalidRequestError, match="has more than"):
            load_object(raw)
        assert tracemalloc.get_traced_memory()[1] < 2**23
    finally:
        tracemalloc.stop()


def test_json_inside_a_string_is_bounded_too(http):
    call = {"id": "a", "function": {"name": "f", "arguments": json.dumps({"a": [[]] * 2**19})}}
    response = http.post(CHAT, json={"messages": [*HI, {"role": "assistant", "tool_calls": [call]}]})
    assert response.status_code == 400 and "objects, arrays and strings" in response.text


def test_the_longest_prompt_of_ids_is_read():
    assert len(load_object(b'{"prompt": [' + b"7," * (MAX_VALUES - 1) + b"7]}")["prompt"]) == MAX_VALUES


@settings(max_examples=30)
@given(st.lists(st.text('\\"1', max_size=6), max_size=4), st.integers(1, 8))
def test_digits_in_strings_are_told_from_numbers_wherever_the_body_is_cut(texts, piece_bytes):
    texts = [*texts, "1" * 1001]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_input, "_PIECE_BYTES", piece_bytes)
        assert load_object(json.dumps({"a": texts}).encode()) == {"a": texts}
        with pytest.raises(InvalidRequestError, match="digits"):
            load_object(json.dumps({"a": [*texts, 10**1000]}).encode())


def test_validation_stops_at_the_first_bad_item():
    with pytest.raises(ValueError, match=r"^2 validation errors"):
        ChatBody.model_validate({"messages": HI, "stop_token_ids": ["a", "b"], "logit_bias": {"a": 1, "b": 1}})


def test_a_huge_text_is_given_up_after_its_first_pieces(tokenizer, monkeypatch):
    seen, encode = [], tokenizer._encode
    monkeypatch.setattr(tokenizer, "_encode", lambda text, special: seen.append(len(text)) or encode(text, special))
    with pytest.raises(TooManyTokensError):
        tokenizer.encode("tide " * 2**19, limit=50_000)
    assert sum(seen) < 2**19
    with pytest.raises(TooManyTokensError, match="characters"):
        tokenizer.encode(" " * 2**24)
