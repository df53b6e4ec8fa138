"""One question, asked through any of the four APIs, and its answer in one shape."""

import json
from types import SimpleNamespace

import httpx

from kvrelay.core.tokenizer import Tokenizer
from kvrelay.router.dispatch import Dispatcher
from tests.support.checkpoints import HI

ROUTES = {
    "chat": "/v1/chat/completions",
    "responses": "/v1/responses",
    "messages": "/v1/messages",
    "completions": "/v1/completions",
}
CHATS = ("chat", "responses", "messages")
LIMIT = {"chat": "max_tokens", "completions": "max_tokens", "responses": "max_output_tokens", "messages": "max_tokens"}
_PROMPTS = {
    "chat": {"messages": HI},
    "responses": {"input": HI},
    "messages": {"messages": HI, "max_tokens": 999},
    "completions": {"prompt": "Hi"},
}
_HTTP = httpx.Client(timeout=60, verify=False)


def tool_for(api, function, **more):
    if api == "messages":
        return {"name": function["name"], "input_schema": function.get("parameters")} | more
    return {"type": "function", **(function if api == "responses" else {"function": function})} | more


def post(server, api, **body):
    return _HTTP.post(server.url + ROUTES[api], json=_PROMPTS[api] | body)


def events(response):
    lines = response.text.splitlines()
    return [json.loads(line[6:]) for line in lines if line.startswith("data: ") and line != "data: [DONE]"]


def ask(server, api, output=None, **body):
    response = post(server, api, sim_output=output, **body)
    assert response.status_code == 200, response.text
    whole = response.json()
    reply = SimpleNamespace(whole=whole, ignored=response.headers.get("x-kvrelay-ignored", "").split(", "))
    usage = whole["usage"]
    if api == "messages":
        blocks = whole["content"]
        reply.reasoning, reply.text = ("".join(it.get(key, "") for it in blocks) for key in ("thinking", "text"))
        reply.calls = [(it["name"], it["input"]) for it in blocks if it["type"] == "tool_use"]
        reply.cached, reply.tokens = usage["cache_read_input_tokens"], usage["output_tokens"]
        reply.prompt_tokens = usage["input_tokens"] + reply.cached
    elif api == "responses":
        items = whole["output"]
        reply.reasoning, reply.text = (
            "".join(it["content"][0]["text"] for it in items if it["type"] == kind) for kind in ("reasoning", "message")
        )
        calls = (it for it in items if it["type"] == "function_call")
        reply.calls = [(it["name"], _decoded(it["arguments"])) for it in calls]
        reply.cached, reply.tokens = usage["input_tokens_details"]["cached_tokens"], usage["output_tokens"]
        reply.prompt_tokens = usage["input_tokens"]
    else:
        message = whole["choices"][0].get("message") or {"content": whole["choices"][0]["text"]}
        reply.reasoning, reply.text = message.get("reasoning") or "", message["content"] or ""
        calls = (it["function"] for it in message.get("tool_calls", ()))
        reply.calls = [(it["name"], _decoded(it["arguments"])) for it in calls]
        reply.cached, reply.tokens = usage["prompt_tokens_details"]["cached_tokens"], usage["completion_tokens"]
        reply.prompt_tokens = usage["prompt_tokens"]
    return reply


def continued(api, history, whole, result="six"):
    """The history that an agent sends after that reply: with a result for each call, or else the user's next words."""
    go_on = [{"role": "user", "content": "Go on."}]
    if api == "messages":
        uses = [block["id"] for block in whole["content"] if block["type"] == "tool_use"]
        results = [{"type": "tool_result", "tool_use_id": use, "content": result} for use in uses]
        answer = [{"role": "user", "content": results}] if results else go_on
        return {"messages": [*history, {"role": "assistant", "content": whole["content"]}, *answer]}
    if api == "responses":
        calls = [item["call_id"] for item in whole["output"] if "call_id" in item]
        results = [{"type": "function_call_output", "call_id": call, "output": result} for call in calls]
        return {"input": [*history, *whole["output"], *(results or go_on)]}
    message = whole["choices"][0]["message"]
    results = [{"role": "tool", "tool_call_id": it["id"], "content": result} for it in message.get("tool_calls", ())]
    return {"messages": [*history, message, *(results or go_on)]}


def prompts_of(server, monkeypatch):
    """A list that gets the text of each prompt that is sent to a worker."""
    texts, submit, tokenizer = [], Dispatcher.submit, Tokenizer(server.launch.tokenizer_folder)

    def recording(dispatcher, request, *rest):
        texts.append(b"".join(map(tokenizer.vocabulary.bytes_of, request.prompt)).decode())
        return submit(dispatcher, request, *rest)

    monkeypatch.setattr(Dispatcher, "submit", recording)
    return texts


def _decoded(arguments):
    try:
        return json.loads(arguments)
    except ValueError:
        return arguments
