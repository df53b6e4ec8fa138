"""One client's request against the others', over real sockets."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx
import pytest

from kvrelay.core.protocol.membership import Member
from kvrelay.workers.loop.endpoint import LAST_WORDS_MS
from kvrelay.workers.loop.worker_loop import WorkerLoop
from kvrelay.workers.sim.runner import SimRunner
from kvrelay.workers.sim.worker import SimWorker
from tests.support.capped import send
from tests.support.clients import Stream, wait_for, workers
from tests.support.threads import sim_cluster

KILLER = [7] * 40
ENDLESS = {"max_tokens": 30_000, "ignore_eos": True}


def test_a_small_request_is_served_beside_choices_that_fill_and_share_two_workers(tiny_model):
    with sim_cluster(tiny_model, prefill=0, decode=2, max_num_seqs=8, sim_token_ms=5, drain_timeout_s=0) as server:
        # Not a stream, which would be paused within a second for being unread.
        greedy = send(server, "/v1/completions", {"prompt": "Hi", "n": 64} | ENDLESS)
        wait_for(lambda: [worker["running"] for worker in workers(server)] == [8, 8])
        assert Stream(server, sim_output="Served.").read().text == "Served."
        greedy.close()


class KilledError(Exception):
    pass


@pytest.mark.parametrize("flags", [{"prefill": 0}, {"prefill": 1, "disagg": "always"}], ids=["alone", "disaggregated"])
def test_only_the_request_that_kills_workers_fails(tiny_model, monkeypatch, flags):
    forward, run, deaths, lock, successors = SimRunner.forward, WorkerLoop.run, set(), threading.Lock(), []

    def fatal_forward(runner, step):
        if any(chunk.request.prompt == KILLER for chunk in step):
            deaths.add(runner)
            raise KilledError
        forward(runner, step)

    def run_and_restart(loop):
        """As the controller would."""
        # What it has sent still gets out. The pause around a suspect is too short for that on a loaded machine.
        destroy = (context := loop._endpoint._context).destroy
        context.destroy = lambda linger: destroy(LAST_WORDS_MS)
        with suppress(KilledError):
            return run(loop)
        with lock:
            launch, members = server.launch, server.membership.workers
            worker = SimWorker(launch.config, launch.checkpoint, launch.tokenizer_folder)
            worker.start(worker.size_pool(1)[0], "127.0.0.1", launch.secret)
            threads.submit(worker.loop.run)
            at = [member.address for member in members].index(loop.address)
            members[at] = Member(members[at].id, members[at].role, "ready", address=worker.loop.address)
            server.publish()
            return successors.append(worker)

    async def has_recovered():
        """In each frontend's view. Until a dead worker is replaced, its last status stands in for it."""
        return len(successors) == len(deaths) and all(
            not it.replica.unheard and sum(w.status.running for w in it.replica.routers.workers) == len(neighbours)
            for it in server.frontends
        )

    monkeypatch.setattr(SimRunner, "forward", fatal_forward)
    monkeypatch.setattr(WorkerLoop, "run", run_and_restart)
    options = {"decode": 1, "frontends": 2, "sim_token_ms": 5, "drain_timeout_s": 0} | flags
    with ThreadPoolExecutor(32) as threads, sim_cluster(tiny_model, **options) as server:
        try:
            neighbours = [Stream(server, prompt=f"Hi {index}", **ENDLESS).read(2) for index in range(4)]
            for _ in range(2):  # Its client tries again.
                reply = httpx.post(f"{server.url}/v1/completions", json={"prompt": KILLER}, timeout=60)
                assert reply.status_code == 503 and "while it ran this request alone" in reply.text
                wait_for(lambda: server.on_loop(has_recovered()))
            assert 6 <= len(deaths) <= 16
            assert sum(len(it.replica.routers.dispatchers[0].states) for it in server.frontends) == len(neighbours)
            for stream in neighbours:
                stream.close()
        finally:
            with lock:
                for worker in successors:
                    worker.loop.stop()
    for worker in successors:
        worker.close()
