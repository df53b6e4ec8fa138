"""SmolLM2's settings, and then the model itself, change under steady load."""

import os
import subprocess
import time
from functools import partial

import httpx
import pytest
import torch
import yaml
from transformers import AutoModelForCausalLM, AutoTokenizer

from kvrelay.benchmarks.harness.server import serve
from kvrelay.core.checkpoints import hub
from kvrelay.deploy.serve_frontend import FAST_PATH
from tests.deploy.support.nodes import ADDRESS, HEAD, command, needs_namespaces, ray_nodes
from tests.support.changes import applier, processes, steady_load, view
from tests.support.clients import wait_for

SMALL, LARGE = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"
PROMPTS = [
    "The lighthouse keeper counted the ships that passed the northern cape each night, and wrote their names in",
    "Here is a short list of the planets of the solar system, with one fact about each of them, starting with",
]
TOKENS = 24
BODIES = [{"model": "smol", "prompt": it, "max_tokens": TOKENS, "temperature": 0, "ignore_eos": True} for it in PROMPTS]
START = {"model": SMALL, "served-model-name": "smol", "disagg": "always", "kv-blocks": 128, "api-key": ["old", "kept"]}
START |= {"worker-timeout-s": 60, "max-model-len": 1024}

pytestmark = pytest.mark.timeout(2400)


@pytest.fixture(scope="module")
def answers():
    """transformers' own, by model."""
    known = {}
    for name in (SMALL, LARGE):
        hub.fetch_weights(checkpoint := hub.fetch_checkpoint(name))
        model = AutoModelForCausalLM.from_pretrained(checkpoint.path, dtype=torch.float32)
        tokenizer = AutoTokenizer.from_pretrained(checkpoint.path)
        for prompt in PROMPTS:
            ids = tokenizer(prompt, return_tensors="pt")
            output = model.generate(**ids, max_new_tokens=TOKENS, do_sample=False, eos_token_id=None)
            known[prompt, tokenizer.decode(output[0, -TOKENS:], skip_special_tokens=True)] = name
    assert len(known) == 2 * len(PROMPTS)
    return known


def go_through_changes(url, change, answers):
    """`change` returns when it is done, with the cause if it failed."""

    def pids():
        return processes(view(url, "kept"))

    def models(replies):
        return {answers[it.prompt, it.text] for it in replies}

    with steady_load(url, BODIES, key="kept") as replies:
        replies.wait_for_more()
        first = pids()
        assert change({"api-key": ["kept", "new"], "default-thinking": "disabled"}) is None
        assert pids() == first and "error" in view(url, "old") and "workers" in view(url, "new")

        assert change({"max-num-seqs": 8, "block-size": 8}) is None
        assert len(second := pids()) == 2 and not second & first

        assert "Cannot get the model" in change({"model": "HuggingFaceTB/SmolLM2-none"})
        replies.wait_for_more()
        assert pids() == second and models(replies) == {SMALL}

        assert change({"model": LARGE}) is None
        assert len(pids()) == 2 and not pids() & second
        last = replies.wait_for_more(6)[-2:]
        assert models(last) == {LARGE}
        assert all(it.report["prefill_worker"] for it in last)
    by_worker = {(worker, answers[it.prompt, it.text]) for it in replies for worker in it.workers}
    assert len(by_worker) == len({worker for worker, _ in by_worker})
    print(f"{len(replies)} replies, of which the 360M gave {sum(models([it]) == {LARGE} for it in replies)}.")


def by_apply(apply, settings):
    if "none" in settings.get("model", ""):
        return apply(settings, status=1)
    apply(settings)
    return None


def test_on_a_private_ray(answers, tmp_path):
    (file := tmp_path / "start.yaml").write_text(yaml.safe_dump(START))
    with serve(SMALL, "--config", str(file)) as server:
        apply = applier(tmp_path, "--port", server.url.rpartition(":")[2])
        go_through_changes(server.url, partial(by_apply, apply), answers)


@needs_namespaces
@pytest.mark.parametrize("way", ["serve deploy", "apply"])
def test_behind_serve_with_no_spare_device(answers, tmp_path, way):
    args, url = dict(START, frontends=2), f"http://{HEAD}:8000"

    def deploy(settings):
        application = {"name": "kvrelay", "import_path": "kvrelay.deploy.serve_app:build", "args": args | settings}
        options = {"host": "0.0.0.0", "port": 8000, "keep_alive_timeout_s": 620}
        config = {"http_options": options, "applications": [application]}
        (file := tmp_path / "serve.yaml").write_text(yaml.safe_dump(config))
        subprocess.run([command("serve"), "deploy", file], check=True, capture_output=True)
        if (status := wait_for(settled, 900))["status"] == "RUNNING":
            args.update(settings)
            return None
        return status["deployments"]["Rollout"]["message"]

    def settled():
        headers = {"Authorization": f"Bearer {os.environ['RAY_AUTH_TOKEN']}"}
        answer = httpx.get("http://127.0.0.1:8265/api/serve/applications/", headers=headers, timeout=60)
        status = answer.json()["applications"]["kvrelay"]
        time.sleep(0.5)
        return status["status"] in ("RUNNING", "DEPLOY_FAILED") and status

    with ray_nodes(**FAST_PATH, OMP_NUM_THREADS="1") as nodes:
        nodes.add("--num-cpus=0")
        for _ in range(2):
            nodes.add("--num-cpus=1")
        assert deploy({}) is None
        apply = applier(tmp_path, "--ray-address", ADDRESS)
        go_through_changes(url, deploy if way == "serve deploy" else partial(by_apply, apply), answers)
