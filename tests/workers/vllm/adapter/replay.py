"""Plays a recording to real adapters, which talk to each other and to a real router in memory."""

import json
from collections import defaultdict, deque
from types import SimpleNamespace

from kvrelay.core.config import ServeConfig
from kvrelay.core.protocol import wire
from kvrelay.core.protocol.block_hashes import BlockHasher
from kvrelay.core.protocol.membership import Member
from kvrelay.kvtransfer.handoff import Identity
from kvrelay.router.dispatch import Dispatcher
from kvrelay.workers.engine.output_publisher import OutputPublisher
from kvrelay.workers.vllm import messages
from kvrelay.workers.vllm.adapter.adapter import Adapter
from tests.workers.vllm.recording import (
    BLOCK_SIZE,
    PREFILL,
    RANK_0,
    RANK_1,
    TIMEOUT_S,
    load_traffic,
    over_the_wire,
    read,
)
from tests.workers.vllm.setups import SECRET

FRONTEND = b"frontend"
TRAFFIC = load_traffic()
TRUTHS = json.loads(read("transformers.json"))
READY = {it.target: it.message for it in TRAFFIC if isinstance(it.message, messages.Ready)}
REQUESTS = {it.message.request.id: it.message.request for it in TRAFFIC if isinstance(it.message, wire.Submit)}
PEER = next(filter(None, (getattr(it.message, "prefill", None) for it in TRAFFIC)))


def make_adapter(target, clock, **kv_format):
    ready = READY[target]
    identity = Identity(ready.limits.kv_format | kv_format, b"", ready.block_bytes)
    role, num_ranks = ("prefill", 1) if target == PREFILL else ("decode", 2)
    return Adapter(ready, num_ranks, role, identity, SECRET, TIMEOUT_S, clock)


def make_router(send, clock, **flags):
    return Dispatcher(ServeConfig(model="m", **flags), BlockHasher(SECRET, BLOCK_SIZE), send, clock)


class Replay:
    def __init__(self, **prefill_kv_format):
        self.now = 0.0
        self.left = deque(TRAFFIC)
        self.adapters = {
            it: make_adapter(it, self._clock, **prefill_kv_format if it == PREFILL else {}) for it in READY
        }
        for rank in (ranks := [self.adapters[RANK_0], self.adapters[RANK_1]]):
            rank.join(ranks)
        self.orders = defaultdict(list)  # By target: what the adapter has told vLLM.
        self.outputs = defaultdict(list)  # By request.
        self.statuses = {}
        self._publishers = {target: OutputPublisher(adapter) for target, adapter in self.adapters.items()}
        self._in_flight = deque()
        self._router = make_router(lambda target, it: self._publishers[target].receive(FRONTEND, it), self._clock)
        prefill = Member(PREFILL, "prefill", "ready", address="p")
        self._router.set_members([prefill, Member("d", "decode", "ready", address="0", further_addresses=["1"])])
        self._settle()

    def play(self, until=lambda entry: False):
        """Stops before the first entry that is wanted."""
        while self.left and not until(entry := self.left[0]):
            self.left.popleft()
            self.wait(entry.at - self.now)
            self.give(entry.target, entry.message)
        return self

    def up_to(self, scene):
        return self.play(lambda entry: entry.scene == scene)

    def through(self, scene):
        self.up_to(scene).play(lambda entry: entry.scene != scene).wait(0.25)  # For the next status.
        return self

    def give(self, target, message):
        match message := over_the_wire(message):
            case wire.Submit() | wire.Cancel():
                self._publishers[target].receive(FRONTEND, message)
            case messages.Step():
                self.adapters[target].take_step(message)
            case messages.Refused():
                self.adapters[target].take_refusal(message)
        self._settle()

    def wait(self, seconds):
        end = self.now + seconds
        while self.now < end:
            self.now = min(end, self.now + 0.25)
            self._router.tick()
            self._settle()

    def tokens(self, name):
        """With the request's earlier output. Each must have come at its own position."""
        tokens = list(REQUESTS[name].output)
        for output in self.outputs[name]:
            assert output.position == len(tokens)
            tokens += [token.id for token in output.tokens]
        return tokens

    def report(self, name):
        return [output.report for output in self.outputs[name] if output.report][-1]

    def indexed(self, name):
        """By target that has any: how many of that request's prompt tokens the router takes to be cached there."""
        request, fleet = REQUESTS[name], self._router.fleet
        depths = fleet.index.match(self._router.hasher.chain(None, request.prompt, request)).depths
        return {target: depths[it.slot] * BLOCK_SIZE for target, it in fleet.workers.items() if depths[it.slot]}

    def _clock(self):
        return self.now

    def _settle(self):
        while True:
            for target, adapter in self.adapters.items():
                adapter.schedule()
                self._publishers[target].send(self._links_of(target))
                while adapter.jobs.orders:
                    self.orders[target].append(over_the_wire(adapter.jobs.orders.popleft()))
            if not self._in_flight:
                return
            receive, sender, message = self._in_flight.popleft()
            receive(sender, over_the_wire(message))

    def _links_of(self, target):
        def reply(receiver, message):
            if receiver == FRONTEND:
                self._in_flight.append((self._take, target, message))
            else:
                self._in_flight.append((self.adapters[receiver.decode()].receive_from_peer, PEER, message))
            return True

        def send(peer, message):
            self._in_flight.append((self._publishers[peer.id].receive, target.encode(), message))

        return SimpleNamespace(reply=reply, send=send)

    def _take(self, target, message):
        """The router hears only of the caches and the load, since the requests are the recording's."""
        if isinstance(message, wire.Status):
            self.statuses[target] = message
        if isinstance(message, wire.Status | wire.CacheEvents):
            self._router.receive(target, message)
        for output in message.outputs if isinstance(message, wire.Outputs) else ():
            self.outputs[output.key[0]].append(output)
