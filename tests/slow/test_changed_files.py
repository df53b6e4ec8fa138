"""A model's folder is overwritten under a real cluster."""

import json
import os
import signal

import httpx
import pytest
import torch
from safetensors.torch import load_file, save_file

from kvrelay.benchmarks.harness.random_model import write_checkpoint
from kvrelay.benchmarks.harness.server import serve
from tests.deploy.support.nodes import ADDRESS, needs_namespaces, ray_nodes
from tests.support.clients import Stream, member, wait_for, wait_for_restart, workers
from tests.workers.models.tiny_models import save_random

FLAGS = ["--disagg", "always", "--kv-blocks", "64", "--transfer", "tcp"]
SCHEMA = {"type": "object", "properties": {"a": {"type": "boolean"}}, "required": ["a"], "additionalProperties": False}

pytestmark = pytest.mark.timeout(900)


def make_model(folder, model_type):
    write_checkpoint(folder, {"vocab_size": 256})
    save_random(folder, model_type, {"vocab_size": 256})
    return folder


def overwrite(file, content):
    """In place, and with the same size and time."""
    facts = file.stat()
    assert len(content) == facts.st_size
    with file.open("r+b") as opened:
        opened.write(content)
    os.utime(file, ns=(facts.st_atime_ns, facts.st_mtime_ns))


def other_weights(folder):
    tensors = {name: torch.randn_like(tensor) for name, tensor in load_file(folder / "model.safetensors").items()}
    save_file(tensors, other := folder.parent / "other", {"format": "pt"})
    return other.read_bytes()


def reply(server):
    body = {"temperature": 0, "max_tokens": 20, "ignore_eos": True, "cache_salt": os.urandom(4).hex()}
    stream = Stream(server, prompt="The lighthouse keeper counted the ships. " * 2, **body).read()
    assert stream.done
    return stream.text


@pytest.mark.parametrize("model_type", ["llama", "gpt2"])  # The second runs through transformers.
def test_a_worker_that_finds_other_weights_does_not_join_until_they_are_back(tmp_path, model_type):
    weights = make_model(tmp_path / "model", model_type) / "model.safetensors"
    original = weights.read_bytes()
    with serve(str(weights.parent), *FLAGS) as server:
        right, old = reply(server), member(server, "w0")
        overwrite(weights, other_weights(weights.parent))
        assert reply(server) == right
        os.kill(old["pid"], signal.SIGKILL)
        wait_for(lambda: f"{weights} on 127.0.0.1 has changed" in (member(server, "w0")["problem"] or ""), 180)
        assert member(server, "w0")["state"] != "ready" and reply(server) == right
        overwrite(weights, original)
        assert wait_for_restart(server, old, 240)["problem"] is None and reply(server) == right


def test_running_and_restarted_processes_keep_the_tokenizer_that_the_cluster_started_with(tmp_path):
    file = make_model(tmp_path / "model", "llama") / "tokenizer.json"
    with serve(str(file.parent), *FLAGS) as server:
        right, tokenizer = reply(server), json.loads(file.read_text())
        tokenizer["model"]["vocab"] = {token: 255 - i for token, i in tokenizer["model"]["vocab"].items()}
        file.write_text(json.dumps(tokenizer))
        strict = {"type": "json_schema", "json_schema": {"name": "it", "schema": SCHEMA, "strict": True}}
        assert json.loads(Stream(server, response_format=strict, max_tokens=200, seed=1).read().text).keys() == {"a"}
        for old in (member(server, "f0"), member(server, "w1")):
            os.kill(old["pid"], signal.SIGKILL)
            wait_for_restart(server, old)
        assert reply(server) == right
        assert f"{file} has changed" in httpx.get(f"{server.url}/cluster").json()["warning"]


@needs_namespaces
def test_a_new_command_adopts_only_workers_that_have_the_weights_that_are_there_now(tmp_path):
    folder = make_model(tmp_path / "model", "llama")
    flags = [str(folder), *FLAGS, "--ray-address", ADDRESS, "--ingress", "direct", "--port", "8123"]

    def pids_then_kill(server):
        pids = [worker["pid"] for worker in workers(server)]
        server.process.kill()
        wait_for(lambda: not any("ray::Controller" in name for name in nodes.process_names()), 90)
        return pids

    with ray_nodes() as nodes:
        nodes.add("--num-cpus=2", "--include-dashboard=false")
        with serve(*flags) as first:
            before, pids = reply(first), pids_then_kill(first)
        (folder / "model.safetensors").touch()
        with serve(*flags) as second:
            assert pids_then_kill(second) == pids
        overwrite(folder / "model.safetensors", other_weights(folder))
        with serve(*flags) as third:
            assert reply(third) != before and not {worker["pid"] for worker in workers(third)} & set(pids)
