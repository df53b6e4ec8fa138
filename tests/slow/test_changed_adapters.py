"""Adapters are added, overwritten, replaced and removed under load, on real Ray."""

import json
import os
import shutil
import subprocess
import time
from pathlib import Path

import httpx
import psutil
import pytest
import yaml

from kvrelay.benchmarks.harness.server import serve
from kvrelay.core.checkpoints import hub
from kvrelay.deploy.serve_frontend import FAST_PATH
from tests.deploy.support.nodes import HEAD, command, needs_namespaces, ray_nodes
from tests.support.adapters import pinned, quick_adapter
from tests.support.changes import SCRIPTED, applier, processes, steady_load, view
from tests.support.checkpoints import make_checkpoint
from tests.support.clients import kvrelay, wait_for

pytestmark = pytest.mark.timeout(1200)

SETTINGS = {"engine": "sim", "served-model-name": "base", "max-loras": 2, "worker-timeout-s": 60}


def ask(url, model, **body):
    body = {"model": model, "prompt": "The same long prompt. " * 8, "max_tokens": 4} | body
    return httpx.post(f"{url}/v1/completions", json=body, timeout=120, trust_env=False)


def cached_tokens(url, model):
    answer = ask(url, model)
    assert answer.is_success, answer.text
    return answer.json()["usage"]["prompt_tokens_details"]["cached_tokens"]


def listed(url):
    return [it["id"] for it in httpx.get(f"{url}/v1/models", timeout=60, trust_env=False).json()["data"]]


def copies_in(ray_folder):
    return {it.parent.name for it in Path(ray_folder).glob("**/adapters/kvrelay/*/adapter_config.json")}


def private_folder(server):
    """Of the Ray that it has started."""
    words = (word for child in psutil.Process(server.process.pid).children(True) for word in child.cmdline())
    return next(word.partition("=")[2] for word in words if word.startswith("--session_dir="))


def test_apply_changes_them_and_restarts_no_worker_while_they_fit(tmp_path):
    model = make_checkpoint(tmp_path / "model")
    a, b, c = (quick_adapter(tmp_path / name, seed=seed) for seed, name in enumerate("abc"))
    (file := tmp_path / "start.yaml").write_text(yaml.safe_dump(SETTINGS | {"frontends": 2}))
    with serve(str(model), "--config", str(file), "--lora-modules", f"a={a}", f"b={b}") as server:
        url, folder, first_a = server.url, private_folder(server), pinned(a).digest
        apply = applier(tmp_path, "--port", url.rpartition(":")[2])

        def name(status=0, **adapters):
            return apply({"lora-modules": {key: str(it) for key, it in adapters.items()}}, status=status)

        assert "adapters   a, b; 2 slot(s) of rank 16" in server.log.read_text()
        workers = processes(view(url))
        quick_adapter(a, seed=3)  # Before any worker has loaded it.
        assert cached_tokens(url, "a") == 0 < cached_tokens(url, "a") and cached_tokens(url, "b") == 0

        with steady_load(url, [SCRIPTED | {"model": it} for it in ("a", "b", "base")]) as replies:
            endless = {"model": "a", "prompt": "On.", "max_tokens": 40_000, "ignore_eos": True, "stream": True}
            with httpx.stream("POST", f"{url}/v1/completions", json=endless, timeout=120, trust_env=False) as stream:
                next(lines := stream.iter_lines())
                printed = name(a=a, b=b, c=c)
                assert f"adapter a  replaced, from {a}" in printed and "adapter c  added" in printed
                assert "adapter b" not in printed and "This restarts nothing." in printed
                assert listed(url) == ["base", "a", "b", "c"]
                assert cached_tokens(url, "a") == 0 == cached_tokens(url, "c") and cached_tokens(url, "b")

                second_a, _ = pinned(a).digest, quick_adapter(a, seed=4)
                name(a=a, b=b, c=c)
                assert first_a in copies_in(folder)  # Only the open stream has it.
                assert all("error" not in line for _, line in zip(range(200), lines, strict=False))

            third_a = pinned(a).digest
            assert "adapter c  removed" in name(a=a, b=b)
            assert ask(url, "c").status_code == 404 and not {first_a, second_a} & copies_in(folder)
            shutil.rmtree(c)
            assert "adapter c  added" in apply(None, "--undo") and cached_tokens(url, "c")

            assert "use_dora" in name(status=1, a=a, b=b, d=quick_adapter(tmp_path / "d", use_dora=True))
            assert listed(url) == ["base", "a", "b", "c"] and processes(view(url)) == workers

            printed = name(a=a, b=b, e=quick_adapter(tmp_path / "e", rank=32))
            assert "2 of rank 16 -> 2 of rank 32" in printed and "This replaces 2 worker(s)" in printed
            shutil.rmtree(a)
            assert third_a in copies_in(folder) and ask(url, "e").is_success
            apply({"max-num-seqs": 8})  # The new workers find only the copy.
            assert {it.model for it in replies.wait_for_more(12)} == {"a", "b", "base"}


def test_a_real_model_loads_the_pinned_content_whatever_happens_to_the_folder(tmp_path):
    """With one slot, each change of adapter is a load."""
    hub.fetch_weights(base := hub.fetch_checkpoint("HuggingFaceTB/SmolLM2-135M-Instruct"))
    a, b = (quick_adapter(tmp_path / name, base.path, seed=seed) for seed, name in enumerate("ab"))
    flags = "--prefill", "0", "--max-loras", "1", "--kv-blocks", "64", "--lora-modules", f"a={a}"
    with serve(base.name, *flags, timeout_s=600) as server:
        apply = applier(tmp_path, "--port", server.url.rpartition(":")[2])

        def first_logprob(model):
            answer = ask(server.url, model, prompt="The sky is", temperature=0, logprobs=1, max_tokens=1)
            assert answer.is_success, answer.text
            return answer.json()["choices"][0]["logprobs"]["token_logprobs"][0]

        shutil.copytree(a, original := tmp_path / "original")
        shutil.copytree(b, a, dirs_exist_ok=True)
        before = first_logprob("a")
        apply({"lora-modules": {"a": str(a), "original": str(original)}})
        for folder in a, original:
            shutil.rmtree(folder)
        assert first_logprob("a") != before == first_logprob("original") != first_logprob(base.name)
        status = kvrelay("status", "--url", server.url).stdout
        assert "Adapters (2)" in status and "1 of 1" in status


@needs_namespaces
def test_a_new_serve_config_does_the_same_and_a_node_without_the_folder_is_named(tmp_path):
    a, b = quick_adapter(tmp_path / "a"), quick_adapter(tmp_path / "private/b", seed=1)
    args, url = (
        SETTINGS | {"model": str(make_checkpoint(tmp_path / "model")), "no-api-key": True},
        f"http://{HEAD}:8000",
    )

    def deploy(**adapters):
        own = args | {"lora-modules": {key: str(it) for key, it in adapters.items()}, "decode-labels": "role=worker"}
        application = {"name": "kvrelay", "import_path": "kvrelay.deploy.serve_app:build", "args": own}
        config = {"http_options": {"host": "0.0.0.0", "port": 8000}, "applications": [application]}
        (file := tmp_path / "serve.yaml").write_text(json.dumps(config))
        subprocess.run([command("serve"), "deploy", file], check=True, capture_output=True)
        status = wait_for(settled, 600)
        return None if status["status"] == "RUNNING" else status["deployments"]["Rollout"]["message"]

    def settled():
        time.sleep(0.5)
        headers = {"Authorization": f"Bearer {os.environ['RAY_AUTH_TOKEN']}"}
        answer = httpx.get("http://127.0.0.1:8265/api/serve/applications/", headers=headers, timeout=60)
        status = answer.json()["applications"]["kvrelay"]
        return status["status"] in ("RUNNING", "DEPLOY_FAILED") and status

    with ray_nodes(**FAST_PATH) as nodes:
        nodes.add("--num-cpus=0")
        lacking = nodes.add("--num-cpus=1", "--labels=role=worker", hidden=b.parent)
        assert deploy(a=a) is None and cached_tokens(url, "a") == 0
        workers = processes(view(url))
        with steady_load(url, [SCRIPTED | {"model": "a"}]) as replies:
            assert f"on the node {lacking}, the folder {b} is missing" in deploy(a=a, b=b)
            assert listed(url) == ["base", "a"]
            quick_adapter(a, seed=2)
            assert deploy(a=a, c=a) is None and listed(url) == ["base", "a", "c"]
            replies.wait_for_more()
        assert cached_tokens(url, "a") == 0 and processes(view(url)) == workers
        subprocess.run([command("serve"), "shutdown", "--yes"], check=True, capture_output=True)
        wait_for(lambda: not copies_in(nodes.folder), 120)
