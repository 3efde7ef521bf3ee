"""SIGTERM and SIGINT, heard whatever the main thread is doing, and never by a child."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from headrace.client import background_loop

_SIGNALS = (signal.SIGTERM, signal.SIGINT)

_restore: Callable[[], None] | None = None
_forking = threading.local()


@contextmanager
def handled_by(stop: Callable[[], None]) -> Iterator[None]:
    """The first signal calls `stop`, perhaps twice, on other threads. A second ends the process.

    Python runs a handler only when the main thread returns from C code. The wake-up descriptor
    needs no such luck, but the application may take it over. So both are used.
    """
    global _restore
    loop = background_loop.loop()

    def handle(number: int, frame: object) -> None:
        make_fatal()
        loop.call_soon_threadsafe(stop)  # The interrupted code may hold a lock that it needs.

    def restore() -> None:
        global _restore
        _restore = None
        signal.set_wakeup_fd(descriptor)
        for number, handler in handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    background_loop.start_thread(partial(_listen, reader, stop))
    descriptor = signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
    handlers = {number: signal.signal(number, handle) for number in _SIGNALS}
    _restore = restore
    try:
        yield
    finally:
        restore()
        os.write(writer, b"\0")  # Closing is not enough, since a child may have a copy.
        os.close(writer)


def make_fatal() -> None:
    for number in _SIGNALS:
        signal.signal(number, signal.SIG_DFL)


def _listen(reader: int, stop: Callable[[], None]) -> None:
    stopping = False
    with open(reader, "rb", buffering=0) as numbers:
        while number := int.from_bytes(numbers.read(1)):
            if number in _SIGNALS:
                if stopping:
                    os._exit(128 + number)
                stopping = True
                stop()


# A child may be signalled before it has run at all, so the signals wait until it is ready for them.


def _before_fork() -> None:
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS if _restore else ())


def _after_fork() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _after_fork_in_child() -> None:
    if _restore:
        _restore()
    _after_fork()


os.register_at_fork(
    before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork_in_child
)
