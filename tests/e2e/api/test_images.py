"""Images in each API, over real HTTP and through the official SDKs, on the simulated engine."""

import base64
import json
import logging
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import count

import anthropic
import httpx
import openai
import pytest

from kvrelay.frontend.monitoring.requests.logged_body import logged_text
from kvrelay.frontend.preprocessing.images import checks
from kvrelay.router.dispatch import Dispatcher
from tests.support.apis import CHATS, ask, post
from tests.support.checkpoints import HI
from tests.support.image_prompts import save_without_weights
from tests.support.pictures import claiming_size, data_url, image_host
from tests.support.threads import sim_cluster
from tests.support.vision_models import picture

every_chat = pytest.mark.parametrize("api", CHATS)
A, B = picture(64, 48), picture(64, 48, seed=1)
TOKENS = 48 + 2  # With the two around them.
MAX_BYTES = 200_000
ANSWER = {"role": "assistant", "content": "Noise."}
_seeds = count(100)


@pytest.fixture(scope="module")
def host():
    with image_host({"/a.png": A, "/b.png": B, "/page": b"<html>"}) as server:
        yield server


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_without_weights(tmp_path_factory.mktemp("seeing"), "qwen3-vl")


@pytest.fixture(scope="module")
def server(folder, host):
    flags = {"limit_mm_per_prompt": {"image": 4}, "max_image_pixels": 10**6, "max_request_bytes": MAX_BYTES}
    with sim_cluster(folder, allowed_media_domains=host.domain, enable_log_requests=True, **flags) as cluster:
        yield cluster


@pytest.fixture
def sent(monkeypatch):
    """The files of each request that goes to a worker."""
    files, submit = [], Dispatcher.submit

    def recording(dispatcher, request, *rest):
        files.append([image.data for image in request.images])
        return submit(dispatcher, request, *rest)

    monkeypatch.setattr(Dispatcher, "submit", recording)
    return files


def b64(file):
    return base64.b64encode(file).decode()


def image(api, source):
    """`source` is a file or a URL."""
    url = source if isinstance(source, str) else data_url(source)
    if api == "messages":
        inline = isinstance(source, bytes) and {"type": "base64", "media_type": "image/png", "data": b64(source)}
        return {"type": "image", "source": inline or {"type": "url", "url": url}}
    return (
        {"type": "input_image", "image_url": url}
        if api == "responses"
        else {"type": "image_url", "image_url": {"url": url}}
    )


def user(api, *sources):
    text = {"type": "input_text" if api == "responses" else "text", "text": "See."}
    return {"role": "user", "content": [text, *(it if isinstance(it, dict) else image(api, it) for it in sources)]}


def history(api, *turns):
    return {"input" if api == "responses" else "messages": list(turns)}


def result(api, source=None, content=None):
    """A call, and a result that has an image, or that content."""
    parts = content or user(api, source)["content"]
    if api == "responses":
        call = {"type": "function_call", "call_id": "1", "name": "f", "arguments": "{}"}
        return [call, {"type": "function_call_output", "call_id": "1", "output": parts}]
    if api == "messages":
        use = {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "f", "input": {}}]}
        return [use, {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": parts}]}]
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    return [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "tool_call_id": "1", "content": parts}]


def test_each_sdk_sends_and_counts_the_same_prompt(server, sent):
    gpt = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)
    claude = anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0).messages
    chat, responses, messages = (history(api, user(api, A, B)) | {"model": ""} for api in CHATS)
    usage = claude.create(**messages, max_tokens=2).usage
    counts = [
        usage.input_tokens + usage.cache_read_input_tokens,
        claude.count_tokens(**messages).input_tokens,
        gpt.chat.completions.create(**chat, max_tokens=2).usage.prompt_tokens,
        httpx.post(f"{server.url}/tokenize", json=chat).json()["count"],
        gpt.responses.create(**responses, max_output_tokens=2).usage.input_tokens,
        gpt.responses.input_tokens.count(**responses).input_tokens,
    ]
    assert counts == [ask(server, "chat", "x", messages=[user("chat")]).prompt_tokens + 2 * TOKENS] * 6
    assert sent == [[A, B]] * 3 + [[]]


@every_chat
def test_a_tools_result_may_have_one(server, sent, api):
    reply = ask(server, api, "x", **history(api, user(api, A), *result(api, B)))
    assert (sent, reply.ignored) == ([[A, B]], [""])


@every_chat
def test_a_results_image_is_shown_in_any_shape_and_a_tools_own_record_stays_json(server, sent, api):
    def tokens(content):
        return ask(server, api, "x", **history(api, *HI, *result(api, content=content))).prompt_tokens

    part, text = image(api, B), {"type": "text", "text": "shot"}
    mcp = {"type": "image", "data": b64(B), "mimeType": "image/png"}
    assert tokens(part) == tokens([{"image_url": {"url": data_url(B)}}]) == tokens({"content": [mcp]}) == tokens([part])
    assert tokens(["shot", part]) == tokens([{"text": "shot"}, part]) == tokens([text, part])
    assert tokens({"content": [mcp], "isError": True}) == tokens([part, text | {"text": '{"isError": true}'}])
    assert sent == [[B]] * 9
    record = [{"type": "image", "name": "nginx"}, {"image": "nginx"}, {"image_url": "shop/1.png"}, {"content": [1]}]
    assert tokens(record) == tokens(json.dumps(record))


@pytest.mark.parametrize(
    ("api", "turn"),
    [
        ("chat", user("chat", {"type": "image_url", "image_url": b64(A)})),
        ("chat", user("chat", data_url(A, "image/jpeg").rstrip("="))),
        ("chat", user("chat", " DATA:;base64," + base64.encodebytes(A).decode())),
        ("chat", user("chat", "data:image/png;base64," + base64.urlsafe_b64encode(A).decode())),
        ("chat", user("chat", data_url(A).replace("+", "%2B").replace("=", "%3d"))),
        ("chat", user("chat", {"type": "image", "data": b64(A), "mimeType": "image/png"})),
        ("chat", user("chat", image("messages", A))),
        ("chat", user("chat", {"type": "file", "file": {"filename": "a.png", "file_data": data_url(A)}})),
        ("responses", user("responses", {"type": "input_file", "filename": "a.png", "file_data": data_url(A)})),
        ("chat", {"role": "user", "content": "See.", "images": [b64(A)]}),
        (
            "responses",
            {"type": "computer_call_output", "output": {"type": "computer_screenshot", "image_url": data_url(A)}},
        ),
        ("messages", user("messages", {"type": "image", "source": {"type": "base64", "data": data_url(A)}})),
        (
            "messages",
            user("messages", {"type": "document", "source": {"type": "content", "content": [image("messages", A)]}}),
        ),
    ],
    ids=range(13),
)
def test_an_image_is_taken_as_clients_write_it(server, sent, api, turn):
    assert ask(server, api, "x", **history(api, turn)).ignored == [""] and sent == [[A]]


def test_detail_is_named_as_ignored(server):
    def ignored(detail):
        part = image("responses", A) | {"detail": detail}
        return ask(server, "responses", "x", input=[user("responses", part)]).ignored

    assert (ignored("auto"), ignored("low")) == ([""], ["input[].content[].detail"])


@every_chat
@pytest.mark.parametrize(
    ("source", "words"),
    [
        (A[:-200], "damaged or cut short"),
        (claiming_size("PNG", 2000, 2000), "2000x2000 pixels"),
        (picture(402, 2), "200 times"),
        ("data:image/png;base64,@@@@", "not base64"),
        ("photo.png", "neither base64"),
        ("file:///photo.png", "No file on the server is read"),
        ("{url}/missing", "HTTP 404"),
        ("{url}/page", "Send JPEG"),
        ("http://localhost:{port}/a.png", "--allowed-media-domains"),
        ({"type": "image", "source": {"type": "file", "file_id": "f"}}, "file_id is not supported"),
        ({"type": "image"}, "no URL and no data"),
    ],
    ids=range(11),
)
def test_a_fault_is_refused_by_name_in_a_new_message_and_a_note_elsewhere(server, host, sent, api, source, words):
    source = source.format(url=host.url, port=host.server_port) if isinstance(source, str) else source
    refusal = post(server, api, **history(api, *HI, ANSWER, user(api, A, source)))
    error, param = refusal.json()["error"], f"{'input' if api == 'responses' else 'messages'}[2].content[2]"
    assert refusal.status_code == 400 and error["message"].startswith(f"{param}: ") and words in error["message"]
    assert error.get("param", param) == param and len(refusal.content) < 500
    turns = user(api, source), user(api, A), *result(api, source), user(api, source)
    reply = ask(server, api, "x", **history(api, *turns))
    assert sent == [[A]] and len(reply.ignored) == 1 and "image" in reply.ignored[0]


def test_two_pictures_of_one_size_share_no_cache_and_the_same_one_does(server):
    first, second = (user("chat", picture(64, 48, next(_seeds))) for _ in range(2))
    cached = [ask(server, "chat", "x", messages=[it]).cached for it in (first, second, first)]
    assert max(cached[:2]) < 16 and cached[2] >= TOKENS


def test_a_picture_is_decoded_once_for_each_salt_and_never_on_the_event_loop(server, monkeypatch):
    calls = []

    def recording(original, *arguments):
        calls.append((original.__name__, threading.current_thread().name.partition("_")[0]))
        return original(*arguments)

    for function in (checks.read_image, checks.image_size):
        monkeypatch.setattr(checks, function.__name__, partial(recording, function))
    tiny = user("chat", picture(4, 4, next(_seeds)))
    ask(server, "chat", "x", messages=[tiny])
    ask(server, "chat", "x", messages=[tiny, ANSWER, *HI])
    assert calls == [("image_size", "preprocess-small"), ("read_image", "image")]
    ask(server, "chat", "x", messages=[tiny], cache_salt="other")
    assert len(calls) == 4
    late = user("chat", picture(4, 4, next(_seeds)), claiming_size("JPEG", 3000, 3000))
    assert post(server, "chat", messages=[late]).status_code == 400 and calls[4:] == [calls[0]] * 2


def test_urls_are_fetched_together_and_a_slow_host_delays_nobody(server, host, sent):
    arrived, release = threading.Semaphore(0), threading.Event()

    def slow(handler):
        arrived.release()
        release.wait(30)
        handler.send(200, {}, A)

    host.routes["/slow"] = slow
    with ThreadPoolExecutor(6) as threads:
        body = {"messages": [user("chat", *[f"{host.url}/slow"] * 2, f"{host.url}/b.png")]}
        waiting = [threads.submit(ask, server, "chat", "x", **body) for _ in range(6)]
        try:
            assert all(arrived.acquire(timeout=8) for _ in range(12))
            ask(server, "chat", "x", messages=[user("chat", B)])
            started = time.monotonic()
            failing = post(server, "chat", messages=[user("chat", f"{host.url}/slow", f"{host.url}/missing")])
            assert failing.status_code == 400 and time.monotonic() - started < 5
            for broken in picture(64, 48, next(_seeds))[:-200], f"{host.url}/page":
                failing = post(server, "chat", messages=[user("chat", f"{host.url}/slow"), user("chat", broken)])
                assert failing.status_code == 400 and time.monotonic() - started < 5
            assert server.frontends[0].replica.app.budget.held > 18 * 2**16
        finally:
            release.set()
    assert [it.result().ignored for it in waiting] == [[""]] * 6 and sent == [[B]] + [[A, A, B]] * 6


def test_the_oldest_urls_give_way_to_the_bound_on_bytes(server, host, sent):
    host.routes["/large"] = large = picture(200, 200)
    assert len(large) < MAX_BYTES < 2 * len(large)
    url = f"{host.url}/large"
    reply = ask(server, "chat", "x", messages=[user("chat", url), ANSWER, user("chat", A, url)])
    assert sent == [[A, large]] and reply.ignored == ["messages[].content[].image_url"]
    error = post(server, "chat", messages=[user("chat", url, url)]).json()["error"]
    assert error["param"] == "messages[0].content[1]" and "200,000 bytes in all" in error["message"]


def test_by_default_no_url_is_fetched_and_a_model_that_cannot_see_says_why(folder, host):
    seen, asked = len(host.requests), user("chat", f"{host.url}/a.png")
    with sim_cluster(folder, prefill=0) as cluster:
        assert f"--allowed-media-domains {host.domain}" in post(cluster, "chat", messages=[asked]).text
        assert ask(cluster, "chat", "x", messages=[asked, *HI]).ignored == ["messages[].content[].image_url"]
        limits = cluster.membership.versions[0].limits
        limits.takes_images, limits.image_obstacle = False, "It has no tower."
        cluster.publish()
        message = post(cluster, "chat", messages=[user("chat", A)]).json()["error"]["message"]
        assert message.endswith(" does not support image input. It has no tower.")
        assert message in post(cluster, "messages", messages=[user("messages", A), ANSWER]).text
    assert len(host.requests) == seen


def test_the_log_shows_the_text_around_an_image_and_not_its_base64(server, caplog):
    with caplog.at_level(logging.INFO):
        ask(
            server,
            "messages",
            "x",
            messages=[user("messages", picture(100, 100)), {"role": "user", "content": "After."}],
        )
    [line] = [it for it in caplog.messages if "POST /v1/messages" in it and "See." in it]
    assert "After." in line and len(line) < 600
    assert logged_text(b'{"data": "' + b"A" * 10**6) == '{"data": "' + "A" * (2**14 - 10)
