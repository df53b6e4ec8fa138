"""Checks images with random weights: M-RoPE's shifts in CUDA graphs, and pictures through `kvrelay serve`."""

import base64
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import torch
from msgspec.structs import replace

from kvrelay.benchmarks.gpu.graph_checks import compare_with_and_without
from kvrelay.benchmarks.gpu.server_checks import SMALL, logprob_distance
from kvrelay.benchmarks.gpu.setup import Setup
from kvrelay.benchmarks.gpu.steps import Parts
from kvrelay.benchmarks.harness.client.endpoint import fetch
from kvrelay.benchmarks.harness.load import completion
from kvrelay.benchmarks.harness.random_vision import GEMMA3_27B, QWEN3_VL_8B, VisionModel, random_picture
from kvrelay.core.images.processor_settings import PREPROCESSOR_CONFIG
from kvrelay.core.protocol.wire import Image
from kvrelay.workers.engine.step import EncodedImage
from kvrelay.workers.execution.runner import Runner
from kvrelay.workers.startup.warmup import made_up_sequences

_STEPS = {"2 decodes and a turn of 20": [1, 1, 20], "1 decode": [1], "40 decodes": [1] * 40}  # Each one's new tokens.
_GRID = 8, 12
_FLAGS = "--prefill 0 --kv-blocks 1024 --kv-host-blocks 0 --max-num-seqs 16"
_TINY = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2}


def _cut_down(on_gpu: bool) -> dict[str, VisionModel]:
    """With a few layers of text. Their towers have two layers, and on a GPU their real widths."""
    text = (SMALL if on_gpu else _TINY) | {"num_hidden_layers": 2, "vocab_size": 4096}
    tower = {} if on_gpu else {"hidden_size": 64, "intermediate_size": 64}
    qwen = {"depth": 2, "deepstack_visual_indexes": [0], "out_hidden_size": text["hidden_size"]}
    processor = QWEN3_VL_8B.files[PREPROCESSOR_CONFIG] | {"size": {"shortest_edge": 2**16, "longest_edge": 2**20}}
    both_kinds = {"layer_types": ["sliding_attention", "full_attention"]}
    return {
        "Qwen3-VL": QWEN3_VL_8B.changed(text, tower | qwen)._replace(files={PREPROCESSOR_CONFIG: processor}),
        "Gemma 3": GEMMA3_27B.changed(text | both_kinds, tower | {"num_hidden_layers": 2}),
    }


def check_image_graphs(setup: Setup) -> Parts:
    """On a GPU, the worker's start also runs the whole tower on the largest picture."""
    model = QWEN3_VL_8B.changed({"num_hidden_layers": 4}) if setup.on_gpu else _cut_down(False)["Qwen3-VL"]
    runner = setup.with_vision_model(model).start_worker(max_num_seqs=96).runner
    for name in list(_STEPS)[: None if setup.on_gpu else 1]:
        yield f"{name}, after an image", partial(_compare_graph, runner, _STEPS[name])


def check_served_images(setup: Setup) -> Parts:
    """In float32, so that the same picture gives nearly the same bits."""
    for name, model in _cut_down(setup.on_gpu).items():
        with setup.with_vision_model(model, "float32").serve(*_FLAGS.split()) as server:
            yield name, partial(_compare_pictures, server.url)


@torch.inference_mode()
def _compare_graph(runner: Runner, counts: list[int]) -> str:
    """Every other sequence has an image, which moves the positions after it back."""
    assert runner.images, "the worker takes no images"
    form, image = runner.images.format, Image(b"", 2, 2 + _GRID[0] * _GRID[1], _GRID)
    cached, step = image.end + 2, []
    for sequence in made_up_sequences([cached + count for count in counts], runner):
        encoded: tuple[EncodedImage, ...] = ()
        if sequence.row % 2 == 0:
            for tokens in sequence.tokens, sequence.request.prompt:
                tokens[image.start : image.end] = [form.token_id] * image.num_tokens
            embeddings = torch.randn(image.num_tokens, form.width, dtype=runner.images.dtype, device=runner.pool.device)
            sequence.request.images, encoded = (image,), (EncodedImage(image, embeddings),)
        runner.forward((sequence.chunk(0, cached, False, images=encoded),))
        step.append(sequence.chunk(cached, len(sequence.tokens), True))
    unshifted = tuple(replace(it, request=replace(it.request, images=())) for it in step)
    return compare_with_and_without(runner, tuple(step), unshifted)


def _compare_pictures(url: str) -> str:
    first, other, again = (_ask(url, seed) for seed in (0, 1, 0))
    with ThreadPoolExecutor(1) as pool:  # With a new salt, it is encoded again.
        stream = pool.submit(fetch, url, "completions", completion([1], 2000))
        beside = _ask(url, 0, cache_salt="beside")
        stream.result()
    lengths = [it["usage"]["prompt_tokens"] for it in (first, other)]
    cached = [it["usage"]["prompt_tokens_details"]["cached_tokens"] for it in (other, again, beside)]
    assert lengths[0] == lengths[1] and cached[0] == cached[2] == 0, f"{cached} of {lengths} tokens were cached"
    assert cached[1] >= lengths[0] - 16, f"only {cached[1]} of the same picture's {lengths[0]} tokens were cached"
    same = max(error for it in (again, beside) for error in map(logprob_distance, _logprobs(first), _logprobs(it)))
    apart = logprob_distance(_logprobs(first)[0], _logprobs(other)[0])
    assert same < 1e-3 and apart > 1e-2, f"logprobs differ by {same:.2g} for one picture, and by {apart:.2g} for two"
    return f"logprobs within {same:.1g} from the cache and beside a stream, and {apart:.2g} apart for another picture"


def _ask(url: str, seed: int, **fields: Any) -> Any:
    data = base64.b64encode(random_picture(640, 480, seed)).decode()
    parts = [
        {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}},
        {"type": "text", "text": "?"},
    ]
    body = {"messages": [{"role": "user", "content": parts}], "max_tokens": 4, "temperature": 0, "ignore_eos": True}
    return fetch(url, "chat/completions", body | {"logprobs": True, "top_logprobs": 20, **fields})


def _logprobs(reply: Any) -> list[dict[str, float]]:
    tokens = reply["choices"][0]["logprobs"]["content"]
    return [{str(it["bytes"]): it["logprob"] for it in token["top_logprobs"]} for token in tokens]
