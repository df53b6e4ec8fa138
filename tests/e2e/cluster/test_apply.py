"""`kvrelay apply` on a real cluster."""

import httpx

from kvrelay.benchmarks.chaos.changed_files import write_model
from kvrelay.benchmarks.harness.random_model import TINY_LLAMA, write_checkpoint
from kvrelay.benchmarks.harness.server import serve
from tests.support.changes import SCRIPTED, applier, processes, steady_load, view
from tests.support.clients import kvrelay, wait_for


def test_settings_keys_and_the_model_change_under_load_and_no_request_fails(tiny_model, tmp_path):
    other = str(write_checkpoint(tmp_path / "other", TINY_LLAMA | {"vocab_size": 300}))
    flags = ["--engine", "sim", "--disagg", "always", "--sim-token-ms", "4", "--api-key", "old", "kept"]
    with serve(tiny_model, *flags) as server, steady_load(server.url, key="kept") as replies:
        apply, first = applier(tmp_path, "--port", server.url.rpartition(":")[2]), view(server.url, "kept")

        def status_with(key):
            return httpx.post(f"{server.url}/v1/completions", json=SCRIPTED, headers={"x-api-key": key}).status_code

        said = apply({"api-key": ["kept", "secret-new"], "disagg": "auto"})
        assert "restarts nothing" in said and "always -> auto" in said and "secret-new" not in said
        assert (status_with("old"), status_with("secret-new")) == (401, 200)

        said = apply({"api-key": ["kept", "never"], "max-model-len": 4096, "kv-blocks": 4}, status=1)
        assert "does not fit a KV pool" in said and "The old settings serve on" in said
        assert status_with("never") == 401 and processes(view(server.url, "kept")) == processes(first)

        said = apply({"model": other, "disagg": "always"})
        assert "replaces 2 worker(s)" in said and "will get 404" in said
        wait_for(lambda: view(server.url, "kept")["change"] is None)  # The frontend is told as the command is.
        now = view(server.url, "kept")
        assert now["model"] == other and not processes(now) & processes(first)
        assert sorted(it["role"] for it in now["workers"]) == ["decode", "prefill"]
        assert processes(now, "frontends") == processes(first, "frontends")
        replies.wait_for_more()
        old_ids = {worker["id"] for worker in first["workers"]}
        assert all(it.workers <= old_ids if it.model == tiny_model else not it.workers & old_ids for it in replies)
        assert {it.model for it in replies} == {tiny_model, other}
        assert "Traceback" not in server.log.read_text()


def test_a_draft_model_is_replaced_only_when_its_files_have_changed(tmp_path):
    model, draft = write_model(tmp_path / "model"), write_model(tmp_path / "draft")
    flags = ["--device", "cpu", "--prefill", "0", "--kv-blocks", "64", "--speculative-model", str(draft.parent)]
    with serve(str(model.parent), *flags) as server:
        apply = applier(tmp_path, "--port", server.url.rpartition(":")[2])
        again = {"speculative-model": str(draft.parent)}
        assert f"speculation from {draft.parent} (draft)" in server.log.read_text()
        assert "restarts nothing" in apply(again)

        draft.write_bytes(draft.read_bytes()[:-4] + bytes(4))
        assert f"--speculative-model: {draft} on" in apply({"max-num-seqs": 4}, status=1)
        assert "replaces 1 worker(s)" in apply(again)
        assert httpx.post(f"{server.url}/v1/completions", json={"prompt": "a", "max_tokens": 8}).is_success


def test_apply_says_what_is_wrong_before_it_looks_for_a_cluster(tmp_path):
    assert "either --config FILE or --undo" in kvrelay("apply", status=1).stderr
    apply = applier(tmp_path)
    assert "Unknown key 'api-kye'" in apply({"api-kye": "a"}, status=1)
    assert "No cluster named 'other'" in apply({"name": "other"}, status=1)
