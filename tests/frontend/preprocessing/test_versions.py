"""One frontend with two models, as it has them during a change."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import httpx
import pytest
from msgspec.structs import replace

from kvrelay.core.protocol.membership import Version
from kvrelay.frontend.preprocessing.served_model import ServedModel
from tests.support.checkpoints import make_checkpoint
from tests.support.clients import Stream, wait_for
from tests.support.held_steps import held_after
from tests.support.threads import sim_cluster

SCRIPT = " ".join(map(str, range(60)))
DIGITS = {"sim_output": "1234", "structured_outputs": {"regex": "[0-9]{4}"}}


@pytest.fixture
def both(tmp_path, monkeypatch):
    """The old model has w0 and w1, and the new one, whose token ids are reversed, has w9."""
    monkeypatch.setattr("secrets.token_bytes", bytes)  # One secret for both.
    file = make_checkpoint(tmp_path / "new") / "tokenizer.json"
    tokenizer = json.loads(file.read_text())
    tokenizer["model"]["vocab"] = {token: 255 - i for token, i in tokenizer["model"]["vocab"].items()}
    file.write_text(json.dumps(tokenizer))
    flags = {"prefill": 0, "sim_token_ms": 4, "model_aliases": "any"}
    with (
        sim_cluster(make_checkpoint(tmp_path / "old"), decode=2, served_model_name="old", **flags) as old,
        sim_cluster(file.parent, served_model_name="new", api_key="next", **flags) as new,
    ):
        replica, membership = old.frontends[0].replica, old.membership
        replica.add_version(1, ServedModel(new.launch.config, new.launch.checkpoint, new.launch.tokenizer_folder))
        membership.workers.append(replace(new.membership.workers[0], id="w9", worker_set=1))
        membership.versions.append(Version(1, 1, new.membership.versions[0].limits))
        old.publish()
        old.on_loop(replica.wait_until_connected(30))
        yield SimpleNamespace(**vars(old), replica=replica)


def ask(server, **body):
    return httpx.post(f"{server.url}/v1/completions", json={"prompt": "Hi", "max_tokens": 400} | body, timeout=60)


def test_each_request_gets_one_models_tokenizer_grammar_and_workers(both):
    with ThreadPoolExecutor(8) as threads:
        replies = list(threads.map(lambda name: ask(both, model=name, **DIGITS).json(), ["old", "new", "any"] * 8))
    assert {it["choices"][0]["text"] for it in replies} == {"1234"}
    assert [it["model"] for it in replies[:2]] == ["old", "new"]
    assert all((it["model"] == "new") == (it["kvrelay"]["decode_worker"] == "w9") for it in replies)
    assert [it["id"] for it in httpx.get(f"{both.url}/v1/models").json()["data"]] == ["new", "any", "old"]
    assert "has 'new' and 'old'" in ask(both, model="third").text


def test_requests_that_name_neither_are_shared_by_load(both):
    streams = [Stream(both, max_tokens=10_000).read(1) for _ in range(6)]
    for stream in streams:
        stream.close()
    assert sorted(stream.chunks[0]["model"] for stream in streams) == ["new"] * 2 + ["old"] * 4


def test_a_stream_of_a_closed_version_moves_only_within_its_set_and_keeps_that_busy(both):
    with held_after(10, both.workers):
        stream = Stream(both, model="old", sim_output=SCRIPT, max_tokens=400).read(1)
        (state,) = both.replica.routers.by_set[0].dispatcher.states.values()
        both.membership.versions[0].is_open = False
        both.membership.workers = [it for it in both.membership.workers if it.id != state.decode_worker]
        both.publish()
        assert both.replica.versions.busy_sets() == [0]
        assert ask(both, max_tokens=1).json()["model"] == "new" and ask(both, model="old").status_code == 404
    report = stream.read().chunks[-1]["kvrelay"]
    assert stream.text == SCRIPT and report["migrations"] == 1 and report["decode_worker"] != "w9"
    assert both.replica.versions.busy_sets() == []


def test_a_request_that_is_still_being_tokenised_keeps_its_set_busy(both, monkeypatch):
    preprocessor, begun, go_on = both.replica.versions.loaded[0].preprocessor, threading.Event(), threading.Event()
    monkeypatch.setattr(preprocessor, "with_defaults", lambda request: (begun.set(), go_on.wait(30), request)[-1])
    with ThreadPoolExecutor(1) as thread:
        reply = thread.submit(ask, both, model="old", prompt="long " * 1000, max_tokens=1)
        assert begun.wait(30)
        both.membership.versions[0].is_open = False
        both.publish()
        assert 0 in both.replica.versions.busy_sets()
        go_on.set()
        assert reply.result().json()["model"] == "old"
    wait_for(lambda: not both.replica.versions.busy_sets())


def test_the_new_key_counts_only_once_its_version_holds(both):
    assert ask(both, model="new", max_tokens=1).status_code == 200
    del both.membership.versions[0], both.membership.workers[:2]
    both.publish()
    assert ask(both, max_tokens=1).status_code == 401 and list(both.replica.versions.loaded) == [1]
