"""An event loop whose time jumps to the next timer."""

import asyncio
import selectors


class VirtualTimeLoop(asyncio.SelectorEventLoop):
    def __init__(self):
        self._now = 1_000_000.0
        loop = self

        class Selector(selectors.SelectSelector):
            def select(self, timeout=None):
                assert timeout is not None, "every task waits, and no timer is set"
                loop._now += timeout
                return []

        super().__init__(Selector())
        self._clock_resolution = 1e-6

    def time(self):
        return self._now


class LoopClock:
    sleep = staticmethod(asyncio.sleep)
    timeout = staticmethod(asyncio.timeout)

    def now(self):
        return asyncio.get_running_loop().time()
