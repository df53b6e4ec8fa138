"""The worker's real sockets and threads, around the toy model."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import zmq

from kvrelay.core import sockets, wire
from kvrelay.core.hashing import BlockHasher
from kvrelay.kvtransfer.handoff import Identity
from kvrelay.workers.block_pool import BlockPool
from kvrelay.workers.engine import Engine
from kvrelay.workers.guides import GuideMaker
from kvrelay.workers.loop import WorkerLoop
from kvrelay.workers.scheduler import Scheduler
from tests.rig import ToyRunner, toy_output


@pytest.fixture
def gate():
    (event := threading.Event()).set()
    return event


@pytest.fixture
def vocabulary_read():
    return threading.Event()


@pytest.fixture
def guides(vocabulary_read):
    maker = GuideMaker(lambda: vocabulary_read.wait() and [b"a"] * 1000, 1000)
    yield maker
    vocabulary_read.set()
    maker.close()


@pytest.fixture
def connect(gate, guides):
    runner = ToyRunner(8, 4)
    engine = Engine(Scheduler(BlockPool(8), BlockHasher(b"s", 4), 4, 16), Identity({}, b"", 1), 10, time.monotonic)
    with ThreadPoolExecutor(1) as model_thread, zmq.Context() as context:
        loop = WorkerLoop(
            engine, lambda step: gate.wait() and runner.run(step), model_thread, guides, None, "127.0.0.1", b"s"
        )
        (thread := threading.Thread(target=loop.run)).start()
        links = []

        def connect(secret=b"s"):
            links.append(link := context.socket(zmq.DEALER))
            sockets.connect(link, loop.address, secret)
            return link

        yield connect
        gate.set()
        loop.stop()
        thread.join()
        for link in links:
            link.close()


def submit(link, name, prompt, max_tokens, **params):
    link.send(wire.encode(wire.Submit(wire.Request(name, prompt, wire.SamplingParams(max_tokens, **params)))))


def receive(link, kind, wanted=lambda message: True):
    deadline = time.monotonic() + 10
    while time.monotonic() < deadline:
        if link.poll(100) and isinstance(message := wire.decode(link.recv()), kind) and wanted(message):
            return message
    raise AssertionError(f"no such {kind.__name__} came")


def test_a_malformed_frame_harms_nothing(connect):
    link = connect()
    for junk in (b"", b"\xc1", wire.encode(wire.Status())[:-1], wire.encode(wire.Status())):
        link.send(junk)
    submit(link, "a", [1, 2], 1)
    assert [receive(link, wire.Outputs).outputs[0].tokens[0].id] == toy_output([1, 2], 1)


def test_a_peer_without_the_secret_is_not_heard(connect):
    stranger, member = connect(b"guess"), connect()
    stranger.send(wire.encode(wire.Subscribe()))
    member.send(wire.encode(wire.Subscribe()))
    receive(member, wire.Status)
    assert not stranger.poll(500)


def test_the_worker_answers_while_a_step_is_running(connect, gate):
    gate.clear()
    link = connect()
    link.send(wire.encode(wire.Subscribe()))
    submit(link, "a", [1], 5)
    receive(link, wire.Status, lambda status: status.running == 1)
    submit(link, "b", [2], 5)
    receive(link, wire.Status, lambda status: status.waiting == 1)


def test_grammars_that_are_compiling_hold_up_nobody_and_can_be_cancelled(connect, vocabulary_read):
    link = connect()
    for name in "abcdef":
        submit(link, name, [1], 1, grammar='start: "a"')
    submit(link, "plain", [2], 1)
    assert [output.key[0] for output in receive(link, wire.Outputs).outputs] == ["plain"]
    for name in "abcdf":  # Some have a thread by now, and some are queued.
        link.send(wire.encode(wire.Cancel((name, 0))))
    link.send(wire.encode(wire.Subscribe()))
    receive(link, wire.Status, lambda status: status.waiting == 1)
    vocabulary_read.set()
    assert [(output.key[0], output.finish) for output in receive(link, wire.Outputs).outputs] == [("e", "stop")]
    receive(link, wire.Status, lambda status: (status.waiting, status.running, status.pinned_blocks) == (0, 0, 0))


def test_a_subscriber_gets_a_snapshot_and_then_numbered_events(connect):
    link = connect()
    link.send(wire.encode(wire.Subscribe(cache_events=True)))
    assert receive(link, wire.CacheEvents) == wire.CacheEvents(0, [], [], snapshot=True)
    submit(link, "a", prompt := list(range(9)), 1)
    BlockHasher(b"s", 4).extend(names := [], prompt)
    assert receive(link, wire.CacheEvents) == wire.CacheEvents(1, names, [])
