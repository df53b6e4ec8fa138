"""Requests with LoRA adapters and images, on an adapter whose vLLM the test plays."""

import pytest
from msgspec.structs import replace

from kvrelay.core.protocol import wire
from kvrelay.core.protocol.block_hashes import BlockHasher, HashInputs
from kvrelay.core.protocol.membership import Limits
from kvrelay.kvtransfer.handoff import Identity
from kvrelay.workers.vllm import messages
from kvrelay.workers.vllm.adapter.adapter import Adapter
from kvrelay.workers.vllm.adapter.loras import LoraStore
from kvrelay.workers.vllm.adapter.pool_mirror import PoolMirror
from tests.workers.vllm.setups import SECRET

A, B, C = (wire.Adapter(name, name * 8) for name in "abc")
KEEP_S, SLOTS, NODES = 10, 2, 2


class Rig:
    def __init__(self):
        self.now, self._steps = 0.0, 0
        self.store = LoraStore(SLOTS, NODES, KEEP_S, self._clock)
        ready = messages.Ready(0, Limits(100, 50, 4), 20, 64, 8, "cpu")
        self.adapter = Adapter(ready, 1, "decode", Identity({}, b"", 64), SECRET, 5, self._clock, self.store)

    def submit(self, name, adapter=None, **more):
        request = wire.Request(name, [1, 2, 3], wire.SamplingParams(4), adapter=adapter)
        self.adapter.receive(b"frontend", wire.Submit(replace(request, **more)))

    def answer(self, adapter, *failures):
        for has_failed in failures:
            self.store.take(messages.Placed(adapter.digest, has_failed))

    def orders(self):
        """Those for the nodes, and those for vLLM."""
        self.adapter.schedule()
        self.store.keep_only(self.adapter.wanted_loras())
        queues = self.store.orders, self.adapter.jobs.orders
        return [[queue.popleft() for _ in range(len(queue))] for queue in queues]

    def step(self, **fields):
        self._steps += 1
        self.adapter.take_step(messages.Step(messages.Load(), number=self._steps, seconds=1.0, **fields))

    def errors(self):
        return {it.key[0]: (it.error, it.is_invalid) for it in self.adapter.outbox.outputs[b"frontend"] if it.error}

    def _clock(self):
        return self.now


def test_a_request_waits_until_every_node_has_its_adapter_and_others_pass_it():
    rig = Rig()
    for name, adapter in {"first": A, "second": replace(A, name="alias"), "base": None}.items():
        rig.submit(name, adapter)
    to_nodes, to_vllm = rig.orders()
    assert to_nodes == [messages.PlaceLora(A)] and [it.adapter for it in to_vllm] == [None]
    assert (rig.adapter.status().waiting, len(list(rig.adapter.queued()))) == (3, 3)
    rig.answer(A, False)
    assert rig.orders() == [[], []]
    rig.answer(A, False)
    assert [it.adapter.digest for it in rig.orders()[1]] == [A.digest] * 2


def test_a_failure_on_one_node_fails_only_that_adapters_requests_and_the_next_one_tries_again():
    rig = Rig()
    for name, adapter in {"lost": A, "cancelled": A, "other": B}.items():
        rig.submit(name, adapter)
    rig.adapter.receive(b"frontend", wire.Cancel(("cancelled", 0)))
    rig.orders()
    rig.answer(A, True, False)
    rig.answer(B, False, False)
    to_nodes, to_vllm = rig.orders()
    assert to_nodes == [messages.RemoveLora(A.digest)] and [it.adapter for it in to_vllm] == [B]
    assert rig.errors() == {"lost": ("The adapter 'a' could not be loaded. The server's log has the cause.", False)}
    rig.submit("again", A)
    assert rig.orders()[0] == [messages.PlaceLora(A)]
    assert rig.adapter.status().adapters.loads == wire.Transfers(done=1, failed=1)


def test_an_adapter_that_vllm_cannot_load_is_the_servers_fault():
    rig = Rig()
    rig.submit("r", A)
    rig.answer(A, False, False)
    rig.adapter.take_refusal(messages.Refused(rig.orders()[1][0].job, 0, "", lacks_adapter=True))
    assert rig.errors() == {"r": ("The adapter 'a' could not be loaded. The server's log has the cause.", False)}
    assert rig.adapter.is_idle


def test_an_adapters_files_stay_while_a_request_has_it_and_for_a_while_after():
    rig = Rig()
    rig.submit("r", A)
    rig.answer(A, False, False)
    rig.orders()
    rig.now += 3 * KEEP_S
    assert rig.orders()[0] == []
    rig.adapter.receive(b"frontend", wire.Cancel(("r", 0)))
    rig.now += KEEP_S - 1
    assert rig.orders()[0] == []
    rig.now += 2
    assert rig.orders()[0] == [messages.RemoveLora(A.digest)]


def test_the_status_has_the_adapters_that_ran_last():
    rig = Rig()
    for adapter in A, B, C:
        rig.submit(adapter.name, adapter)
        rig.answer(adapter, False, False)
    a, b, c = (it.job for it in rig.orders()[1])
    assert rig.adapter.status().adapters.resident == []
    rig.step(chunks=[(a, 0, 3), (b, 0, 3)])
    rig.adapter.receive(b"frontend", wire.Cancel(("b", 0)))
    assert (rig.adapter.status().adapters.in_use, rig.adapter.status().adapters.resident) == (1, [B.digest, A.digest])
    rig.step(chunks=[(c, 0, 3)])
    assert (rig.adapter.status().adapters.in_use, rig.adapter.status().adapters.resident) == (2, [A.digest, C.digest])


def test_a_continued_request_keeps_its_images_and_its_grammar_does_not_carry_them_again():
    rig, images = Rig(), (wire.Image(b"d", 0, 2, data=b"file"),)
    rig.submit("r", images=images, output=[7], params=wire.SamplingParams(4, grammar="g"))
    (add,) = rig.orders()[1]
    assert (add.tokens, add.images, add.constraint.images) == ([1, 2, 3, 7], images, ())


@pytest.mark.parametrize(
    ("adapter", "image", "hits"),
    [
        (A, wire.Image(b"red", 5, 10), 3),
        (A, wire.Image(b"blue", 5, 10), 1),
        (A, wire.Image(b"red", 5, 11), 1),
        (B, wire.Image(b"red", 5, 10), 0),
        (None, wire.Image(b"red", 5, 10), 0),
    ],
)
def test_the_mirror_has_a_block_only_under_its_own_adapter_and_picture(adapter, image, hits):
    hasher, tokens = BlockHasher(SECRET, 4), list(range(12))
    mirror = PoolMirror(9, hasher)
    mirror.apply(messages.Stored([b"0"], None, tokens[:4], "salt", A.digest))
    mirror.apply(messages.Stored([b"1", b"2"], b"0", tokens[4:], "", A.digest, [wire.Image(b"red", 1, 6)]))
    assert mirror.count_hits(hasher.chain(None, tokens, HashInputs("salt", adapter, (image,)))) == hits
