"""Adapters that peft wrote, against peft's greedy tokens."""

import shutil
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import cache
from types import SimpleNamespace

import httpx
import pytest
from safetensors.numpy import load_file, save_file

from kvrelay.benchmarks.harness.server import serve
from tests.deploy.support.nodes import needs_namespaces
from tests.e2e.cluster.test_speculation import post
from tests.real_vllm.test_parallel import on_two_nodes
from tests.support.adapters import load_base, peft_adapter, peft_greedy, peft_model
from tests.support.changes import applier
from tests.support.clients import Stream, wait_for, wait_until_idle, workers

pytestmark = pytest.mark.timeout(1200)

BASE, COUNT, CACHED = "smollm", 10, 32
ADAPTERS = {
    "wide": {"rank": 12},
    "narrow": {"rank": 4, "use_rslora": True, "rank_pattern": {"v_proj": 2}, "alpha_pattern": {r"layers\.1\d\..*": 3}},
    "changing": {"rank": 8, "target_modules": ["q_proj", "v_proj", "down_proj"]},
    "successor": {"rank": 8},
}


@pytest.fixture(scope="module")
def scene(smollm, prompts, engine_flags, tmp_path_factory):
    folder, base = tmp_path_factory.mktemp("adapters"), load_base(smollm.path)
    folders = {
        name: peft_adapter(folder / name, base, seed=seed, deviation=0.08, **options)
        for seed, (name, options) in enumerate(ADAPTERS.items())
    }
    reference, prompt = peft_model(base, folders), prompts[-1]
    expected = cache(lambda name: peft_greedy(reference, None if name == BASE else name, prompt, COUNT))
    assert len({tuple(expected(name)) for name in [BASE, *ADAPTERS]}) == 1 + len(ADAPTERS)
    # kvrelay knows these names from models with a vision tower, and vLLM's Llama does not.
    weights = shutil.copytree(folders["wide"], folder / "misnamed") / "adapter_model.safetensors"
    save_file({it.replace(".layers.", ".language_model.layers."): x for it, x in load_file(weights).items()}, weights)
    modules = ",".join(f"{name}={folder / name}" for name in ("wide", "narrow", "changing", "misnamed"))
    flags = [*engine_flags, *f"--served-model-name {BASE} --block-size 32 --kv-blocks 96".split()]
    flags += ["--lora-modules", modules]
    return SimpleNamespace(folder=folder, modules=modules, flags=flags, prompt=prompt, expected=expected)


def ask_together(server, scene, names, salt):
    """Each reply's tokens, cached tokens and report."""

    def ask(name):
        reply = post(server, model=name, prompt=scene.prompt, max_tokens=COUNT, ignore_eos=True, cache_salt=salt)
        cached = reply["usage"]["prompt_tokens_details"]["cached_tokens"]
        return SimpleNamespace(outcome=(reply["choices"][0]["token_ids"], cached), report=reply["kvrelay"])

    with ThreadPoolExecutor(len(names)) as threads:
        return list(threads.map(ask, names))


def outcomes(server, scene, names, salt):
    return [reply.outcome for reply in ask_together(server, scene, names, salt)]


def check_that_a_failed_load_harms_no_other_request(server, scene):
    pids = [it["pid"] for it in workers(server)]
    failed = httpx.post(f"{server.url}/v1/completions", json={"model": "misnamed", "prompt": "Hi"}, timeout=240)
    assert failed.status_code == 500 and "'misnamed' could not be loaded" in failed.text
    wait_for(lambda: "none of its tensors" in server.log.read_text())
    assert outcomes(server, scene, ["wide"], uuid.uuid4().hex) == [(scene.expected("wide"), 0)]
    assert [it["pid"] for it in wait_until_idle(server)] == pids


@needs_namespaces
def test_each_node_gets_the_files_and_each_rank_is_routed_by_its_adapters_cache(smollm, scene):
    with on_two_nodes(str(smollm.path), *scene.flags, "--data-parallel-size", "2") as server:
        names, salt = ["wide", "narrow", "changing", BASE], uuid.uuid4().hex
        firsts = ask_together(server, scene, names, salt)
        assert [it.outcome for it in firsts] == [(scene.expected(name), 0) for name in names]
        assert len({it.report["decode_worker"] for it in firsts}) == 2
        for name in names:
            assert outcomes(server, scene, [name], salt) == [(scene.expected(name), CACHED)]


def test_an_adapter_is_cut_across_three_ranks_which_all_get_over_a_failed_load(smollm, scene):
    with serve(str(smollm.path), *scene.flags, "--prefill", "0", "-tp", "3", timeout_s=900) as server:
        check_that_a_failed_load_harms_no_other_request(server, scene)


@pytest.fixture(scope="module")
def server(smollm, scene):
    flags = ["--max-loras", "2", "--max-lora-rank", "12", "--disagg", "always"]
    with serve(str(smollm.path), *scene.flags, *flags, timeout_s=900) as server:
        yield server


def test_two_adapters_and_the_base_model_give_pefts_tokens_across_a_hand_off_and_from_the_cache(server, scene):
    names, salt = ["wide", BASE, "narrow"], uuid.uuid4().hex
    for hits in (0, CACHED):
        replies = ask_together(server, scene, names, salt)
        assert [it.outcome for it in replies] == [(scene.expected(name), hits) for name in names]
        assert {it.report["transferred_tokens"] for it in replies} == {len(scene.prompt) - hits}


def test_more_adapters_than_slots_take_turns(server, scene):
    names = ["wide", "narrow", "changing", BASE]
    assert outcomes(server, scene, names, uuid.uuid4().hex) == [(scene.expected(name), 0) for name in names]


def test_the_base_model_is_itself_in_a_batch_with_the_adapter_of_any_slot(server, scene):
    for name in ("wide", "narrow"):
        body = {"model": name, "prompt": scene.prompt, "max_tokens": 1500, "ignore_eos": True}
        with closing(Stream(server, **body).read(1)):
            assert outcomes(server, scene, [BASE], uuid.uuid4().hex) == [(scene.expected(BASE), 0)]


def test_an_adapter_that_vllm_cannot_load_fails_its_request_alone(server, scene):
    check_that_a_failed_load_harms_no_other_request(server, scene)


def test_an_adapter_that_is_replaced_under_its_old_name_gets_neither_old_weights_nor_old_kv(server, scene, tmp_path):
    salt, pids = uuid.uuid4().hex, [it["pid"] for it in workers(server)]
    for hits in (0, CACHED):
        assert outcomes(server, scene, ["changing"], salt) == [(scene.expected("changing"), hits)]
    shutil.copytree(scene.folder / "successor", scene.folder / "changing", dirs_exist_ok=True)
    applier(tmp_path, "--url", server.url)({"lora-modules": scene.modules})
    for hits in (0, CACHED):
        assert outcomes(server, scene, ["changing"], salt) == [(scene.expected("successor"), hits)]
    assert [it["pid"] for it in workers(server)] == pids
