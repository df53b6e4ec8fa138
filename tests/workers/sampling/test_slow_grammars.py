"""A grammar whose masks are slow delays only its own request."""

import sys
import threading
import time
from collections import defaultdict
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import zmq

from kvrelay.core.grammars import spellings_of
from kvrelay.core.protocol import sockets, wire
from kvrelay.core.protocol.block_hashes import BlockHasher
from kvrelay.core.protocol.membership import Limits
from kvrelay.frontend.constraints import Grammar, Json, Regex
from kvrelay.frontend.grammar.compiler import to_grammar
from kvrelay.kvtransfer.handoff import Identity
from kvrelay.workers.engine.cache.block_pool import BlockPool
from kvrelay.workers.engine.engine import Engine
from kvrelay.workers.engine.scheduling.scheduler import Scheduler
from kvrelay.workers.engine.sequence import Sequence
from kvrelay.workers.loop.worker_loop import WorkerLoop
from kvrelay.workers.sampling.grammar_matcher import LLGuidanceMatcher, MatcherFactory
from kvrelay.workers.sampling.ordered_threads import Job, OrderedThreads
from kvrelay.workers.sim.runner import SimRunner
from tests.support.rig import Rig

AMBIGUOUS = to_grammar(Grammar("start: a\na: a a | /[a-z ]/"))
CHEAP = to_grammar(Regex("[a-z ]*"))
EOS = frozenset({2})


@pytest.fixture(scope="module")
def matchers(tokenizer):
    maker = MatcherFactory(lambda: spellings_of(tokenizer), tokenizer.size)
    yield maker
    maker.close()


class Client:
    def __init__(self, link):
        self.link = link
        self.tokens, self.ends = defaultdict(list), {}

    def submit(self, name, max_tokens, order=(), **params):
        request = wire.Request(name, [5, 6], wire.SamplingParams(max_tokens, **params), order=wire.Order(*order))
        self.link.send(wire.encode(wire.Submit(request)))

    def wait_for(self, *names):
        deadline = time.monotonic() + 30
        while not self.ends.keys() >= set(names):
            assert time.monotonic() < deadline, f"only {list(self.ends)} ended"
            if self.link.poll(100) and isinstance(message := wire.decode(self.link.recv()), wire.Outputs):
                for output in message.outputs:
                    name = output.key[0]
                    assert output.position == len(self.tokens[name])
                    self.tokens[name] += [token.id for token in output.tokens]
                    if output.finish:
                        self.ends[name] = output.error or output.finish


@pytest.fixture
def client(tokenizer, matchers):
    """Of a real worker's loop."""
    scheduler = Scheduler(BlockPool(256), BlockHasher(b"s", 4), 16, 64)
    engine, runner = Engine(scheduler, Identity({}, b"", 1), 600, time.monotonic), SimRunner(tokenizer, lambda _: 0)
    with ThreadPoolExecutor(1) as model_thread, ThreadPoolExecutor(1) as thread, zmq.Context() as context:
        limits = Limits(512, tokenizer.size)
        loop = WorkerLoop(engine, runner, model_thread, matchers, None, "127.0.0.1", b"s", limits)
        running = thread.submit(loop.run)
        sockets.connect(link := context.socket(zmq.DEALER), loop.address, b"s")
        yield Client(link)
        link.close(0)
        loop.stop()
        running.result()
    assert engine.is_idle


def undisturbed(tokenizer, matchers, max_tokens, **params):
    """With every mask worked out within its step."""
    rig = Rig()
    rig.add("decode", pooled(tokenizer), matchers=matchers)
    rig.submit("a", [5, 6], max_tokens, **params)
    rig.run()
    return rig.tokens["a"], rig.errors.get("a") or rig.finishes["a"]


def pooled(tokenizer):
    runner = SimRunner(tokenizer, lambda _: 0)
    runner.pool = [[]] * 64
    return runner


@contextmanager
def masks_that_hang(monkeypatch, hangs):
    """Yields an event that is set once one does."""
    hanging, released, prepare = threading.Event(), threading.Event(), LLGuidanceMatcher.prepare_mask

    def prepare_mask(matcher, *args, **options):
        if hangs(matcher):
            hanging.set()
            assert released.wait(60)
        prepare(matcher, *args, **options)

    monkeypatch.setattr(LLGuidanceMatcher, "prepare_mask", prepare_mask)
    try:
        yield hanging
    finally:
        released.set()


@pytest.mark.parametrize("position", [1, 4])
def test_others_finish_while_a_mask_that_gave_no_warning_goes_on(client, monkeypatch, tokenizer, matchers, position):
    names = [f"slow {index}" for index in range(8)]
    with masks_that_hang(monkeypatch, lambda matcher: matcher._stop_ids and len(matcher.tokens) == position) as hanging:
        for index, name in enumerate(names):
            client.submit(name, 6, ("slow", index), grammar=CHEAP, stop_token_ids=EOS)
        assert hanging.wait(30)
        client.submit("plain", 20)
        client.submit("constrained", 20, grammar=CHEAP)
        client.wait_for("plain", "constrained")
        assert len(client.ends) == 2
    client.wait_for(*names)
    expected = undisturbed(tokenizer, matchers, 6, grammar=CHEAP, stop_token_ids=EOS)
    assert [(client.tokens[name], client.ends[name]) for name in names] == [expected] * 8


@pytest.mark.parametrize(
    ("constraint", "max_tokens"),
    [(Json({"type": "object", "required": ["a", "b"]}), 60), (Regex("abc"), 3), (Regex("abc"), 9), (Regex("a*"), 4)],
)
def test_a_slow_grammar_gives_the_tokens_and_the_end_of_a_cheap_one(
    client, monkeypatch, tokenizer, matchers, constraint, max_tokens
):
    params = {"grammar": to_grammar(constraint), "stop_token_ids": EOS, "min_tokens": 2}
    expected = undisturbed(tokenizer, matchers, max_tokens, **params)
    monkeypatch.setattr("kvrelay.workers.engine.grammar_waits.CHEAP_MASK_S", -1)
    client.submit("a", max_tokens, **params)
    client.wait_for("a")
    assert (client.tokens["a"], client.ends["a"]) == expected


def test_an_ambiguous_grammar_leaves_the_steps_and_a_cheap_one_stays(tokenizer, matchers):
    rig = Rig()
    node = rig.add("decode", pooled(tokenizer), seqs=16, matchers=matchers)
    for group, grammar in [("ambiguous", AMBIGUOUS), ("cheap", CHEAP)]:
        for index in range(8):
            rig.submit(f"{group} {index}", [5], 12, order=(group, index), grammar=grammar)
    sample = node.sample

    def sample_as_the_loop_does(step, histories):
        alike = defaultdict(list)
        for chunk in step:
            if chunk.row in histories:
                (matcher := histories[chunk.row].matcher).prepare_mask()
                alike[chunk.request.params.grammar].append(matcher)
        for choices in alike.values():  # They do the same work, and a busy machine can make any one of them look slow.
            seconds = min(matcher.seconds for matcher in choices)
            for matcher in choices:
                matcher.seconds = seconds
        sample(step, histories)

    node.sample = sample_as_the_loop_does
    rig.run()
    assert sorted(rig.finishes) == [f"cheap {index}" for index in range(8)]
    assert sorted(it.request.id for it, _ in node.matchers_behind) == [f"ambiguous {index}" for index in range(8)]
    for index in range(8):
        rig.cancel(f"ambiguous {index}")
    rig.assert_idle()


def moved(tokenizer, name, grammar, repeats):
    output = tokenizer.encode_plain([" international"])[0] * repeats
    return Sequence(wire.Request(name, [5], wire.SamplingParams(999, grammar=grammar), output), b"", 0)


def test_long_replays_hold_up_no_other_and_end_with_their_requests(tokenizer, matchers):
    matchers.submit(moved(tokenizer, "first", AMBIGUOUS, 0)).result(30)
    endless = [matchers.submit(moved(tokenizer, str(index), AMBIGUOUS, 500)) for index in range(6)]
    try:
        assert len(matchers.submit(moved(tokenizer, "short", AMBIGUOUS, 2)).result(30).tokens) == 2
    finally:
        were_unfinished = [future.cancel() for future in endless]
    assert all(were_unfinished)


def test_a_slow_matcher_takes_a_token_without_the_gil(tokenizer, matchers):
    sequence = moved(tokenizer, "a", AMBIGUOUS, 8)
    matcher, began, turns = matchers.make(sequence.request), threading.Event(), []
    token, deadline = matcher.tokens[0], time.monotonic() + 20

    def take():
        matchers._consume(matcher.fork()._matcher, token)  # A thread's first call does more.
        began.set()
        while not turns and time.monotonic() < deadline:  # The other thread may get no core during one token.
            matcher.fork().take(token, matchers._consume)
        turns.append("taken")

    interval = sys.getswitchinterval()
    sys.setswitchinterval(60)  # So this thread runs only if the other lets go.
    try:
        (thread := threading.Thread(target=take)).start()
        began.wait()
        turns.append("another thread ran")
        thread.join()
    finally:
        sys.setswitchinterval(interval)
    assert turns == ["another thread ran", "taken"]


def test_grammars_are_built_by_key_and_one_request_takes_one_thread():
    threads, began, done = OrderedThreads(2, "test"), threading.Semaphore(0), []
    gates = {"greedy": threading.Event(), "other": threading.Event()}

    def submit(key, owner, run=None):
        threads.submit(Job((key,), owner, future := Future(), run or (lambda: done.append(key) or True)))
        return future

    for owner, gate in gates.items():
        submit(0, owner, lambda gate=gate: began.release() or gate.wait(30))
        assert began.acquire(timeout=30)
    futures = {key: submit(key, owner) for key, owner in [(1, "greedy"), (4, "a"), (2, "b"), (3, "c")]}
    futures[3].cancel()
    gates["other"].set()
    futures[4].result(30)
    gates["greedy"].set()
    futures[1].result(30)
    threads.close()
    assert done == [2, 4, 1]
