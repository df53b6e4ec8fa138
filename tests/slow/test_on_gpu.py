"""What only a card of 80 GB shows: whole models against transformers, and a replaced worker's memory.

Run it with `pytest --noconftest`, since conftest.py turns Triton's interpreter on.
"""

import os
import signal
import time

import pytest
import torch

from kvrelay.benchmarks.gpu.setup import Setup
from kvrelay.benchmarks.harness.load import run_streams
from kvrelay.benchmarks.harness.random_model import LLAMA_8B, write_checkpoint
from kvrelay.core.checkpoints.checkpoint import Checkpoint
from kvrelay.core.config import ServeConfig
from kvrelay.workers.startup.rank import Rank
from kvrelay.workers.startup.warmup import made_up_sequences
from kvrelay.workers.tensors.shard import WHOLE
from tests.support.changes import applier, steady_load, view
from tests.support.clients import wait_for
from tests.workers.models.test_models import GENERIC, NATIVE
from tests.workers.models.tiny_families import FAMILIES
from tests.workers.models.tiny_models import save_random

pytestmark = pytest.mark.skipif(
    os.environ.get("TRITON_INTERPRET") == "1" or not torch.cuda.is_available(), reason="it needs a GPU and --noconftest"
)

MODELS = NATIVE | GENERIC | FAMILIES


@pytest.mark.parametrize(
    ("name", "dtype"),
    [(name, "float32") for name in MODELS]
    + [(name, dtype) for name in ("qwen2", "gemma 3") for dtype in ("bfloat16", "float16")],
)
def test_logits_match_transformers_on_the_cpu(name, dtype, tmp_path):
    stock = save_random(tmp_path, *MODELS[name])
    config = ServeConfig(model="m", device="cuda", dtype=dtype, disagg="never", max_num_batched_tokens=64)
    rank = Rank(config, Checkpoint.from_folder(tmp_path), None, WHOLE)
    for stage in (rank.load, rank.warm_up, lambda: rank.start(64, "127.0.0.1", b"secret")):
        rank.submit(stage).result()
    a, b = made_up_sequences([41, 15], rank.runner)
    steps = [[(a, 0, 13), (b, 0, 12)], [(b, 12, 13), (a, 13, 39)], [(a, 39, 40), (b, 13, 14)], [(a, 40, 41)]]
    with torch.inference_mode():
        for step in steps:
            logits = rank.runner.forward(tuple(it.chunk(start, end, True) for it, start, end in step)).float().cpu()
            expected = torch.stack([stock(torch.tensor([it.tokens[:end]])).logits[0, -1] for it, _, end in step])
            if dtype == "float32":
                torch.testing.assert_close(logits, expected, atol=5e-4, rtol=1e-4)
            else:
                assert ((logits - expected).norm(dim=1) < 0.15 * expected.norm(dim=1)).all()


@pytest.fixture
def setup(tmp_path):
    """With a small host tier, since the time to pin a default one grows with the machine's memory."""
    return Setup("cuda", "bfloat16", LLAMA_8B, write_checkpoint(tmp_path, LLAMA_8B), ("--kv-host-gb", "4"))


def ready(server):
    return {it["role"]: it for it in view(server.url)["workers"] if it["state"] == "ready"}


def hand_off(setup, server, seed):
    (prompt,) = setup.prompts(seed, 1, 1024)
    report = run_streams(server.url, [prompt], 4).replies[0].report()
    return report["transport"] == "nixl" and report["transferred_tokens"] == 1024


def test_a_killed_worker_comes_back_though_its_peer_had_mapped_its_pool(setup):
    """The two pools fill the card, so there is no room for a new one until the old one is freed."""
    with setup.serve_hand_off() as server:
        assert hand_off(setup, server, "first")
        for role in ("prefill", "decode"):
            os.kill(pid := ready(server)[role]["pid"], signal.SIGKILL)
            wait_for(lambda role=role, pid=pid: ready(server).get(role, {"pid": pid})["pid"] != pid, 70)
            wait_for(lambda: hand_off(setup, server, str(time.monotonic())), 10)


def test_workers_that_fill_a_card_are_replaced_under_load(setup, tmp_path):
    bodies = [{"prompt": it, "max_tokens": 64, "ignore_eos": True} for it in setup.prompts("load", 4, 1024)]
    with setup.serve_hand_off() as server, steady_load(server.url, bodies) as replies:
        replies.wait_for_more()
        before = ready(server)
        print(applier(tmp_path, "--port", server.url.rpartition(":")[2])({"max-num-seqs": 128}))
        replies.wait_for_more()
        after = ready(server)
        print(f"{len(replies)} replies. Before: {before}. After: {after}.")
        assert all(after[role]["pid"] != before[role]["pid"] for role in ("prefill", "decode"))
        assert hand_off(setup, server, "last")
