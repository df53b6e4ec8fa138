"""Checks `kvrelay serve --engine vllm` across a hand-off, against transformers on the CPU."""

import re
from math import inf
from typing import Any

import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM

from kvrelay.benchmarks.gpu.server_checks import wait_until_unpinned
from kvrelay.benchmarks.gpu.setup import Setup
from kvrelay.benchmarks.gpu.steps import Parts
from kvrelay.benchmarks.harness.client.endpoint import fetch
from kvrelay.benchmarks.harness.random_model import TINY_LLAMA

# vLLM's dummy weights are so small that any KV gives the same logprobs. With these, each head attends to a few tokens.
_MODEL = TINY_LLAMA | {"hidden_size": 512, "intermediate_size": 1024, "initializer_range": 0.1}
_FLAGS = "--load-format auto --disagg always --kv-blocks 512 --max-model-len 2048 --max-num-seqs 8"
_PROMPT_TOKENS = 1000
_TOLERANCE = 0.2  # Of a logprob. Rounding to float16 makes under 0.1, and a wrong eighth of the KV over 1.
_WORD = "( w[0-9]{3}[a-f])"


def check_vllm_engine(setup: Setup, python: str | None) -> Parts:
    setup = setup.changed(_MODEL, "float16" if setup.on_gpu else "float32")
    reference = _write_weights(setup)

    def complete(prompt: list[int], **fields: Any) -> Any:
        body = {"prompt": prompt, "max_tokens": 24, "temperature": 0, "logprobs": 0, "return_token_ids": True}
        return fetch(server.url, "completions", body | (fields or {"ignore_eos": True}), timeout_s=120)

    def hand_off() -> str:
        (prompt,) = setup.prompts("hand-off", 1, _PROMPT_TOKENS)
        report = (reply := complete(prompt))["kvrelay"]
        assert report["transport"] == "nixl" and report["transferred_tokens"] > len(prompt) / 2, report
        return f"{report['transferred_tokens']} tokens crossed by NIXL, and {_compare(reference, prompt, reply)}"

    def cache() -> str:
        (prompt,) = setup.prompts("cache", 1, _PROMPT_TOKENS)
        first, second = complete(prompt), complete(prompt)
        cold, warm = (reply["usage"]["prompt_tokens_details"]["cached_tokens"] for reply in (first, second))
        assert cold == 0 and warm > len(prompt) / 2, f"{cold} tokens were cached at first, and then {warm}"
        return f"a repeated prompt found {warm} tokens, and {_compare(reference, prompt, second)}"

    def grammar() -> str:
        (prompt,) = setup.prompts("grammar", 1, _PROMPT_TOKENS)
        text = complete(prompt, structured_outputs={"regex": _WORD + "{30}"})["choices"][0]["text"]
        assert re.fullmatch(_WORD + "{4,}( (w[0-9]{0,3})?)?", text), f"{text!r} is outside the grammar"
        return f"{len(text.split())} words follow it"

    def freed() -> str:
        wait_until_unpinned(server.url)
        return "no block stays pinned"

    engine = ["--engine", "vllm", *(["--vllm-python", python] if python else [])]
    with setup.serve(*engine, *_FLAGS.split(), timeout_s=inf) as server:
        yield "hand-off", hand_off
        yield "cache", cache
        yield "grammar", grammar
        yield "blocks", freed


def _write_weights(setup: Setup) -> Any:
    """Returns the model that has them."""
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(setup.folder))
    save_file(model.state_dict(), setup.folder / "model.safetensors", {"format": "pt"})
    return model.eval()


def _compare(reference: Any, prompt: list[int], reply: Any) -> str:
    """Each token must be the reference's likeliest, or tie with it, and have the reference's logprob."""
    (choice,) = reply["choices"]
    tokens, served = choice["token_ids"], torch.tensor(choice["logprobs"]["token_logprobs"])
    with torch.inference_mode():
        expected = reference(torch.tensor([prompt + tokens[:-1]])).logits[0, -len(tokens) :].log_softmax(-1)
    chosen = expected[range(len(tokens)), tokens]
    error = float(torch.maximum((served - chosen).abs(), expected.amax(-1) - chosen).max())
    assert error < _TOLERANCE, f"logprobs differ from transformers' by {error:.3f}"
    return f"{len(tokens)} logprobs are within {error:.3f} of transformers'"
