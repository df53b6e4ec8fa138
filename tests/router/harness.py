"""A dispatcher whose workers are played by the test."""

import random

from kvrelay.core.config import ServeConfig
from kvrelay.core.protocol import wire
from kvrelay.core.protocol.block_hashes import BlockHasher, HashInputs
from kvrelay.core.protocol.membership import Member
from kvrelay.router.dispatch import Dispatcher

HASHER = BlockHasher(b"secret", 16)


def names_of(prompt, salt=""):
    HASHER.extend(block_hashes := [], prompt, HashInputs(salt))
    return block_hashes


class Harness:
    """Every worker has measured 40,000 prompt tokens a second, and 10 ms a decode step."""

    def __init__(self, prefill=1, decode=2, **flags):
        self.now, self.sent, self.greetings, self.tokens, self.errors = 0.0, [], [], [], []
        config = ServeConfig(**{"model": "m", "disagg": "always"} | flags)
        self.dispatcher = Dispatcher(config, HASHER, self._send, lambda: self.now, random.Random(0))
        self.members = [Member(f"p{i}", "prefill", "ready", address=f"p{i}") for i in range(prefill)]
        self.members += [Member(f"d{i}", "decode", "ready", address=f"d{i}") for i in range(decode)]
        self.dispatcher.set_members(self.members)
        for member in self.members:
            self.dispatcher.receive(member.id, wire.CacheEvents(0, [], [], snapshot=True))
            self.status(member.id)
        self.dispatcher.tick()

    def _send(self, worker, message):
        (self.greetings if isinstance(message, wire.Subscribe) else self.sent).append((worker, message))

    def status(self, worker, **fields):
        usual = {"prefill": wire.Sample(40_000, 1), "decode": wire.Sample(100, 1)}
        self.dispatcher.receive(worker, wire.Status(**{"total_blocks": 10**5, "max_running": 256} | usual | fields))

    def cache(self, worker, prompt, number=1):
        self.dispatcher.receive(worker, wire.CacheEvents(number, names_of(prompt), []))

    def submit(self, name="r", prompt=(1,), salt="", adapter=None, images=(), **options):
        request = wire.Request(
            name, list(prompt), wire.SamplingParams(999), cache_salt=salt, adapter=adapter, images=images
        )
        return self.dispatcher.submit(
            request, lambda new, _: self.tokens.extend(t.id for t in new), self.errors.append, **options
        )

    def route(self, prompt, **options):
        """The ids of the decode worker and the prefill worker. The request stays open."""
        route = self.submit(f"r{len(self.sent)}", prompt, **options).route
        return route.decode.member.id, route.prefill and route.prefill.member.id

    def output(self, worker, attempt, position, ids, finish=None, report=None):
        output = wire.Output(("r", attempt), position, [wire.Token(i) for i in ids], finish, report)
        self.dispatcher.receive(worker, wire.Outputs([output]))

    def set_state(self, worker, state, address=None):
        at = next(at for at, member in enumerate(self.members) if member.id == worker)
        old = self.members[at]
        self.members[at] = Member(worker, old.role, state, address=address or old.address)
        self.dispatcher.set_members(self.members)

    def wait(self, seconds, heard=()):
        self.now += seconds
        for worker in heard:
            self.status(worker)
        self.dispatcher.tick()
