"""An event loop on simulated time: it never waits, and does the same on every run."""

import asyncio


class Loop(asyncio.BaseEventLoop):
    def __init__(self):
        super().__init__()
        self.seconds = 0.0
        self._selector = self

    def time(self):
        return self.seconds

    def select(self, timeout):
        assert timeout is not None, "every task waits, and nothing will wake one"
        self.seconds += timeout
        return []

    def _process_events(self, events):
        pass

    def _write_to_self(self):
        pass
