"""The two formats, and one id from the HTTP header to a worker's line."""

import json
import logging
import sys

import httpx
import pytest

from kvrelay.core.ports import bind
from kvrelay.core.process.logs import log_as
from kvrelay.core.protocol.membership import Member
from kvrelay.workers.sim.worker import SimTransport
from tests.frontend.monitoring.scrapes import Scrape, through
from tests.support.checkpoints import make_checkpoint
from tests.support.threads import sim_cluster

BODY = {"prompt": "x" * 40, "max_tokens": 3}


@pytest.mark.usefixtures("patient_monitors")
def test_one_id_follows_a_request_to_the_frontends_lines_and_the_workers(serve, lines, monkeypatch):
    monkeypatch.setattr(SimTransport, "read", lambda _, read, ended: ended("the cable is cut"))
    cluster = serve(disagg="always", enable_log_requests=True)
    log_as("node", "json")
    assert through(cluster, 0, "/v1/completions", BODY, **{"x-request-id": "job-7"}).status_code == 200
    arrival, hand_off, end = records = [json.loads(line) for line in lines()]
    assert {(record["request_id"], record["process"]) for record in records} == {("job-7", "node")}
    assert "POST /v1/completions" in arrival["message"]
    assert (hand_off["logger"], hand_off["level"]) == ("kvrelay.workers.engine", "WARNING")
    assert (end["outcome"], end["prompt_tokens"], end["output_tokens"]) == ("ok", 40, 3)
    assert Scrape(cluster)("transfers_total", outcome="failed") == 1


def test_clients_that_share_an_id_get_their_own_replies_and_log_nothing(serve, lines):
    cluster = serve(prefill=0, sim_token_ms=1)
    log_as("node")
    url, same = f"{cluster.url}/v1/completions", {"x-request-id": "same"}
    with httpx.stream("POST", url, json=BODY | {"max_tokens": 40_000, "stream": True}, headers=same):
        reply = httpx.post(url, json=BODY | {"sim_output": "abc"}, headers=same)
        assert reply.json()["choices"][0]["text"] == "abc" and Scrape(cluster)("open_requests") == 1
    assert lines() == []


def test_text_names_the_process_and_the_request(lines):
    log_as("w1")
    logging.getLogger("kvrelay.some").warning("It took %d tries.", 3, extra={"request_id": "req_1#00ff-0"})
    logging.getLogger("kvrelay.some").warning("Plain.", extra={"figures": {"outcome": "ok", "reason": None}})
    logging.getLogger("other.library").info("Chatter.")
    assert lines() == ["WARNING w1 [req_1]: It took 3 tries.", "WARNING w1: Plain. outcome=ok"]


def test_json_stays_one_object_a_line_where_logging_was_set_up_before(lines, monkeypatch):
    logging.basicConfig(stream=sys.__stderr__, format="theirs: %(message)s", force=True)
    monkeypatch.setattr(sys, "stderr", None)  # Ray Serve puts an object of its own here.
    log_as("f0")
    log_as("f0", "json")
    logging.getLogger("kvrelay.some").error('two\n"lines" \x1b[2J', exc_info=ValueError("why"))
    (line,) = lines()
    record = json.loads(line)
    assert line.isprintable() and record["message"] == 'two\n"lines" \x1b[2J'
    assert record["exception"] == "ValueError: why" and record["time"].endswith("+00:00")


def test_a_frontend_names_the_worker_that_it_cannot_reach_and_stops_waiting(tmp_path, caplog):
    with sim_cluster(make_checkpoint(tmp_path)) as cluster, bind("127.0.0.1", 0) as mute:
        address = f"tcp://127.0.0.1:{mute.getsockname()[1]}"
        cluster.membership.workers.append(Member("w9", "decode", "ready", address=address))
        cluster.publish()
        cluster.on_loop(cluster.frontends[0].replica.wait_until_connected(0.1))
    assert f"No answer in 0.1 s from w9 at {address}." in caplog.text
