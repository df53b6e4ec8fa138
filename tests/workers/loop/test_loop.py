"""The worker's real sockets and threads, around the toy model."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import zmq

from kvrelay.core.protocol import sockets, wire
from kvrelay.core.protocol.block_hashes import BlockHasher
from kvrelay.core.protocol.membership import Limits
from kvrelay.kvtransfer.handoff import Identity
from kvrelay.workers.engine.cache.block_pool import BlockPool
from kvrelay.workers.engine.engine import Engine
from kvrelay.workers.engine.scheduling.scheduler import Scheduler
from kvrelay.workers.loop.worker_loop import StuckStepError, WorkerLoop
from kvrelay.workers.sampling.grammar_matcher import MatcherFactory
from tests.support.clients import wait_for
from tests.support.toy_model import ToyRunner, toy_output

NESTED = b"\x93\xa6Cancel\x92\xa1a\x00" + b"\x91" * 100_000 + b"\x00"
NAN = float("nan")


@pytest.fixture
def gate():
    (event := threading.Event()).set()
    return event


@pytest.fixture
def vocabulary_read():
    return threading.Event()


@pytest.fixture
def matchers(vocabulary_read):
    maker = MatcherFactory(lambda: vocabulary_read.wait() and [b"a"] * 1000, 1000)
    yield maker
    vocabulary_read.set()
    maker.close()


class InstantTransport:
    def __init__(self):
        self.forgotten = []
        self.forget = self.forgotten.append

    def read(self, read, ended):
        ended(None)


@pytest.fixture
def transport():
    return InstantTransport()


@pytest.fixture
def make_loop(gate, matchers, transport):
    runner = ToyRunner(8, 4)
    engine = Engine(Scheduler(BlockPool(8), BlockHasher(b"s", 4), 4, 16), Identity({}, b"", 1), 600, time.monotonic)

    forward = runner.forward
    runner.forward = lambda step: gate.wait() and forward(step)
    with ThreadPoolExecutor(1) as model_thread:
        limits = Limits(32, 1000)
        yield partial(WorkerLoop, engine, runner, model_thread, matchers, transport, "127.0.0.1", b"s", limits)
        gate.set()


@pytest.fixture
def new_socket():
    context, sockets_made = zmq.Context(), []
    yield lambda kind: sockets_made.append(context.socket(kind)) or sockets_made[-1]
    context.destroy(linger=0)


@pytest.fixture
def connect(make_loop, new_socket):
    loop = make_loop()

    def connect(secret=b"s"):
        sockets.connect(link := new_socket(zmq.DEALER), loop.address, secret)
        return link

    with ThreadPoolExecutor(1) as thread:
        running = thread.submit(loop.run)
        yield connect
        loop.stop()
        running.result()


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
    for junk in (b"", b"\xc1", wire.encode(wire.Status())[:-1], wire.encode(wire.Status()), NESTED):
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
    BlockHasher(b"s", 4).extend(block_hashes := [], prompt)
    assert receive(link, wire.CacheEvents) == wire.CacheEvents(1, block_hashes, [])


def request(prompt=(1, 2), max_tokens=2, output=(), block_hashes=b"", **params):
    return wire.Request(
        "bad", list(prompt), wire.SamplingParams(max_tokens, **params), list(output), block_hashes=block_hashes
    )


def assert_serves_and_is_idle(link):
    submit(link, "good", [1, 2], 1)
    assert [receive(link, wire.Outputs).outputs[0].tokens[0].id] == toy_output([1, 2], 1)
    link.send(wire.encode(wire.Subscribe()))
    receive(link, wire.Status, lambda status: (status.waiting, status.running, status.pinned_blocks) == (0, 0, 0))


NONSENSE = [
    request(prompt=[]),
    request(prompt=[1] * 33),  # It would wait for ever at the head of the queue.
    request(prompt=[1, 2, 3, -1]),
    request(prompt=[1000]),
    request(prompt=[2**40] * 4),
    request(output=[1000]),
    request(output=[1, 2]),
    request(max_tokens=0),
    request(max_tokens=31),
    request(block_hashes=b"x" * 16),
    request(prompt=[1] * 4, block_hashes=b"x" * 5),
    request(logit_bias={1000: 1}),
    request(logit_bias={1: NAN}),
    request(stop_token_ids=frozenset([-1])),
    request(sim_output=[1000]),
    request(temperature=NAN),
    request(min_p=-1),
    request(top_k=-2),
    request(logprobs=-1),
    request(repetition_penalty=0),
    request(score_prompt=True),
]


def test_a_request_that_makes_no_sense_is_refused_and_harms_no_other(connect):
    link = connect()
    link.send(wire.encode(wire.Hello(wire.WIRE_VERSION, {})))
    for bad in NONSENSE:
        link.send(wire.encode(wire.Submit(bad)))
        assert "no sense" in receive(link, wire.Outputs).outputs[0].error, bad
        link.send(wire.encode(wire.Prefill(bad, 0)))
        assert "no sense" in receive(link, wire.Revoked).reason, bad
    for address in ("", "nonsense", "tcp://127.0.0.1", "tcp://127.0.0.1:99999", "tcp://\0:1", "inproc://x"):
        link.send(wire.encode(wire.Submit(request(), wire.Peer("w9", address))))
        assert "address" in receive(link, wire.Outputs).outputs[0].error
    for first_block in (-1, 1):
        link.send(wire.encode(wire.Prefill(request(), first_block)))
        assert "first block" in receive(link, wire.Revoked).reason
    assert_serves_and_is_idle(link)


def test_messages_out_of_place_harm_nothing(connect):
    link, key = connect(), ("nobody", -1)
    for message in (
        *(kind(key) for kind in (wire.Cancel, wire.Renew, wire.Release)),
        *(kind(key, 1) for kind in (wire.Confirm, wire.Confirmed)),
        wire.Prefill(request(), 0),  # With no hello.
        wire.Hello(-1, {"a": "b"}),
        wire.Offer(key, 1, 0, [5]),
        wire.Outputs([wire.Output(key, 0, [])]),
        wire.Holding([key]),
    ):
        link.send_multipart([b"", b"extra", wire.encode(message)])
    assert_serves_and_is_idle(link)


@pytest.fixture
def hand_off(connect, new_socket):
    """A frontend's link with a request on it, and the test's own socket as the prefill worker that was asked."""
    link, peer = connect(), new_socket(zmq.ROUTER)
    address = sockets.listen(peer, "127.0.0.1", b"s")
    link.send(wire.encode(wire.Submit(request([1] * 9, 1), wire.Peer("w0", address))))
    assert peer.poll(20_000)
    decoder = peer.recv_multipart()[0]

    def answer(*messages):
        for message in messages:
            peer.send_multipart([decoder, message if isinstance(message, bytes) else wire.encode(message)])

    answer(wire.Welcome(wire.WIRE_VERSION, {}, b"its pool"))
    return link, peer, answer


def test_nonsense_from_a_prefill_worker_harms_nothing(hand_off):
    link, _, answer = hand_off
    key = ("bad", 0)
    answer(b"", b"\xc1", NESTED, wire.Submit(request(prompt=[])), wire.Status(), wire.Confirmed(key, 7))
    answer(wire.Offer(key, 7, 0, [0, 1, 2], wire.FirstToken(wire.Token(-5), 0, 0)))
    answer(wire.Offer(key, 7, 0, [0]), wire.Confirmed(key, 7))  # Before the last offer.
    answer(wire.Offer(key, 7, -3, [0] * 99))
    assert [receive(link, wire.Outputs).outputs[0].tokens[0].id] == toy_output([1] * 9, 1)
    assert_serves_and_is_idle(link)


def test_when_a_prefill_worker_dies_its_prompt_is_computed_here_and_its_pool_is_let_go(hand_off, transport):
    link, peer, answer = hand_off
    answer(wire.Holding([("other", 0)]))
    while peer.poll(20_000) and not isinstance(wire.decode(peer.recv_multipart()[1]), wire.Release):
        pass  # By that answer, it has read the welcome.
    peer.close()
    assert [receive(link, wire.Outputs).outputs[0].tokens[0].id] == toy_output([1] * 9, 1)
    assert transport.forgotten == [b"its pool"]


def test_a_pool_that_was_only_probed_is_let_go_when_its_worker_dies(make_loop, new_socket, transport):
    loop, peer = make_loop(), new_socket(zmq.ROUTER)
    address = sockets.listen(peer, "127.0.0.1", b"s")
    with ThreadPoolExecutor(1) as thread:
        thread.submit(loop.run)
        try:
            assert loop.probe(wire.Peer("w0", address), b"its pool", 8).result(20) > 0
            assert not transport.forgotten
            peer.close()
            assert wait_for(lambda: transport.forgotten) == [b"its pool"]
            sockets.connect(link := new_socket(zmq.DEALER), loop.address, b"s")
            assert_serves_and_is_idle(link)
        finally:
            loop.stop()


def test_the_requests_of_a_frontend_that_dies_are_cancelled(connect, gate):
    gate.clear()
    doomed, watcher = connect(), connect()
    for link in (doomed, watcher):
        link.send(wire.encode(wire.Subscribe()))
    submit(doomed, "a", [1], 30)
    receive(watcher, wire.Status, lambda status: status.running == 1)
    doomed.close()
    receive(watcher, wire.Status, lambda status: status.running == 0)
    gate.set()
    assert receive(watcher, wire.Status, lambda status: status.pinned_blocks == 0).computed_tokens == 2


def test_decode_workers_that_have_gone_do_not_pile_up(make_loop, connect):
    greeted = make_loop.args[0]._exporter._mismatches

    def come_and_go():
        with connect() as link:
            link.send(wire.encode(wire.Hello(wire.WIRE_VERSION, {})))
            receive(link, wire.Welcome)

    for _ in range(10):
        come_and_go()
    wait_for(lambda: come_and_go() or len(greeted) <= 2)


def test_a_step_that_never_ends_ends_the_loop(make_loop, new_socket, gate):
    gate.clear()
    loop = make_loop(step_timeout_s=0.05)
    sockets.connect(link := new_socket(zmq.DEALER), loop.address, b"s")
    submit(link, "a", [1], 5)
    with pytest.raises(StuckStepError, match="--step-timeout-s"):
        loop.run()
