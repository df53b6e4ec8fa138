"""Checks LoRA adapters with random weights: in CUDA graphs, and through `kvrelay serve` beside merged weights."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from msgspec.structs import replace
from safetensors.numpy import load_file, save_file

from kvrelay.benchmarks.gpu.graph_checks import compare_with_and_without
from kvrelay.benchmarks.gpu.server_checks import SMALL, logprob_distance
from kvrelay.benchmarks.gpu.setup import Setup
from kvrelay.benchmarks.gpu.steps import Parts
from kvrelay.benchmarks.harness.client.endpoint import fetch
from kvrelay.benchmarks.harness.load import completion
from kvrelay.core.checkpoints.adapter import ADAPTER_WEIGHTS, read_adapter
from kvrelay.core.protocol.wire import Adapter
from kvrelay.workers.engine.step import NO_ADAPTER
from kvrelay.workers.execution.runner import Runner
from kvrelay.workers.startup.warmup import made_up_sequences

_RANKS = 64, 16, 40
_STEPS = {  # Each sequence's cached tokens and new ones.
    "5 decodes and a prompt of 20": [*[(30, 1)] * 5, (9, 20)],
    "1 decode": [(300, 1)],
    "90 decodes": [(1 + index, 1) for index in range(90)],
    "3 decodes and 3 prompts of 150": [*[(70, 1)] * 3, *[(16, 150)] * 3],
}
_FLAGS = "--prefill 0 --load-format auto --kv-blocks 512 --kv-host-blocks 0 --max-num-seqs 16 --served-model-name base"
_ASKED = {"ignore_eos": True, "return_token_ids": True, "logprobs": 20}


def check_adapter_graphs(setup: Setup) -> Parts:
    setup = setup.changed({"num_hidden_layers": 4})
    runner = setup.start_worker(max_num_seqs=96, max_loras=len(_RANKS), max_lora_rank=max(_RANKS)).runner
    assert runner.model.adapters
    for slot, folder in enumerate(setup.write_adapters(_RANKS)):
        runner.model.adapters.load(slot, folder, Adapter(folder.name, read_adapter(folder, folder.name).digest()))
    for name in list(_STEPS)[: None if setup.on_gpu else 1]:
        yield name, partial(_compare_graph, runner, _STEPS[name])


def check_served_adapters(setup: Setup) -> Parts:
    """In float32. There are more adapters than slots, so they are loaded beside the steps."""
    base = setup.changed(SMALL | {"vocab_size": 4096} if setup.on_gpu else {}, "float32")
    merged, folders = base.changed({}), base.write_adapters(_RANKS)
    _write_weights(base, merged, folders[0])
    modules = ",".join(f"{folder.name}={folder}" for folder in folders)
    slots = "--lora-modules", modules, "--max-loras", "2", "--max-lora-rank", str(max(_RANKS))
    with merged.serve(*_FLAGS.split()) as plain, base.serve(*_FLAGS.split(), *slots) as server:
        names = [folder.name for folder in folders]
        yield "an adapter equals merged weights", partial(_compare_served, base, server.url, plain.url, names)


@torch.inference_mode()
def _compare_graph(runner: Runner, chunks: list[tuple[int, int]]) -> str:
    sequences, step = made_up_sequences([cached + new for cached, new in chunks], runner), []
    for sequence, (cached, new) in zip(sequences, chunks, strict=True):
        sequence.adapter_slot = [*range(len(_RANKS)), NO_ADAPTER][sequence.row % (len(_RANKS) + 1)]
        runner.forward((sequence.chunk(0, cached, False),))
        step.append(sequence.chunk(cached, cached + new, True))
    return compare_with_and_without(runner, tuple(step), tuple(replace(it, adapter_slot=NO_ADAPTER) for it in step))


def _write_weights(base: Setup, merged: Setup, adapter: Path) -> None:
    """The adapter has every projection, at a scale of 1."""
    normal, lora = np.random.default_rng(0).standard_normal, load_file(adapter / ADAPTER_WEIGHTS)
    vocab, hidden = base.config["vocab_size"], base.config["hidden_size"]
    weights = {name: normal((vocab, hidden), np.float32) * 0.02 for name in ("model.embed_tokens", "lm_head")}
    weights["model.norm"] = np.ones(hidden, np.float32)
    for layer in range(base.config["num_hidden_layers"]):
        for norm in "input_layernorm", "post_attention_layernorm":
            weights[f"model.layers.{layer}.{norm}"] = np.ones(hidden, np.float32)
    changes = {
        name.removeprefix("base_model.model.").removesuffix(".lora_A.weight"): lora[name.replace("_A.", "_B.")] @ a
        for name, a in lora.items()
        if name.endswith(".lora_A.weight")
    }
    weights |= {name: normal(change.shape, np.float32) * 0.02 for name, change in changes.items()}
    for setup, added in (base, {}), (merged, changes):
        tensors = {f"{name}.weight": it + added[name] if name in added else it for name, it in weights.items()}
        save_file(tensors, setup.folder / "model.safetensors")


def _compare_served(setup: Setup, url: str, merged_url: str, adapters: list[str]) -> str:
    """The first adapter's requests run beside the others' and the base model's, with the same prompts."""

    def complete(url: str, model: str, prompt: list[int]) -> Any:
        return fetch(url, "completions", completion(prompt, 8, _ASKED) | {"model": model})["choices"][0]

    prompts = [setup.prompts("adapters", 1, length)[0] for length in (5, 300, 700)]
    with ThreadPoolExecutor(16) as pool:
        asked = {name: [pool.submit(complete, url, name, it) for it in prompts] for name in (*adapters, "base")}
    same, other = list[float](), list[float]()
    for index, prompt in enumerate(prompts):
        expected = complete(merged_url, "base", prompt)["logprobs"]["top_logprobs"]
        ours, *others = (it[index].result()["logprobs"]["top_logprobs"] for it in asked.values())
        same += map(logprob_distance, ours, expected)
        other += [logprob_distance(it[0], expected[0]) for it in others]
    assert max(same) < 1e-3, f"an adapter's logprobs and those of merged weights differ by {same}"
    assert min(other) > 1e-2, f"another model's logprobs are within {min(other):.2g} of the merged weights'"
    return f"{len(same)} tokens' logprobs within {max(same):.1g}, in one batch with other adapters and the base model"
