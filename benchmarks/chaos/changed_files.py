"""Overwrites a model's files under a running cluster. It touches only models that the run itself has made."""

import json
import os
import time
import uuid
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import safetensors.numpy

from kvrelay.benchmarks.harness.client.endpoint import fetch
from kvrelay.benchmarks.harness.client.stream import ReplyError
from kvrelay.benchmarks.harness.load import completion
from kvrelay.benchmarks.harness.random_model import TINY_LLAMA, write_checkpoint
from kvrelay.benchmarks.harness.server import Server

# The simulated engine reads no weights, so this takes the real one.
FLAGS = "--device cpu --dtype float32 --prefill 1 --decode 1 --disagg always --max-model-len 256 --kv-blocks 64"
_PROMPTS = [list(range(start, start + 70)) for start in (0, 100, 200, 300)]
_PATIENCE_S = 180  # For a back-off of 30 s, and a start on a busy machine.


def spoil_tokenizer(folder: Path) -> None:
    """A frontend that read this one would write each space of a scripted reply as an underscore."""
    tokenizer = json.loads((file := folder / "tokenizer.json").read_text())
    tokenizer["normalizer"] = {"type": "Replace", "pattern": {"String": " "}, "content": "_"}
    file.write_text(json.dumps(tokenizer))


@dataclass(slots=True)
class WeightsReport:
    replies: Counter[str] = field(default_factory=Counter)  # right, wrong or error.
    refusal: str | None = None  # The `problem` of the worker that found other weights.
    rejoined: bool = False  # It was handing prompts off again, after the file was restored.

    def failures(self) -> list[str]:
        checks = {
            f"with changed weights, {self.replies['wrong']} replies were wrong": self.replies["wrong"],
            f"with changed weights, {self.replies['error']} requests failed": self.replies["error"],
            "a worker that found other weights was not refused for that": not self.refusal,
            "it did not serve again once the weights were restored": not self.rejoined,
        }
        return [failure for failure, happened in checks.items() if happened]

    def sections(self) -> dict[str, list[str]]:
        counts = ", ".join(f"{self.replies[name]} {name}" for name in ("right", "wrong", "error"))
        ending = f"it {'served' if self.rejoined else 'did not serve'} again once the file was restored"
        return {"With changed weights": [counts, f"the restarted worker's problem: {self.refusal!r}", ending]}


class _Client:
    """Every greedy reply must equal the one that the cluster gave before anything changed."""

    def __init__(self, url: str) -> None:
        self.report = WeightsReport()
        self._url = url
        self._expected = [self._ask(prompt)["choices"][0]["token_ids"] for prompt in _PROMPTS]

    def prefill_worker(self) -> Any:
        return next(it for it in fetch(self._url, "../cluster")["workers"] if it["role"] == "prefill")

    def check_replies(self) -> bool:
        """Says whether the prefill worker computed any of the prompts."""
        handed_off = False
        for prompt, expected in zip(_PROMPTS, self._expected, strict=True):
            try:
                reply = self._ask(prompt)
            except ReplyError:
                self.report.replies["error"] += 1
            else:
                self.report.replies["right" if reply["choices"][0]["token_ids"] == expected else "wrong"] += 1
                handed_off |= reply["kvrelay"]["transferred_tokens"] > 0
        return handed_off

    def check_until(self, condition: Callable[[bool], bool]) -> bool:
        deadline = time.monotonic() + _PATIENCE_S
        while not (held := condition(self.check_replies())) and time.monotonic() < deadline:
            time.sleep(0.5)
        return held

    def _ask(self, prompt: list[int]) -> Any:
        """A new salt keeps the prompt out of the prefix cache, so that it goes through the weights."""
        return fetch(self._url, "completions", completion(prompt, 8) | {"cache_salt": uuid.uuid4().hex})


def write_model(folder: Path, config: dict[str, Any] = TINY_LLAMA) -> Path:
    """Returns the file of its weights."""
    file = write_checkpoint(folder, config) / "model.safetensors"
    file.write_bytes(_random_weights(config, seed=0))
    return file


def run_changed_weights(server: Server, file: Path) -> WeightsReport:
    """Overwrites the weights, kills the prefill worker, and restores them once its successor has been refused."""
    original, client = file.read_bytes(), _Client(server.url)
    _overwrite(file, _random_weights(TINY_LLAMA, seed=1))
    client.check_replies()
    psutil.Process(client.prefill_worker()["pid"]).kill()

    def is_judged(_: bool) -> bool:
        worker = client.prefill_worker()
        if "has changed" in (worker["problem"] or ""):
            client.report.refusal = worker["problem"]
        return bool(client.report.refusal or (worker["restarts"] and worker["state"] == "ready"))

    client.check_until(is_judged)
    client.check_replies()
    _overwrite(file, original)
    client.report.rejoined = client.check_until(lambda handed_off: handed_off)
    return client.report


def _overwrite(file: Path, content: bytes) -> None:
    """In place, so that it reaches whoever has mapped the file. Its size and its modification time stay the same."""
    before = file.stat()
    with file.open("r+b") as opened:
        opened.write(content)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


def _random_weights(config: dict[str, Any], seed: int) -> bytes:
    from transformers import LlamaConfig, LlamaForCausalLM  # It takes seconds, and not every part needs it.

    model = LlamaForCausalLM(LlamaConfig.from_dict(config))
    shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}
    rng = np.random.default_rng(seed)
    # Large enough that each token depends on the prompt's KV.
    tensors = {name: rng.normal(len(shape) == 1, 0.1, shape).astype("float32") for name, shape in shapes.items()}
    return safetensors.numpy.save(tensors)
