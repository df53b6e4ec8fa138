import asyncio
from collections import Counter

from kvrelay.frontend.bodies import Body
from kvrelay.frontend.lanes import Lanes


def test_a_burst_of_small_requests_is_planned_in_order_and_lets_the_event_loop_turn():
    async def run():
        lanes, turn = Lanes(inline=True), 0
        burst = asyncio.gather(*(lanes.plan(b"{}", Body.parse, lambda _: turn) for _ in range(500)))
        while not burst.done():
            turn += 1
            await asyncio.sleep(0)
        return burst.result()

    turns = asyncio.run(run())
    assert turns == sorted(turns)
    assert max(Counter(turns).values()) <= 16
