"""Flows in a frontend's queues and in its router, and their places in vLLM's queue."""

import asyncio

import pytest

from kvrelay.core.errors import OverloadedError
from kvrelay.core.protocol import wire
from kvrelay.core.protocol.wire import BATCH, INTERACTIVE, Flow
from kvrelay.core.tenants import Tenant
from kvrelay.frontend.http.memory_budget import Budget
from kvrelay.frontend.preprocessing.fair_gate import FairGate
from kvrelay.workers.engine.sequence import Sequence
from kvrelay.workers.vllm.adapter.places import CLASS_DELAY_S, give_place, place_of
from tests.router.harness import Harness


def request_of(flow, name="r", length=1):
    return wire.Request(name, [1] * length, wire.SamplingParams(9), order=wire.Order(flow=flow))


def fill(harness, flow):
    """Returns how many of its requests got in before a 429."""
    for count in range(100):
        try:
            harness.dispatcher.check_room(1, flow)
        except OverloadedError:
            return count
        harness.dispatcher.submit(request_of(flow, f"{flow}{count}"), None, None)
    pytest.fail("the queue has no bound")


@pytest.mark.parametrize(
    ("flow", "places"),
    [(Flow("b"), 18), (Flow("b", weight=3), 27), (Flow("b", INTERACTIVE), 32), (Flow("a", BATCH), 4)],
)
def test_a_full_queue_refuses_only_the_flow_that_is_over_its_share(flow, places):
    harness = Harness(max_queued_requests=36)
    assert [fill(harness, it) for it in (Flow("a"), flow, Flow("a"))] == [36, places, 0]


@pytest.mark.parametrize(("flow", "worker"), [(Flow("b", INTERACTIVE), "d0"), (Flow("c", BATCH), "d1")])
def test_the_router_counts_only_the_load_that_a_request_would_wait_for(flow, worker):
    harness = Harness(prefill=0)
    harness.status("d0", running=8, waiting=12, max_running=8, flows=[(Flow("a"), 20)])
    harness.status("d1", running=8, waiting=2, max_running=8, flows=[(Flow("b", INTERACTIVE), 10)])
    state = harness.dispatcher.submit(request_of(flow), None, None)
    assert state.decode_worker == worker
    harness.set_state(worker, "lost")
    assert [message.request.order.flow for _, message in harness.sent if isinstance(message, wire.Submit)] == [flow] * 2


def test_bodies_are_tokenised_by_turns_and_a_client_that_leaves_loses_no_slot():
    async def main():
        gate, served = FairGate(1), []

        async def work(flow):
            await gate.acquire(flow, 100)
            served.append(flow.tenant)
            asyncio.get_running_loop().call_soon(gate.release)

        await gate.acquire(Flow(), 1)
        tasks = [asyncio.create_task(work(flow)) for flow in [Flow("a")] * 8 + [Flow("b", weight=2)] * 6]
        await asyncio.sleep(0)
        tasks[0].cancel()  # While it waits.
        gate.release()
        tasks[8].cancel()  # Just as it is let in.
        await asyncio.wait(tasks, timeout=5)
        return "".join(served)

    assert asyncio.run(main()) == "bbabbabaaaaa"


def test_a_full_memory_budget_ends_a_request_of_the_tenant_that_holds_the_most_for_its_weight():
    async def main():
        budget, ended = Budget(100), []
        for index, (name, weight, size) in enumerate([("a", 1, 20), ("a", 1, 20), ("b", 2, 30), ("b", 2, 35)]):
            hold = budget.hold(lambda _, index=index: ended.append(index))
            hold.tenant = Tenant(name, weight=weight)
            hold.resize(size)
        return ended

    assert asyncio.run(main()) == [1]


def test_vllm_gets_the_class_and_the_share_as_a_time_of_arrival():
    queue = []
    arrivals = [Flow("evals", BATCH), *[Flow("a")] * 4, Flow("b"), Flow("chat", INTERACTIVE)]
    for index, flow in enumerate(arrivals):
        give_place(sequence := Sequence(request_of(flow, length=1000), b"", index / 100), queue, 1e-3, CLASS_DELAY_S)
        queue.append(sequence)
    assert [it.request.order.flow.tenant for it in sorted(queue, key=place_of)] == ["chat", *"abaaa", "evals"]
    give_place(late := Sequence(request_of(Flow("a")), b"", 2 * CLASS_DELAY_S), [], 1e-3, CLASS_DELAY_S)
    assert place_of(late) > place_of(queue[0])
