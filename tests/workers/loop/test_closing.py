"""A worker's sockets end with it. A ZeroMQ context that is collected together with its open sockets hangs."""

import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
import zmq

from kvrelay.benchmarks.harness.random_model import TINY_LLAMA, write_checkpoint
from kvrelay.core.checkpoints.checkpoint import Checkpoint
from kvrelay.core.config import ServeConfig
from kvrelay.core.protocol import sockets, wire
from kvrelay.workers.sim.worker import SimWorker
from kvrelay.workers.startup.worker import Worker


@pytest.fixture
def contexts(monkeypatch):
    """Those that the test makes. They are kept, so a failure is no hang."""
    made, make = [], sockets.new_context
    monkeypatch.setattr(sockets, "new_context", lambda: made.append(make()) or made[-1])
    return made


@pytest.fixture(params=["native", "sim"])
def start(request, tmp_path):
    checkpoint = Checkpoint.from_folder(write_checkpoint(tmp_path, TINY_LLAMA))
    config = ServeConfig(model="tiny", load_format="dummy", device="cpu", disagg="never")

    def start():
        worker = Worker(config, checkpoint) if request.param == "native" else SimWorker(config, checkpoint, tmp_path)
        worker.load()
        worker.start(4, "127.0.0.1", b"s")
        return worker

    return start


def test_closing_a_worker_that_never_served_closes_its_sockets_and_its_loop_then_does_not_run(start, contexts):
    worker = start()
    worker.loop.send(wire.Peer("itself", worker.loop.address), wire.Subscribe())
    worker.close()
    assert contexts[0].closed and worker.loop._wake_reader.fileno() == -1
    worker.loop.run()
    worker.close()


def test_closing_a_worker_that_serves_ends_its_loop_first(start, contexts):
    worker = start()
    with ThreadPoolExecutor(1) as thread, zmq.Context() as context, context.socket(zmq.DEALER) as link:
        running = thread.submit(worker.loop.run)
        try:
            sockets.connect(link, worker.loop.address, b"s")
            link.send(wire.encode(wire.Subscribe()))
            assert link.poll(20_000)
            worker.close()
            assert contexts[0].closed
            running.result(20)
        finally:
            worker.loop.stop()


@pytest.mark.parametrize("start", ["native"], indirect=True)
def test_a_worker_that_is_collected_unclosed_closes_its_sockets(start, contexts):
    start()
    gc.collect()
    assert contexts[0].closed


@pytest.mark.parametrize("start", ["sim"], indirect=True)
def test_a_worker_that_cannot_listen_leaves_no_socket(start, contexts, monkeypatch):
    def listen(*_):
        raise zmq.ZMQError(zmq.EADDRINUSE)

    monkeypatch.setattr(sockets, "listen", listen)
    with pytest.raises(zmq.ZMQError):
        start()
    assert contexts[0].closed
