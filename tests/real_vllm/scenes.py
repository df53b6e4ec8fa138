"""Requests whose replies must be the native engine's, and ways to look at a cluster's vLLM."""

import uuid
from types import SimpleNamespace

import psutil

from tests.support.clients import Stream, workers

PROMPT = "The lighthouse keeper counted the ships that passed the northern cape each night. " * 20 + "He wrote that"
_GREEDY = {"prompt": PROMPT, "temperature": 0, "stream_options": {"include_usage": True}}
REQUESTS = {
    "long": _GREEDY | {"max_tokens": 48, "ignore_eos": True},
    "short": _GREEDY | {"prompt": "The capital of France is", "max_tokens": 12},
    "one token": _GREEDY | {"prompt": [504], "max_tokens": 4},
    "whole blocks": _GREEDY | {"prompt": list(range(1000, 1256)), "max_tokens": 4},
    "grammar": _GREEDY | {"max_tokens": 99, "structured_outputs": {"regex": r"( [a-z]{1,9}){30} THE END"}},
    "token mask": _GREEDY | {"max_tokens": 8, "allowed_token_ids": list(range(300, 3000))},
    "penalties": _GREEDY | {"max_tokens": 48, "frequency_penalty": 0.7, "ignore_eos": True},
    "repetition": _GREEDY | {"max_tokens": 12, "repetition_penalty": 1.5, "presence_penalty": 1},
    "bias": _GREEDY | {"max_tokens": 12, "logit_bias": {"2": 100}, "min_tokens": 5},
    "scores": _GREEDY | {"prompt": "The capital of France is", "max_tokens": 3, "echo": True, "logprobs": 2},
}


def send(server, name, **more):
    """With a salt of its own, so that no cache has its prompt."""
    return Stream(server, **REQUESTS[name] | {"cache_salt": uuid.uuid4().hex} | more)


def finish(stream):
    assert stream.read().done, stream.chunks[-1:]
    choices = [choice for chunk in stream.chunks for choice in chunk["choices"]]
    usage = stream.chunks[-1]["usage"]
    return SimpleNamespace(
        outcome=(stream.text, choices[-1]["finish_reason"], usage["completion_tokens"]),
        logprobs=[it for choice in choices if choice["logprobs"] for it in choice["logprobs"]["token_logprobs"]],
        prompt_tokens=usage["prompt_tokens"],
        cached=usage["prompt_tokens_details"]["cached_tokens"],
        report=next(chunk["kvrelay"] for chunk in stream.chunks if "kvrelay" in chunk),
    )


def vllm_processes(worker):
    processes = psutil.Process(worker["pid"]).children(recursive=True)
    assert any("EngineCore" in " ".join(it.cmdline()) for it in processes)
    return processes


def listening_hosts(server):
    processes = [it for worker in workers(server) for it in vllm_processes(worker)]
    return {it.laddr.ip for process in processes for it in process.net_connections() if it.status == "LISTEN"}
