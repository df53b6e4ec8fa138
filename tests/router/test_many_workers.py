"""A frontend and a worker each reach 1,000 workers, in a process that starts with the usual limit of 1,024 files."""

import asyncio
import multiprocessing
import resource
import time

import pytest
import zmq

from kvrelay.benchmarks.harness.random_model import write_checkpoint
from kvrelay.core.checkpoints.checkpoint import Checkpoint
from kvrelay.core.config import ServeConfig
from kvrelay.core.protocol import sockets, wire
from kvrelay.core.protocol.membership import Member
from kvrelay.router.connections import Router
from kvrelay.workers.sim.worker import SimWorker

PEERS, SECRET = 1000, b"s" * 32
HARD_LIMIT = resource.getrlimit(resource.RLIMIT_NOFILE)[1]


def count_connections(server):
    senders, deadline = set(), time.monotonic() + 60
    while len(senders) < PEERS and time.monotonic() < deadline:
        if server.poll(100):
            senders.add(server.recv_multipart()[0])
    return len(senders)


async def from_a_frontend(config, address):
    router = Router(config, SECRET)
    router.set_members([Member(f"w{i}", "decode", "ready", address=address) for i in range(PEERS)])
    router.dispatcher.fleet.send_heartbeats()
    return router


def from_a_worker(config, address, folder):
    worker = SimWorker(config, Checkpoint.from_folder(folder), folder)
    worker.start(16, "127.0.0.1", SECRET)
    for index in range(PEERS):
        worker.loop.send(wire.Peer(f"w{index}", address), wire.Subscribe())
    return worker


def reach(folder):
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, HARD_LIMIT))
    config, reached = ServeConfig(model=str(folder), engine="sim"), []
    for connect in (lambda at: asyncio.run(from_a_frontend(config, at)), lambda at: from_a_worker(config, at, folder)):
        server = zmq.Context.instance().socket(zmq.ROUTER)  # It stands for them all, and tells connections apart.
        server.backlog = PEERS
        KEPT.extend([server, connect(sockets.listen(server, "127.0.0.1", SECRET))])
        reached.append(count_connections(server))
    return reached


KEPT = []  # Until the process ends, since a context that is collected waits for its sockets.


@pytest.mark.skipif(0 <= HARD_LIMIT < 12 * PEERS, reason="the hard limit on open files is too low")
def test_a_frontend_and_a_worker_each_reach_a_thousand_workers(tmp_path):
    with multiprocessing.get_context("spawn").Pool(1) as child:
        assert child.apply(reach, [write_checkpoint(tmp_path, {"vocab_size": 256})]) == [PEERS, PEERS]
