"""Cancellation, overload and drains over real sockets. The test says when a step or a read may end."""

import json
import threading
from contextlib import ExitStack, closing
from http.client import HTTPConnection
from types import SimpleNamespace

import httpx
import pytest

from kvrelay.workers.sim.runner import SimRunner
from kvrelay.workers.sim.worker import SimTransport, SimWorker
from tests.support.clients import Stream, wait_for, wait_until_idle, workers
from tests.support.held_steps import held_after
from tests.support.threads import sim_cluster

PROMPT = "x" * 200
ENDLESS = {"prompt": PROMPT, "max_tokens": 100_000}


@pytest.fixture
def start(tiny_model, monkeypatch):
    """A cluster with `steps` and `reads`, which stand still while they are cleared, and its workers' `loops`."""
    gates = SimpleNamespace(steps=threading.Event(), reads=threading.Event(), loops=[])
    forward, start_worker = SimRunner.forward, SimWorker.start

    def read(_, __, ended):
        threading.Thread(target=lambda: gates.reads.wait() and ended(None)).start()

    monkeypatch.setattr(SimTransport, "read", read)
    monkeypatch.setattr(SimRunner, "forward", lambda *args: gates.steps.wait() and forward(*args))
    monkeypatch.setattr(SimWorker, "start", lambda it, *args: start_worker(it, *args) or gates.loops.append(it.loop))
    with ExitStack() as stack:

        def start(**flags):
            flags = {"disagg": "always", "sim_token_ms": 5, "max_num_batched_tokens": 64, "drain_timeout_s": 0} | flags
            server = stack.enter_context(sim_cluster(tiny_model, worker_timeout_s=600, **flags))
            for gate in (gates.steps, gates.reads):
                gate.set()
                stack.callback(gate.set)
            return SimpleNamespace(**vars(server), **vars(gates), stop=stack.close)

        yield start


def wait_until(server, **wanted):
    """Each keyword is a field of /cluster, with a value for each worker. `pins` says who has pinned blocks."""

    def holds():
        found = [worker | {"pins": worker["kv_blocks"]["pinned"] > 0} for worker in workers(server)]
        return all(tuple(worker[field] for worker in found) == values for field, values in wanted.items())

    wait_for(holds)


def test_a_request_that_is_cancelled_in_the_queue_is_never_computed(start):
    server = start(max_num_seqs=1)
    ahead, queued = Stream(server, **ENDLESS).read(2), Stream(server, prompt="y" * 200)
    wait_until(server, running=(0, 1), waiting=(0, 1))
    queued.close()
    wait_until(server, running=(0, 1), waiting=(0, 0))
    ahead.close()
    assert wait_until_idle(server)[0]["computed_tokens"] == len(PROMPT)


def test_a_cancel_while_prefilling_frees_the_decode_pool_at_once_and_the_prefill_pool_after_its_two_steps(start):
    server = start()
    server.steps.clear()
    stream = Stream(server, **ENDLESS)
    wait_until(server, running=(1, 0), pins=(True, True))
    stream.close()
    wait_until(server, running=(0, 0), waiting=(0, 0), pins=(True, False))
    server.steps.set()
    assert [worker["computed_tokens"] for worker in wait_until_idle(server)] == [128, 0]


def test_a_cancel_while_transferring_holds_only_the_blocks_under_open_reads(start):
    server = start()
    server.reads.clear()
    stream = Stream(server, **ENDLESS).read(1)
    wait_until(server, running=(0, 0), waiting=(0, 1), pins=(True, True))
    stream.close()
    wait_until(server, waiting=(0, 0), pins=(False, True))
    server.reads.set()
    decode = wait_until_idle(server)[1]
    assert (decode["computed_tokens"], decode["kv_blocks"]["cached"]) == (0, 0)


@pytest.mark.parametrize("streamed", [True, False])
def test_a_cancel_while_decoding_frees_every_choice(start, streamed):
    server = start()
    with closing(HTTPConnection("127.0.0.1", server.port)) as connection:
        connection.request("POST", "/v1/completions", json.dumps(ENDLESS | {"n": 3, "stream": streamed}))
        wait_until(server, running=(0, 3))
    wait_until(server, running=(0, 0), waiting=(0, 0), pins=(False, False))


def test_past_the_bound_a_request_gets_429_at_once_and_those_within_it_are_served(start):
    server = start(max_queued_requests=2)
    server.steps.clear()
    admitted = [Stream(server, sim_output="Served.") for _ in range(2)]
    refused = httpx.post(f"{server.url}/v1/completions", json={"prompt": "a", "stream": True})
    assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
    assert httpx.get(f"{server.url}/health").status_code == 200
    server.steps.set()
    assert [stream.read().text for stream in admitted] == ["Served."] * 2
    assert Stream(server, sim_output="Again.").read().text == "Again."


def test_with_no_worker_a_stream_ends_with_an_error_and_a_new_request_gets_503(start):
    server = start(migration_timeout_s=0)
    stream = Stream(server, **ENDLESS).read(2)
    for loop in server.loops:
        loop.stop()
    assert "none could take over" in stream.read().chunks[-1]["error"]["message"] and not stream.done
    refused = httpx.post(f"{server.url}/v1/completions", json={"prompt": "a", "stream": True})
    assert (refused.status_code, refused.headers["retry-after"]) == (503, "1")
    assert [httpx.get(server.url + probe).status_code for probe in ("/live", "/health")] == [200, 503]


def test_a_draining_prefill_worker_outlives_the_reads_of_its_blocks(start):
    server = start()
    server.reads.clear()
    stream = Stream(server, prompt=PROMPT, sim_output="Whole.").read(1)
    server.loops[0].drain(600)
    wait_until(server, state=("draining", "ready"))
    # It takes no more. This reply also outlasts the time after which an idle worker would have left.
    assert Stream(server, max_tokens=150).read().chunks[-1]["kvrelay"]["prefill_worker"] is None
    assert workers(server)[0]["state"] == "draining"
    server.reads.set()
    assert stream.read().chunks[-1]["kvrelay"]["transferred_tokens"] == len(PROMPT)
    wait_until(server, state=("lost", "ready"))


@pytest.mark.parametrize(("prefill", "timeout_s"), [(0, 600), (1, 0)])
def test_streams_that_cannot_be_handed_over_finish_there_or_migrate_at_the_timeout(start, prefill, timeout_s):
    server, script = start(prefill=prefill), " ".join(map(str, range(40)))
    server.reads.clear()
    with held_after(1):
        stream = Stream(server, sim_output=script, max_tokens=1000).read(1)
        server.loops[-1].drain(timeout_s)
        wait_until(server, state=("ready", "lost") if prefill else ("draining",))
    server.reads.set()
    assert stream.read().text == script and stream.chunks[-1]["kvrelay"]["migrations"] == prefill


def test_a_draining_worker_stays_until_its_streams_have_pulled_their_kv(start):
    server = start(prefill=0, decode=2)
    stream = Stream(server, **ENDLESS).read(1)
    old = next(at for at, worker in enumerate(server.loops) if not worker._engine.is_idle)
    server.reads.clear()
    server.loops[old].drain(600)
    heir = server.loops[1 - old]._engine
    wait_for(lambda: heir._importer._reads)
    assert workers(server)[old]["state"] == "draining"
    server.reads.set()
    wait_until(server, state=("ready", "lost") if old else ("lost", "ready"))
    status = heir.status()
    assert (status.running, status.pulls.transfers.done, status.pulls.transfers.failed) == (1, 1, 0)
    stream.close()


def test_a_stream_that_outlasts_the_frontends_drain_ends_with_an_error(start):
    server = start()
    stream = Stream(server, **ENDLESS).read(1)
    server.stop()
    assert "shut down before the reply was finished" in stream.read().chunks[-1]["error"]["message"]
    assert not stream.done
