import asyncio
import threading
from collections import Counter

import pytest

from kvrelay.frontend.api.fields.bodies import Body
from kvrelay.frontend.preprocessing.preprocessing_pool import PreprocessingPool


def test_a_burst_of_small_requests_is_planned_in_order_and_lets_the_event_loop_turn():
    async def run():
        pool, turn = PreprocessingPool(inline=True), 0
        burst = asyncio.gather(*(pool.preprocess(b"{}", Body.parse, lambda _: turn) for _ in range(500)))
        while not burst.done():
            turn += 1
            await asyncio.sleep(0)
        return burst.result()

    turns = asyncio.run(run())
    assert turns == sorted(turns)
    assert max(Counter(turns).values()) <= 16


@pytest.mark.parametrize(("size", "smaller"), [(2**20, 2**16), (2**21, 2**20)])
def test_a_full_lane_holds_up_no_smaller_body_nor_reply_and_drops_the_work_that_is_cancelled(size, smaller):
    release, begun = threading.Event(), []

    def work():
        begun.append(None)
        release.wait(60)

    async def run():
        pool = PreprocessingPool(inline=True)
        crowd = [asyncio.create_task(pool.run(work, size)) for _ in range(20)]
        await asyncio.sleep(0)
        assert await pool.run(lambda: "served", smaller) == "served"
        assert await pool.encode(lambda: "encoded", size) == "encoded"
        assert not any(task.done() for task in crowd)
        for task in crowd:
            task.cancel()
        await asyncio.wait(crowd)
        release.set()
        await pool.run(list, size)

    asyncio.run(run())
    assert len(begun) <= 4
