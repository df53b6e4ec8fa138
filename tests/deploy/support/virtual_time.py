"""An event loop on which tasks meet in the same order on every run, however busy the machine is."""

import asyncio
import selectors

_TURN_S = 1e-4  # Or a task that never waits would stop the clock.


class _Selector(selectors.DefaultSelector):
    now = 0.0

    def select(self, timeout):
        self.now += max(timeout, _TURN_S)
        return super().select(0)


class _Loop(asyncio.SelectorEventLoop):
    def __init__(self):
        self._clock = _Selector()
        super().__init__(self._clock)

    def time(self):
        return self._clock.now

    def run_in_executor(self, _, function, *arguments):
        async def call():
            return function(*arguments)

        return self.create_task(call())


def run(coroutine, seconds=20):
    """A wait takes no real time, and work for threads is done on the loop."""

    async def bounded():
        async with asyncio.timeout(seconds):
            await coroutine

    with asyncio.Runner(loop_factory=_Loop) as runner:
        runner.run(bounded())
