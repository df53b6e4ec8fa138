"""GET /requests/{id}."""

import asyncio
import json
import socket
from urllib.parse import quote

import jsonschema
import pytest

from kvrelay.frontend.monitoring import journal, peers
from kvrelay.frontend.monitoring.reply_models import RequestRecord
from kvrelay.frontend.monitoring.requests.archive import Archive
from tests.frontend.monitoring.scrapes import complete, through
from tests.frontend.monitoring.tenants import ask, key, stalled_stream
from tests.support.clients import wait_for


def look_up(cluster, tenant, wanted, frontend=0):
    return through(cluster, frontend, f"/requests/{quote(wanted, safe='')}", **key(tenant))


def found(*arguments):
    return look_up(*arguments).json().get("requests", [])


def test_either_id_finds_a_request_through_any_frontend_with_no_flag(serve, patient_monitors):
    cluster = serve(frontends=2, disagg="always")
    reply = complete(cluster, 1, "hush " * 8, sim_output="quiet")
    report, api = reply.json()["kvrelay"], through(cluster, 0, "/openapi.json").json()
    schema = api["paths"]["/requests/{id}"]["get"]["responses"]["200"]["content"]["application/json"]["schema"]
    for frontend in 0, 1:
        for wanted in reply.headers["x-request-id"], reply.json()["id"]:
            answer = through(cluster, frontend, f"/requests/{wanted}")
            (record,) = answer.json()["requests"]
            assert (record["frontend"], record["status"], record["prompt_tokens"]) == ("f1", 200, 40)
            assert all(record[name] == report[name] for name in report.keys() - {"transport", "transferred_tokens"})
            assert "hush" not in answer.text and "quiet" not in answer.text
    jsonschema.validate(answer.json(), schema | {"components": api["components"]})


def test_a_tenant_finds_only_its_own_and_cannot_tell_that_others_exist(shared):
    cluster = shared()
    unused = look_up(cluster, "coding", "job-7")
    others = ask(cluster, "evals", 1, id="job-7"), ask(cluster, "evals", 0, id="job-7", max_tokens=[])
    ask(cluster, "nobody", 1, id="job-7")
    for wanted in "job-7", others[0].json()["id"]:
        answer = look_up(cluster, "coding", wanted)
        assert (answer.status_code, answer.text) == (404, unused.text)
    ask(cluster, "coding", 1, id="job-7")
    seen = {name: [(it["tenant"], it["status"]) for it in found(cluster, name, "job-7")] for name in ("coding", "ops")}
    assert seen["coding"] == [("coding", 200)] and len(found(cluster, "evals", "job-7")) == 2
    assert sorted(seen["ops"], key=str) == [("coding", 200), ("evals", 200), ("evals", 400), (None, 401)]
    assert look_up(cluster, "nobody", "job-7").status_code == 401


def test_ids_with_slashes_are_told_apart_and_other_text_finds_nothing(shared):
    cluster, ids = shared(), ["a/b", "a//b", "a/b/", "/a/b", "x/requests/y", "Zm9v+=", "z" * 128]
    for request_id in ids:
        ask(cluster, "coding", 1, id=request_id)
    assert [[it["id"] for it in found(cluster, "coding", wanted)] for wanted in ids] == [[it] for it in ids]
    for path in "z" * 129, "%ff%00", "%F0%9F%8C%8A", "":
        assert through(cluster, 0, f"/requests/{path}", **key("ops")).status_code == 404


def test_a_request_that_still_runs_is_found(shared):
    cluster = shared()
    with stalled_stream(cluster, "evals", tokens=3) as stream:
        chunks = stream.iter_lines()
        reply_id = json.loads(next(it for it in chunks if it.startswith("data: "))[6:])["id"]
        for frontend in 0, 1:
            (record,) = found(cluster, "evals", reply_id, frontend)
            assert (record["outcome"], record["id"]) == ("running", stream.headers["x-request-id"])
            assert record["output_tokens"] > 0 and not found(cluster, "coding", record["id"], frontend)
    wait_for(lambda: [it["outcome"] for it in found(cluster, "evals", reply_id)] == ["cancelled"])


def test_a_flood_of_refusals_displaces_only_its_own_kind(shared, monkeypatch):
    monkeypatch.setattr(journal, "NUM_ADMITTED", 8)
    monkeypatch.setattr(journal, "NUM_OTHERS", 8)
    cluster = shared(frontends=1)
    ask(cluster, "evals", id="served"), ask(cluster, "coding", id="refused", max_tokens=[])
    for _ in range(25):
        ask(cluster, "evals", id="flood", max_tokens=[]), ask(cluster, "nobody", id="flood")
    assert len(found(cluster, "ops", "served")) == len(found(cluster, "ops", "refused")) == 1
    assert 0 < len(found(cluster, "ops", "flood")) < 8


@pytest.mark.parametrize("num_tenants", [1, 7, 3000])
def test_the_archive_is_bounded_and_a_quiet_tenant_keeps_its_few(num_tenants):
    archive = Archive(1000)
    archive.add((0.0, RequestRecord("rare", "chat", "ok", tenant="quiet")))
    for number in range(5000):
        archive.add((number, RequestRecord("same", "chat", "ok", tenant=str(number % num_tenants))))
    kept = [at for at, _ in archive.find("same", None)]
    assert 930 < len(kept) <= 1000 and max(kept) == 4999
    assert num_tenants > 1000 or list(archive.find("rare", "quiet"))


def test_a_repeated_id_gives_the_newest_few(shared):
    cluster = shared()
    for number in range(journal.NUM_FOUND + 4):
        ask(cluster, "coding", int(number % 12 == 0), id="same", max_tokens=1 + number)
    ages = [record["age_s"] for record in found(cluster, "coding", "same", 1)]
    assert len(ages) == journal.NUM_FOUND and ages == sorted(ages)


def test_a_silent_frontend_is_not_taken_for_one_that_has_nothing(shared, monkeypatch):
    cluster = shared()
    ask(cluster, "coding", 0, id="here"), ask(cluster, "coding", 1, id="there")
    with socket.create_server(("127.0.0.1", 0)) as frozen:
        monkeypatch.setattr(peers, "PATIENCE_S", 0.05)
        cluster.membership.frontends[1].peer_address = f"tcp://127.0.0.1:{frozen.getsockname()[1]}"
        cluster.publish()
        assert look_up(cluster, "coding", "there").status_code == 503
        assert look_up(cluster, "coding", "here").json()["is_complete"] is False


def test_one_tenants_flood_of_lookups_does_not_delay_anothers(shared):
    monitor, order = (cluster := shared()).frontends[0].replica._monitor, []

    async def one(tenant):
        await monitor.look_up("id", tenant)
        order.append(tenant)

    async def flood():
        await asyncio.gather(*map(one, ["evals"] * 100 + ["coding"]))

    cluster.on_loop(flood())
    assert order.index("coding") < 50
