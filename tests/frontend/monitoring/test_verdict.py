"""/health, /status, the metrics and `kvrelay status` give one verdict. test_page.py holds the page to it."""

from concurrent.futures import Future

import pytest
from msgspec.structs import replace

from kvrelay.core.process import background
from kvrelay.core.protocol.membership import Member
from tests.cli.scripted import kvrelay
from tests.frontend.monitoring.scrapes import Scrape, each_verdict, through
from tests.support.clients import wait_for

pytestmark = pytest.mark.usefixtures("patient_monitors")


def agreed_status(cluster):
    status, health = (through(cluster, 0, path) for path in ("/status", "/health"))
    status, printed = status.json(), kvrelay("status", "--url", cluster.url)
    serves = status["verdict"] in ("ready", "degraded")
    assert (health.status_code, printed.exit_code, Scrape(cluster)("ready")) == ((200, 0, 1) if serves else (503, 1, 0))
    assert status["problem"] == (None if serves else health.json()["error"]["message"])
    assert status["verdict"].replace("_", " ") in printed.stdout.split("open request")[0]
    return status


def test_all_agree_on_each_verdict(serve):
    cluster = serve(decode=2, served_model_name="m")
    for verdict in each_verdict(cluster):
        assert agreed_status(cluster)["verdict"] == verdict


def test_a_frontend_whose_background_task_has_died_is_unfit(serve, monkeypatch):
    monkeypatch.setattr(background, "failure", Future())
    cluster = serve(prefill=0)

    async def break_the_socket():
        peers = cluster.frontends[0].replica._monitor._peers
        peers._server.recv_multipart = None
        await peers.ask(peers.address)  # It answers this one, and fails as it waits for the next.

    assert agreed_status(cluster)["verdict"] == "ready"
    cluster.on_loop(break_the_socket())
    wait_for(background.failure.done)
    assert "'answering other frontends' died" in agreed_status(cluster)["problem"]


def test_a_frontend_that_refuses_requests_is_draining_before_the_controller_says_so(serve):
    cluster = serve(prefill=0)
    cluster.on_loop(cluster.frontends[0].replica.finish_requests())
    assert agreed_status(cluster)["verdict"] == "draining"


def test_it_is_degraded_from_a_workers_death_until_its_successor_has_spoken(serve):
    cluster = serve(prefill=0, decode=3)
    membership = cluster.membership
    successor = replace(membership.workers.pop(), id="w1", restarts=1)
    cluster.publish()
    cluster.workers[1].loop.stop()
    wait_for(lambda: through(cluster, 0, "/status").json()["outage"] == "Lost: w1.")
    for changes, outage in [
        ({"state": "lost", "problem": "its process died"}, "Lost: w1."),
        ({"state": "starting", "restarts": 1, "pid": 1}, "Restarting: w1."),
        ({"state": "ready", "problem": None}, "Not heard from: w1."),
    ]:
        worker = membership.workers[1] = replace(membership.workers[1], **changes)
        cluster.publish()
        status = agreed_status(cluster)
        assert (status["verdict"], status["outage"]) == ("degraded", outage)
        assert through(cluster, 0, "/cluster").json()["workers"][1]["problem"] == worker.problem
    membership.workers[1] = successor
    cluster.publish()
    wait_for(lambda: through(cluster, 0, "/status").json()["verdict"] == "ready")


@pytest.mark.parametrize(
    ("changes", "outage"),
    [
        ({"state": "lost", "problem": "its process died"}, "Lost: f1."),
        ({"state": "starting", "restarts": 1}, "Restarting: f1."),
        ({"peer_address": ""}, None),  # Silent.
        (None, "Frontends running: 1 of 2."),  # Ray Serve's leave the list.
    ],
)
def test_a_frontend_that_is_down_degrades_it(serve, changes, outage):
    cluster = serve(frontends=2, prefill=0)
    seats = cluster.membership.frontends
    seats[1:] = [replace(seats[1], **changes)] if changes else []
    cluster.publish()
    status = through(cluster, 0, "/status").json()
    assert (status["verdict"], status["outage"]) == ("degraded", outage)
    assert [it["problem"] for it in status["cluster"]["frontends"]] == [it.problem for it in seats]
    assert through(cluster, 0, "/health").json() == {"status": "ok"}


def test_a_resize_is_no_outage_and_a_large_outage_is_one_line(serve):
    cluster = serve(decode=2)
    workers = cluster.membership.workers
    workers[0].state, workers[0].next_role, workers[1].state = "draining", "decode", "draining"
    workers += [Member(f"w{index}", "decode") for index in range(3, 103)]
    cluster.publish()
    assert agreed_status(cluster)["verdict"] == "ready"
    for worker in workers[3:]:
        worker.state = "lost"
    cluster.publish()
    assert agreed_status(cluster)["outage"].endswith("w9, w10 and 92 more.")
