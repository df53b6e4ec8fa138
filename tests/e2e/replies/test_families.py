"""Families over real HTTP and real sockets, on the simulated engine, through the official SDK."""

import asyncio
import json
import select
import socket
import socketserver
import threading
import time
from contextlib import suppress
from types import SimpleNamespace

import httpx
import openai
import pytest

from kvrelay.frontend.extensions import ServingExtension
from kvrelay.frontend.families import selection
from kvrelay.frontend.families.registry import load_registry
from kvrelay.frontend.parsing.reasoning import ReasoningParser, Splitter
from kvrelay.workers.sim.runner import SimRunner
from tests.support.checkpoints import CALL, HARMONY_TOKENS, HI, K3_TOKENS, QWEN, TIDE, TURNS
from tests.support.clients import client
from tests.support.held_steps import held_stream

BREST = {"port": "Brest", "days": 2}
NAMED = {"type": "function", "function": {"name": "get_tide"}}
AS_TIDE = {"type": "json_schema", "json_schema": {"name": "tide", "schema": TIDE["function"]["parameters"]}}


def chat(server, output=None, **body):
    """The whole reply, once it is known to agree with what the SDK makes of the stream."""
    api, request = client(server), {"model": "", "messages": HI, "extra_body": body | {"sim_output": output}}
    whole = api.chat.completions.create(**request)
    with api.chat.completions.stream(**request) as stream:
        streamed = stream.until_done().current_completion_snapshot

    def essence(choice):
        message = choice.message
        calls = [(call.function.name, call.function.arguments) for call in message.tool_calls or ()]
        return message.content or "", getattr(message, "reasoning_content", None), calls, choice.finish_reason

    assert list(map(essence, streamed.choices)) == list(map(essence, whole.choices))
    message = whole.choices[0].message
    assert message.reasoning == message.reasoning_content
    calls = [(call.function.name, call.function.arguments) for call in message.tool_calls or ()]
    return SimpleNamespace(
        parts=(message.reasoning, message.content), calls=calls, whole=whole, finish=whole.choices[0].finish_reason
    )


def arguments(reply):
    return [(name, json.loads(text)) for name, text in reply.calls]


def test_reasoning_is_split_off_and_counted(serve):
    server = serve("qwen3", QWEN, ["<think>", "</think>", "<pad>"], disagg="always")
    reply = chat(server, "<think>plan</think>do<pad>ne", n=2)
    assert (reply.parts, reply.finish, reply.whole.kvrelay["transport"]) == (("plan", "done"), "stop", "sim")
    assert (reply.whole.usage.completion_tokens, reply.whole.usage.completion_tokens_details.reasoning_tokens) == (
        24,
        12,
    )
    assert chat(server, "<think>plan</think>done", max_tokens=3).parts == ("pl", None)
    assert chat(server, "<think>plan</think>done", separate_reasoning=False).parts == (None, "<think>plan</think>done")
    assert chat(server, "use <think>", reasoning_effort="none").parts == (None, "use <think>")
    assert chat(server, "<think>plan</think>done", reasoning_effort="none").parts == ("plan", "done")
    assert chat(server, "<think>plan</think>", chat_template_kwargs={"force_nonempty_content": True}).parts == (
        None,
        "plan",
    )


def test_tool_calls(serve):
    server = serve("qwen3", QWEN, ["</think>", "<tool_call>", "</tool_call>"], tool_call_parser="hermes")
    reply = chat(server, f"<think>plan</think>{CALL}\n{CALL}", tools=[TIDE])
    assert (reply.parts, reply.finish, arguments(reply)) == (("plan", None), "tool_calls", [("get_tide", BREST)] * 2)
    assert len({call.id for call in reply.whole.choices[0].message.tool_calls}) == 2

    cut = chat(server, f"</think>{CALL}", tools=[TIDE], max_tokens=50)
    assert (cut.finish, cut.calls) == ("length", [("get_tide", '{"port": "Bre')])
    assert chat(server, f"</think>{CALL}", tools=[TIDE], stop="est").finish == "stop"
    assert "oops" in chat(server, "</think><tool_call>oops</tool_call>", tools=[TIDE]).parts[1]
    assert chat(server, f"</think>{CALL}", tools=[TIDE], tool_choice="none").calls == []

    request = {"model": "", "messages": HI, "tools": [TIDE], "extra_body": {"sim_output": CALL}, "stream": True}
    chunks = client(server).chat.completions.create(**request)
    assert sum(bool(chunk.choices[0].delta.tool_calls) for chunk in chunks) > 10, "the arguments came in one piece"


@pytest.mark.parametrize("name", [None, *load_registry().tool_formats])
def test_a_forced_call_is_enforced_and_parsed_in_every_format(serve, name):
    own = {"kimi_k3": ("kimi_k3", None, K3_TOKENS), "gpt-oss": ("gpt_oss", TURNS, HARMONY_TOKENS)}
    server = serve(*own.get(name, ("qwen3", QWEN)), tool_call_parser=name or "none", prefill=0)
    fixed = {"properties": {"port": {"type": "string", "enum": ["Brest"]}, "days": {"type": "integer", "enum": [2]}}}
    tool = {"type": "function", "function": {"name": "get_tide", "parameters": TIDE["function"]["parameters"] | fixed}}
    for choice in ({"tool_choice": "required", "parallel_tool_calls": False}, {"tool_choice": NAMED}):
        reply = chat(server, tools=[tool], **choice, max_tokens=2000, seed=1)
        assert (reply.finish, arguments(reply)) == ("tool_calls", [("get_tide", BREST)])
        assert not (reply.parts[1] or "").strip()


def test_a_schema_applies_after_reasoning_and_a_bad_one_is_a_400_before_streaming(serve):
    server = serve("qwen3", QWEN, ["</think>"])
    reply = chat(server, f"<think>plan</think>\n\n{json.dumps(BREST)}", response_format=AS_TIDE)
    assert (reply.parts[0], json.loads(reply.parts[1])) == ("plan", BREST)
    with pytest.raises(openai.InternalServerError, match="grammar"):  # The simulated engine will not break it.
        chat(server, "<think>plan</think>prose", response_format=AS_TIDE)
    assert chat(server, reasoning_effort="none", structured_outputs={"choice": ["a.b/c (d)"]}).parts[1] == "a.b/c (d)"
    bad = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"type": "banana"}}}
    with pytest.raises(openai.BadRequestError, match="banana"):
        client(server).chat.completions.create(model="", messages=HI, response_format=bad, stream=True)


def test_with_a_schema_and_tools_the_model_may_answer_or_call(serve):
    server = serve("qwen3", QWEN, tool_call_parser="hermes")
    both = {"tools": [TIDE], "response_format": AS_TIDE}
    assert arguments(chat(server, f"<think>plan</think>{CALL}", **both)) == [("get_tide", BREST)]
    assert json.loads(chat(server, f"<think>plan</think>{json.dumps(BREST)}", **both).parts[1]) == BREST
    quoting = BREST | {"port": "<tool_call>{'name': 'get_tide', 'arguments': {}}</tool_call>"}
    reply = chat(server, f"<think>plan</think>{json.dumps(quoting)}", **both)
    assert (json.loads(reply.parts[1]), reply.calls) == (quoting, [])
    with pytest.raises(openai.BadRequestError, match="cannot be continued"):
        chat(server, messages=[{"role": "assistant", "content": "{"}], continue_final_message=True, **both)


def test_a_strict_tool_leaves_text_free_and_holds_calls_to_its_schema(serve):
    server = serve("qwen3", QWEN, tool_call_parser="hermes")
    strict = [TIDE | {"function": TIDE["function"] | {"strict": True}}]
    assert chat(server, "<think>plan</think>No need.", tools=strict).parts == ("plan", "No need.")
    assert arguments(chat(server, f"<think>plan</think>One moment.{CALL}", tools=strict)) == [("get_tide", BREST)]
    with pytest.raises(openai.InternalServerError, match="grammar"):
        chat(server, "<think>plan</think>" + CALL.replace("2", '"two"'), tools=strict)


def test_kimi_k3_with_no_template_and_no_kwargs_reasons_and_leaks_nothing(serve):
    server = serve("kimi_k3", None, K3_TOKENS)
    answer = "plan<|close|>think<|sep|><|open|>response<|sep|>done<|close|>response<|sep|>"
    assert chat(server, answer + "<|close|>message<|sep|><|end_of_msg|>").parts == ("plan", "done")

    call = '<|open|>call tool="get_tide" index="1"<|sep|><|close|>call<|sep|>'
    output = f"{answer}<|open|>tools<|sep|>{call}<|close|>tools<|sep|><|close|>message<|sep|>"
    earlier = [{"role": "assistant", "tool_calls": [NAMED]}, {"role": "tool", "content": "six"}]
    reply = chat(server, output, messages=[{"role": "system", "tools": [TIDE]}, *HI, *earlier])
    assert (reply.parts, reply.calls) == (("plan", "done"), [("get_tide", "{}")])
    assert reply.whole.choices[0].message.tool_calls[0].id == "get_tide:1"

    usages = [chat(server, "x", thinking=False, add_generation_prompt=opens).whole.usage for opens in (True, False)]
    opener = len('message role="assistant"') + len("response") + 4  # Here a token is a byte, or a control token.
    assert usages[0].prompt_tokens - usages[1].prompt_tokens == opener - 3


def test_gpt_oss_channels(serve):
    server = serve("gpt_oss", TURNS + "{{ tools }}", HARMONY_TOKENS)
    analysis = "<|channel|>analysis<|message|>plan<|end|><|start|>assistant<|channel|>"
    assert chat(server, analysis + "final<|message|>done<|return|>never").parts == ("plan", "done")
    assert chat(server, analysis + "final<|message|>{}", response_format={"type": "json_object"}).parts == (
        "plan",
        "{}",
    )
    call = f"commentary to=functions.get_tide <|constrain|>json<|message|>{json.dumps(BREST)}<|call|>"
    assert chat(server, analysis + call).parts == ("plan", json.dumps(BREST))
    reply = chat(server, analysis + call, tools=[TIDE], tool_choice="required")
    assert (reply.parts, arguments(reply), reply.finish) == (("plan", None), [("get_tide", BREST)], "tool_calls")


def test_a_processor_with_no_template_does_not_hide_the_tokenizers(serve):
    server = serve("minimax_m3", TURNS, files={"processor_config.json": {"processor_class": "P"}})
    assert chat(server, max_tokens=1).whole.usage.completion_tokens == 1


def test_an_extensions_change_is_seen_by_the_renderer_and_a_parsers_bug_fails_only_its_request(serve, monkeypatch):
    class Tagging(ServingExtension):
        name, model_types = "tagging", ("mine",)

        def preprocess(self, request, config):
            request.template_kwargs["tag"] = "from the hook"

    class Fragile(Splitter):
        def emit(self, text):
            assert "!" not in text
            super().emit(text)

    registry = load_registry.__wrapped__()
    registry.register(Tagging())
    registry.register(ReasoningParser(name="fragile", splitter=Fragile, model_types=("mine",)))
    monkeypatch.setattr(selection, "load_registry", lambda: registry)
    server = serve("mine", "{{ tag }}")
    with pytest.raises(openai.InternalServerError, match="failed to read"):
        chat(server, "oh!")
    assert chat(server, "x").whole.usage.prompt_tokens == len("from the hook")


@pytest.fixture
def impatient_proxy(monkeypatch):
    """Forwards to a cluster, and hangs up when a reply has been silent for 50 ticks of 5 ms.

    In each tick the frontend gets a turn and the workers at most one step, so a stall of any thread is only one tick.
    """
    steps, forward = threading.Semaphore(0), SimRunner.forward
    monkeypatch.setattr(SimRunner, "forward", lambda *args: steps.acquire() and forward(*args))

    class Forward(socketserver.BaseRequestHandler):
        def handle(self):
            with socket.create_connection(("127.0.0.1", self.server.target.port), timeout=60) as upstream:
                threading.Thread(target=pump, args=(self.request, upstream), daemon=True).start()
                with suppress(OSError):
                    while data := upstream.recv(65536):
                        self.request.sendall(data)
                        if not any(self.tick(upstream) for _ in range(50)):
                            break
                    self.request.shutdown(socket.SHUT_RDWR)

        def tick(self, upstream):
            """Returns whether there is something to read."""
            steps.acquire(blocking=False)
            steps.release()
            time.sleep(0.005)
            self.server.target.on_loop(asyncio.sleep(0))
            return is_readable(upstream)

    def is_readable(connection):
        (poller := select.poll()).register(connection, select.POLLIN)
        return bool(poller.poll(0))

    def pump(source, sink):
        with suppress(OSError):
            while data := source.recv(65536):
                sink.sendall(data)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Forward) as proxy:
        threading.Thread(target=proxy.serve_forever, args=(0.05,), daemon=True).start()

        def forward_to(server):
            proxy.target = server
            return f"http://127.0.0.1:{proxy.server_address[1]}"

        yield forward_to
        proxy.shutdown()
    steps.release(1000)


@pytest.mark.parametrize(("interval_ms", "scope"), [(25, "all"), (25, "held"), (0, "all")])
def test_a_minimax_m3_stream_that_holds_its_reasoning_outlives_an_idle_timeout(
    serve, impatient_proxy, interval_ms, scope
):
    """Thinking is disabled, but this template ignores that and leaves reasoning open."""
    flags = {"prefill": 0, "sse_keep_alive_ms": interval_ms, "sse_keep_alive_scope": scope}
    url = impatient_proxy(serve("minimax_m3", TURNS + "<mm:think>", ["<mm:think>", "</mm:think>"], **flags))
    body = {
        "messages": HI,
        "stream": True,
        "reasoning_effort": "none",
        "chat_template_kwargs": {"force_nonempty_content": True},
        "sim_output": "p" * 110 + "</mm:think>!",
    }
    if not interval_ms:
        with pytest.raises(httpx.RemoteProtocolError):
            httpx.post(f"{url}/v1/chat/completions", json=body)
        return
    events = httpx.post(f"{url}/v1/chat/completions", json=body).text.split("\n\n")
    deltas = [json.loads(event[6:])["choices"][0]["delta"] for event in events if event.startswith("data: {")]
    assert events.count(":") >= 5 and events[-2] == "data: [DONE]"
    assert deltas[1:] == [{"reasoning_content": "p" * 110, "reasoning": "p" * 110}, {"content": "!"}, {}]


@pytest.mark.parametrize(("scope", "expected"), [("all", True), ("held", False)])
def test_only_the_scope_all_keeps_a_slow_prefill_alive(serve, scope, expected):
    flags = {"sim_token_ms": 1, "sim_prefill_tokens_per_s": 100, "sse_keep_alive_ms": 50, "sse_keep_alive_scope": scope}
    body = {"prompt": "x" * 40, "max_tokens": 2}
    with httpx.Client(base_url=serve(None, None, **flags).url, timeout=60, verify=False) as http:
        assert held_stream(http, "/v1/completions", body, tokens=0 if expected else 1).startswith(":\n\n") is expected


@pytest.mark.parametrize("name", ["qwen3_coder", "glm47", "minimax-m3", "deepseekv4", "pythonic"])
def test_filler_ends_a_forced_call_whose_schema_allows_undeclared_arguments(serve, name):
    schema = {key: value for key, value in TIDE["function"]["parameters"].items() if key != "additionalProperties"}
    tool = {"type": "function", "function": {"name": "get_tide", "parameters": schema}}
    reply = chat(
        serve("llama", TURNS, tool_call_parser=name, prefill=0), tools=[tool], tool_choice=NAMED, max_tokens=600
    )
    assert (reply.finish, arguments(reply)[0][1].keys()) == ("tool_calls", BREST.keys())
