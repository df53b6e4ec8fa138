import asyncio

import pytest

from kvrelay.core.errors import OverloadedError
from kvrelay.frontend.http import memory_budget as budget_module
from kvrelay.frontend.http.memory_budget import Budget

MIB = 2**20


class Holds:
    def __init__(self):
        self.budget, self.ended = Budget(100 * MIB), asyncio.Queue()

    def add(self, name, mib, waited_s=None):
        hold = self.budget.hold(lambda _: self.ended.put_nowait(name))
        hold.resize(int(mib * MIB))
        if waited_s is not None:
            hold.waiting_since = asyncio.get_running_loop().time() - waited_s
        return hold

    def take_ended(self):
        return [self.ended.get_nowait() for _ in range(self.ended.qsize())]


def on_a_loop(test):
    async def run():
        await test(Holds())

    return lambda: asyncio.run(run())


@on_a_loop
async def test_a_small_request_ends_the_newest_large_one(holds):
    holds.add("old", 55), holds.add("new", 44), holds.add("medium", 1), holds.add("small", 0.01)
    assert holds.take_ended() == ["new"]


@on_a_loop
async def test_many_medium_requests_do_not_end_a_larger_one_that_runs(holds):
    holds.add("large", 20)
    for _ in range(80):
        holds.add("medium", 1)
    with pytest.raises(OverloadedError):
        holds.add("medium", 1)
    holds.add("small", 0.1)
    assert holds.take_ended() == ["medium"]


@on_a_loop
async def test_small_replies_that_are_long_unread_make_way_for_large_requests(holds):
    for _ in range(30):
        holds.add("unread", 1, waited_s=50)
    holds.add("large", 40), holds.add("large", 40)
    assert holds.take_ended() == ["unread"] * 10


@on_a_loop
async def test_a_large_newcomer_is_refused_before_a_reply_that_is_being_read_is_cut(holds):
    holds.add("read", 60, waited_s=0)
    with pytest.raises(OverloadedError):
        holds.add("new", 50)
    assert holds.take_ended() == [] and holds.budget.held == 60 * MIB


@on_a_loop
async def test_an_unread_reply_makes_way_for_a_larger_one(holds):
    holds.add("unread", 30, waited_s=10), holds.add("read", 40, waited_s=0), holds.add("new", 50)
    assert holds.take_ended() == ["unread"]


@on_a_loop
async def test_one_request_larger_than_the_budget_is_served_beside_small_ones(holds):
    giant, small = holds.add("giant", 500), holds.add("small", 1)
    with pytest.raises(OverloadedError):
        holds.add("second giant", 500)
    giant.release(), small.release()
    assert holds.take_ended() == [] and holds.budget.held == 0


@on_a_loop
async def test_a_paused_stream_counts_with_its_prompt(holds):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(budget_module, "_SWEEP_S", 0.01)
        for name, waited_s in (("older", 20), ("newer", 2), ("flowing", None)):
            holds.add(name, 0, waited_s).size_if_stalled = 60 * MIB
        assert await asyncio.wait_for(holds.ended.get(), 20) == "older"
    assert holds.budget.held == 60 * MIB
