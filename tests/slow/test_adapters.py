"""SmolLM2 in float32 through `kvrelay serve`, with adapters that peft wrote, against peft's greedy tokens."""

import shutil
import uuid
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import httpx
import pytest

from kvrelay.benchmarks.harness.server import serve
from tests.deploy.support.timed_faults import Brake
from tests.e2e.cluster.test_speculation import post
from tests.support.adapters import load_base, peft_adapter, peft_greedy, peft_model
from tests.support.changes import applier
from tests.support.clients import kvrelay, wait_for, wait_until_idle, workers

BASE, COUNT = "smollm", 12
FLAGS = "--dtype float32 --device cpu --disagg always --block-size 16 --kv-blocks 96 --max-loras 2"
FLAGS += f" --served-model-name {BASE}"
ADAPTERS = {
    "wide": {"rank": 16},
    "narrow": {"rank": 4, "use_rslora": True, "rank_pattern": {"v_proj": 2}, "alpha_pattern": {r"layers\.1\d\..*": 3}},
    "third": {"rank": 8, "target_modules": ["q_proj", "v_proj", "down_proj"]},
    "changing": {"rank": 8},
    "successor": {"rank": 8},
}
NAMED = ("wide", "narrow", "third", "changing")


@pytest.fixture(scope="module")
def scene(smollm, prompts, tmp_path_factory):
    folder, base = tmp_path_factory.mktemp("adapters"), load_base(smollm.path)
    folders = {
        name: peft_adapter(folder / name, base, seed=seed, deviation=0.1, **options)
        for seed, (name, options) in enumerate(ADAPTERS.items())
    }
    reference, prompt = peft_model(base, folders), prompts[-1]
    expected = {name: peft_greedy(reference, name, prompt, COUNT) for name in ADAPTERS}
    expected[BASE] = peft_greedy(reference, None, prompt, COUNT)
    assert len(set(map(tuple, expected.values()))) == len(expected), "some adapters are too weak to tell apart"
    modules, brake = ",".join(f"{name}={folders[name]}" for name in NAMED), Brake(folder)
    with serve(str(smollm.path), *FLAGS.split(), "--lora-modules", modules, env=brake.env) as server:
        yield SimpleNamespace(
            server=server, folders=folders, modules=modules, prompt=prompt, expected=expected, brake=brake
        )
        wait_until_idle(server)


def ask_together(scene, names, salt):
    def ask(name):
        return post(scene.server, model=name, prompt=scene.prompt, max_tokens=COUNT, ignore_eos=True, cache_salt=salt)

    with ThreadPoolExecutor(len(names)) as threads:
        return list(threads.map(ask, names))


def tokens(reply):
    return reply["choices"][0]["token_ids"]


def cached(reply):
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def test_two_adapters_and_the_base_model_give_pefts_tokens_across_a_hand_off_and_from_the_cache(scene):
    names, salt = ("wide", BASE, "narrow"), uuid.uuid4().hex
    expected = [scene.expected[name] for name in names]
    for hits in (0, 48):
        wait_until_idle(scene.server)
        with ThreadPoolExecutor(1) as thread, scene.brake.apply(len(scene.prompt) + 1):
            asking = thread.submit(ask_together, scene, names, salt)
            wait_for(lambda: workers(scene.server)[1]["running"] == len(names), 120)  # They share a batch.
            scene.brake.release()
            replies = asking.result()
        assert [(it["model"], tokens(it), cached(it)) for it in replies] == [
            (name, own, hits) for name, own in zip(names, expected, strict=True)
        ]
        assert hits or all(it["kvrelay"]["prefill_worker"] == "w0" for it in replies)


def test_no_adapter_gets_the_kv_of_another_or_of_the_base_model(scene):
    salt = uuid.uuid4().hex
    for name in (BASE, "wide", "narrow"):
        (reply,) = ask_together(scene, [name], salt)
        assert (tokens(reply), cached(reply)) == (scene.expected[name], 0)


def test_more_adapters_than_slots_take_turns(scene):
    names = [*NAMED, BASE, *reversed(NAMED)]
    replies = ask_together(scene, names, uuid.uuid4().hex)
    assert [tokens(it) for it in replies] == [scene.expected[name] for name in names]


def test_an_adapter_that_is_replaced_under_its_old_name_gets_no_old_kv(scene, tmp_path):
    server, salt = scene.server, uuid.uuid4().hex
    pids = [it["pid"] for it in workers(server)]
    for hits in (0, 48):
        (reply,) = ask_together(scene, ["changing"], salt)
        assert (tokens(reply), cached(reply)) == (scene.expected["changing"], hits)
    shutil.copytree(scene.folders["successor"], scene.folders["changing"], dirs_exist_ok=True)
    applier(tmp_path, "--port", server.url.rpartition(":")[2])({"lora-modules": scene.modules})
    for hits in (0, 48):
        (reply,) = ask_together(scene, ["changing"], salt)
        assert (tokens(reply), cached(reply)) == (scene.expected["successor"], hits)
    assert [it["pid"] for it in workers(server)] == pids
    assert {it["id"] for it in httpx.get(f"{server.url}/v1/models").json()["data"]} == {BASE, *NAMED}


def test_an_adapter_that_is_not_supported_stops_the_start(smollm, tmp_path):
    dora = peft_adapter(tmp_path, smollm.path, use_dora=True, target_modules=["q_proj"])
    done = kvrelay("serve", str(smollm.path), "--port", "0", "--lora-modules", f"dora={dora}", status=1)
    assert "use_dora" in done.stderr
