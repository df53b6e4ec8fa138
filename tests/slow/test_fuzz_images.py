"""The rest of `make fuzz`: images and adapters, against the real engine with a tiny tower. FUZZ_SEED varies them."""

import json
import os
import random

import httpx
import pytest

from kvrelay.benchmarks.harness.server import serve
from tests.support.adapters import quick_adapter
from tests.support.checkpoints import QWEN
from tests.support.clients import wait_until_idle, workers
from tests.support.image_fuzzing import Sources, fuzz_images
from tests.support.pictures import data_url, image_host, quadrants, saved
from tests.support.vision_models import save_vision_model

NAMES = ["base", "a", "b", "team/c"]
MAX_IMAGES = 4


@pytest.fixture(scope="module")
def host():
    with image_host() as server:
        yield server


@pytest.fixture(scope="module")
def server(tmp_path_factory, host):
    """It has fewer slots than adapters, and its cache holds few images, so both are always being refilled."""
    folder = tmp_path_factory.mktemp("fuzz")
    save_vision_model(model := folder / "model", "qwen3-vl")
    (model / "chat_template.json").write_text(json.dumps({"chat_template": QWEN}))
    sizes = json.loads((model / "config.json").read_text())["text_config"]
    adapters = [
        f"{name}={quick_adapter(folder / name, sizes, rank=4 << seed, seed=seed)}"
        for seed, name in enumerate(NAMES[1:])
    ]
    flags = f"""--served-model-name base --device cpu --kv-blocks 2048 --disagg always --image-cache-tokens 512
        --limit-mm-per-prompt image={MAX_IMAGES} --allowed-media-domains {host.domain}
        --max-loras 2 --lora-modules {",".join(adapters)}"""
    with serve(str(model), *flags.split()) as running:
        yield running


def greedy_tokens(server, name, salt):
    image = {"type": "image_url", "image_url": {"url": data_url(saved(quadrants(32, 32)))}}
    body = {"model": name, "messages": [{"role": "user", "content": [image]}], "cache_salt": salt}
    body |= {"max_tokens": 16, "temperature": 0, "ignore_eos": True, "return_token_ids": True}
    response = httpx.post(f"{server.url}/v1/chat/completions", json=body, timeout=120)
    assert response.status_code == 200, response.text
    return tuple(response.json()["choices"][0]["token_ids"])


@pytest.mark.timeout(3600)
def test_1500_conversations_with_images_get_their_due_and_harm_nothing(server, host, tmp_path):
    processes = [(worker["pid"], worker["state"]) for worker in workers(server)]
    replies = [greedy_tokens(server, name, "before") for name in NAMES]
    assert len(set(replies)) == len(NAMES)
    rng = random.Random(int(os.environ.get("FUZZ_SEED", 0)))
    with image_host() as private:
        findings = fuzz_images(
            server.url, Sources(rng, host, private, tmp_path / "a.png"), NAMES, MAX_IMAGES, 1500, rng
        )
    print(f"\n{findings}")
    assert not findings.faults, "\n".join(findings.faults[:20]) + server.log.read_text()[-8000:]
    assert findings.accepted.total() > findings.sent.total() / 3
    assert host.requests and not private.requests
    assert "Traceback" not in server.log.read_text()
    assert [greedy_tokens(server, name, "after") for name in NAMES] == replies
    wait_until_idle(server)
    assert [(worker["pid"], worker["state"]) for worker in workers(server)] == processes
