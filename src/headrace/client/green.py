"""The background loop under gevent, where every green thread shares one thread of the system.

asyncio keeps one running loop for each such thread, so the application would take ours for its
own, and could start none. Ours is therefore the running loop only while its greenlet runs.
"""

import asyncio
import os
import sys
from typing import Any


def is_patched() -> bool:
    monkey = sys.modules.get("gevent.monkey")
    return bool(monkey and monkey.is_module_patched("threading"))


def start(loop: asyncio.AbstractEventLoop) -> None:
    gevent, greenlet = sys.modules["gevent"], sys.modules["greenlet"]
    applications_loop = None

    def run() -> None:
        loop.call_soon(sys.set_asyncgen_hooks, *sys.get_asyncgen_hooks())  # These are shared too.
        asyncio._set_running_loop(None)
        loop.run_forever()

    def on_switch(event: str, greenlets: tuple[Any, Any]) -> None:
        nonlocal applications_loop
        origin, target = greenlets
        if target is ours:
            applications_loop = asyncio._get_running_loop()
            asyncio._set_running_loop(loop)
        elif origin is ours:
            asyncio._set_running_loop(applications_loop)
        if earlier:
            earlier(event, greenlets)

    ours = gevent.spawn(run)
    earlier = greenlet.settrace(on_switch)
    # Unlike a thread, a greenlet would live on in a child, and take its parent's messages.
    os.register_at_fork(after_in_child=lambda: ours.kill(block=False))
