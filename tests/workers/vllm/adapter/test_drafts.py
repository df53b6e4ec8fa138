"""A step of vLLM's that gives a stream several tokens."""

from msgspec.structs import replace

from kvrelay.core.protocol import wire
from kvrelay.kvtransfer.handoff import Identity
from kvrelay.workers.vllm import messages
from kvrelay.workers.vllm.adapter.adapter import Adapter
from tests.workers.vllm.adapter.replay import READY
from tests.workers.vllm.recording import RANK_0, TIMEOUT_S
from tests.workers.vllm.setups import SECRET


def test_the_status_counts_its_drafts_and_every_token():
    ready = replace(READY[RANK_0], limits=replace(READY[RANK_0].limits, speculation="ngram"))
    adapter = Adapter(ready, 1, "decode", Identity({}, b"", ready.block_bytes), SECRET, TIMEOUT_S, lambda: 0.0)
    assert adapter.status().drafts == {}
    outputs = [messages.Generated(job, [wire.Token(5)] * count) for job, count in enumerate([2, 1, 1])]
    for number in (1, 2):
        step = messages.Step(messages.Load(3), 0.01, 3, outputs=outputs, number=number, drafts=wire.Drafts(4, 1))
        adapter.take_step(step)
    status = adapter.status()
    assert (status.drafts, status.work.tokens) == ({"context": wire.Drafts(8, 2)}, 8)
