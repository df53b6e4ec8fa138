"""A real router and a real loop, on sockets, with the recorded steps of two data-parallel ranks behind them."""

import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from copy import deepcopy
from types import SimpleNamespace

import msgspec
import pytest
import zmq

from kvrelay.core.protocol import sockets, wire
from kvrelay.core.protocol.membership import Member
from kvrelay.workers.collectives.group_errors import GroupBrokenError
from kvrelay.workers.vllm import messages
from kvrelay.workers.vllm.adapter.loras import LoraStore
from kvrelay.workers.vllm.hub import Hub
from kvrelay.workers.vllm.loop import AdapterLoop
from tests.support.clients import wait_for
from tests.workers.vllm.adapter.replay import READY, REQUESTS, TRAFFIC, TRUTHS, make_adapter, make_router
from tests.workers.vllm.recording import RANK_0, RANK_1
from tests.workers.vllm.setups import HOST, SECRET

RANKS, KEY = [RANK_0, RANK_1], b"the child's key"


def make_loop(adapters, hub, step_timeout_s):
    loras, nodes, limits = LoraStore(0, 1, 60, time.monotonic), SimpleNamespace(answers=[]), READY[RANK_0].limits
    return AdapterLoop(adapters, loras, hub, nodes, HOST, SECRET, limits, step_timeout_s, hands_off=True)


class Rig(ExitStack):
    """The test's thread is both the router and vLLM."""

    def __init__(self, step_timeout_s=60):
        super().__init__()
        self.tokens, self._context = defaultdict(list), zmq.Context()
        self.callback(self._context.destroy, 0)
        hub, adapters = Hub(zmq.Context(), HOST, KEY), [make_adapter(it, time.monotonic) for it in RANKS]
        loop = make_loop(adapters, hub, step_timeout_s)
        self._front = self._connect(hub.address, KEY, messages.FRONT)
        self._front.send(msgspec.msgpack.encode(messages.Started()))
        assert hub.socket.poll(20_000)  # As in a real start, the front is known before it is given a job.
        self.loop, self.hub = loop, hub
        self.running = self.enter_context(ThreadPoolExecutor(1)).submit(loop.run)
        self.callback(loop.drain, 0)
        self.plugins = [self._connect(hub.address, KEY, messages.plugin_name(rank)) for rank in (0, 1)]
        self._links = {target: self._connect(it, SECRET) for target, it in zip(RANKS, loop.addresses, strict=True)}
        send = lambda target, message: self._links[target].send(wire.encode(message))  # noqa: E731
        self.router = make_router(send, time.monotonic, router="round-robin")
        first, *others = loop.addresses
        self.router.set_members([Member("d", "decode", "ready", address=first, further_addresses=others)])
        self.wait(lambda: self.router.fleet.open["decode"])

    def submit(self, name):
        """Returns the job that vLLM's front is given."""

        def take(tokens, finish):
            self.tokens[name] += [token.id for token in tokens]

        self.router.submit(deepcopy(REQUESTS[name]), take, pytest.fail)
        assert self._front.poll(20_000)
        return messages.to_front.decode(self._front.recv())

    def play(self, scene):
        for entry in TRAFFIC:
            if entry.scene == scene and isinstance(entry.message, messages.Step):
                self.send(entry.message)
        self.wait(lambda: not self.router.states)

    def send(self, step):
        self.plugins[step.rank].send(msgspec.msgpack.encode(step))

    def wait(self, condition):
        def holds():
            for target, link in self._links.items():
                while link.poll(0):
                    self.router.receive(target, wire.decode(link.recv()))
            return condition()

        wait_for(holds)

    def _connect(self, address, key, name=None):
        link = self._context.socket(zmq.DEALER)
        if name:
            link.routing_id = name
        sockets.connect(link, address, key)
        return link


def test_each_rank_serves_its_own_requests_and_a_repeat_goes_to_the_one_that_has_its_prompt():
    with Rig() as rig:
        first, second = rig.submit("first"), rig.submit("second")
        assert (first.rank, second.rank) == (0, 1) and first.job != second.job
        rig.play("both ranks")
        rig.router.policy.mode = "kv"
        assert rig.submit("repeat").rank == 0
        rig.play("repeat")
        assert rig.tokens == {name: TRUTHS[name]["tokens"] for name in ("first", "second", "repeat")}
        assert rig.router.counts.cached_tokens == 64 and rig.submit("second").rank == 1


def test_an_order_for_a_plug_in_reaches_that_of_its_own_rank():
    with Rig() as rig:
        for rank in (0, 1):
            rig.send(messages.Step(messages.Load(leased=[10 + rank]), rank=rank, number=1))
        assert all(link.poll(20_000) for link in rig.plugins)
        assert [messages.to_plugin.decode(link.recv()) for link in rig.plugins] == list(map(messages.Release, (10, 11)))


def test_closing_the_loop_closes_its_sockets_whether_it_runs_or_never_ran():
    with Rig() as rig:
        rig.loop.close()
        assert rig.hub.socket.context.closed
        rig.running.result(20)
    hub, adapters = Hub(zmq.Context(), HOST, KEY), [make_adapter(RANK_0, time.monotonic)]
    loop = make_loop(adapters, hub, 60)
    loop.close()
    assert hub.socket.context.closed
    loop.run()


def test_one_rank_that_ends_no_step_fails_the_worker():
    with Rig(step_timeout_s=0.1) as rig:
        rig.send(messages.Step(messages.Load(running=1), rank=1, number=1))
        with pytest.raises(GroupBrokenError, match="vLLM has ended no step for --step-timeout-s"):
            rig.running.result(20)
