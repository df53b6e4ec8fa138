"""One stream whose reply was recorded, and is sent back with a few changes as its `prediction`."""

from collections.abc import Mapping
from functools import partial
from statistics import median
from typing import Any

from kvrelay.benchmarks.gpu.setup import Setup
from kvrelay.benchmarks.gpu.steps import Parts
from kvrelay.benchmarks.gpu.workloads import Floors, Sizes
from kvrelay.benchmarks.harness.chats import Run, chat, count_drafts, run_chats
from kvrelay.benchmarks.harness.random_model import as_words, write_word_tokenizer

_AIM = 2.0  # Times the floor's speed.
_CHANGED_ONE_IN = 40
# Random weights have near-ties everywhere, which a step's shape decides in 16 bits. At this temperature the seed's
# noise decides instead, so the reply repeats its recording and never itself. A step's work is the same.
_SAMPLING = {"temperature": 100, "ignore_eos": True}


def with_words(setup: Setup) -> Setup:
    """The same model, with a tokenizer that lets a reply be sent back as text."""
    own = setup.changed({})
    write_word_tokenizer(own.folder, own.config["vocab_size"])
    return own


def predicting(body: Mapping[str, Any], token_ids: list[int], vocab_size: int) -> dict[str, Any]:
    """That request, with those tokens as its prediction, except that every 40th is another."""
    changed = [(it + (at % _CHANGED_ONE_IN == 0)) % vocab_size for at, it in enumerate(token_ids, 1)]
    return {**body, "prediction": {"type": "content", "content": as_words(changed)}}


def measure_prediction(setup: Setup, floors: Floors, rounds: int) -> Parts:
    work = Sizes.of(setup).predicted
    with (setup := with_words(setup)).serve("--prefill", "0", "--speculative-method", "ngram") as server:
        yield f"{work}, 1 token in {_CHANGED_ONE_IN} changed", partial(_measure, setup, server.url, floors, rounds)


def _measure(setup: Setup, url: str, floors: Floors, rounds: int) -> str:
    work, runs = Sizes.of(setup).predicted, list[tuple[Run, Run]]()
    for seed, prompt in enumerate(setup.prompts("prediction", rounds + 1, work.input_tokens)):
        body = chat(as_words(prompt), work.output_tokens, _SAMPLING | {"seed": seed})
        recorded = run_chats(url, [body])
        predicted = run_chats(url, [predicting(body, recorded.replies[0].token_ids, setup.config["vocab_size"])])
        for usage in (run.replies[0].usage for run in (recorded, predicted)):
            assert (usage.prompt_tokens, usage.completion_tokens) == (work.input_tokens, work.output_tokens), usage
        runs.append((recorded, predicted))
    del runs[0]  # It warms up.
    plain_s, seconds = (median(pair[column].seconds for pair in runs) for column in range(2))
    pairs = [it for a, b in runs for it in zip(a.replies[0].token_ids, b.replies[0].token_ids, strict=True)]
    proposed, accepted = count_drafts(url)
    assert accepted, f"none of {proposed} draft tokens was accepted"
    text = f"{work.rate(seconds):,.1f} tokens/s"
    if floor := floors.of_burst(work):
        text += f", {floor / seconds:.2f} times the floor's speed, and the aim is {_AIM:g}"
    return (
        f"{text}; {work.rate(plain_s):,.1f} tokens/s with no prediction; {accepted:,} of {proposed:,} draft tokens "
        f"were accepted, and {sum(a == b for a, b in pairs) / len(pairs):.1%} of the tokens are the recording's"
    )
