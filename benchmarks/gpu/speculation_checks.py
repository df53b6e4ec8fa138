"""Checks through `kvrelay serve` that drafts change no token. It is in float32, as the check of overlap is."""

from functools import partial
from typing import Any

from kvrelay.benchmarks.gpu.prediction import predicting, with_words
from kvrelay.benchmarks.gpu.server_checks import SMALL
from kvrelay.benchmarks.gpu.setup import Setup
from kvrelay.benchmarks.gpu.steps import Parts
from kvrelay.benchmarks.harness.chats import chat, count_drafts, run_chats
from kvrelay.benchmarks.harness.load import TOP_P
from kvrelay.benchmarks.harness.random_model import as_words

_FLAGS = "--prefill 0 --disagg never --kv-blocks 256 --kv-host-blocks 0 --max-num-seqs 16"
_REQUESTS: dict[str, dict[str, Any]] = {
    "greedy": {},
    "top-p and logprobs": TOP_P | {"logprobs": True, "top_logprobs": 3},
    "penalties": TOP_P | {"repetition_penalty": 1.3, "frequency_penalty": 0.5},
}


def check_speculation(setup: Setup) -> Parts:
    """The draft model is the model itself, with the same random weights, as no other could guess its tokens."""
    small = with_words(setup.changed(SMALL if setup.on_gpu else {}, "float32"))
    with small.serve(*_FLAGS.split()) as off:
        for method, flags in ("ngram", ()), ("draft", ("--speculative-model", str(small.folder))):
            with small.serve(*_FLAGS.split(), "--speculative-method", method, *flags) as on:
                yield method, partial(_compare, small, off.url, on.url, predicts=method == "ngram")


def _compare(setup: Setup, off: str, on: str, *, predicts: bool) -> str:
    """Each kind of request alone, and then all at once. Wrong tokens in the predictions make steps reject drafts."""
    prompts = (setup.prompts(kind, 1, 5 + 170 * at)[0] for at, kind in enumerate(_REQUESTS))
    bodies = [
        chat(as_words(prompt), 130, fields | {"seed": seed, "ignore_eos": True})
        for seed, (prompt, fields) in enumerate(zip(prompts, _REQUESTS.values(), strict=True))
    ]
    expected = [reply.token_ids for reply in run_chats(off, bodies).replies]
    if predicts:
        bodies = [predicting(*pair, setup.config["vocab_size"]) for pair in zip(bodies, expected, strict=True)]
    alone = [run_chats(on, [body]).replies[0] for body in bodies]
    for replies in alone, run_chats(on, bodies).replies:
        for kind, reply, tokens in zip(_REQUESTS, replies, expected, strict=True):
            assert reply.token_ids == tokens, f"{kind}: {reply.token_ids} with drafts, and {tokens} without"
    proposed, accepted = count_drafts(on)
    assert accepted, f"none of {proposed} draft tokens was accepted"
    return f"{2 * sum(map(len, expected))} tokens are the same as with no drafts; {accepted} of {proposed} accepted"
