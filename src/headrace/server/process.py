"""Running a broker until a signal stops it."""

import asyncio
import errno
import gc
import ipaddress
import os
import resource
import signal
import socket
import threading
import time
from contextlib import suppress

import structlog
import uvloop

from headrace.allocator import keep_freed_buffers
from headrace.broker.broker import Broker
from headrace.errors import InvalidArgument
from headrace.journal.disk import Disk
from headrace.journal.file_store import FileStore
from headrace.protocols.resp import listener
from headrace.server.config import Config
from headrace.wire.address import Address, keep_alive

log = structlog.get_logger()

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
_OWN_DESCRIPTORS = 200


def serve(config: Config, stop_with_stdin: bool = False) -> None:
    # The port is claimed first, so that a taken one is reported before any data is touched.
    with _bind(config.resp_addr, config.allow_anonymous) as listening:
        _allow_descriptors(config.max_connections + _OWN_DESCRIPTORS)
        keep_freed_buffers()
        uvloop.run(_serve(config, listening, stop_with_stdin))


async def _serve(config: Config, listening: socket.socket, stop_with_stdin: bool) -> None:
    signals: asyncio.Queue[int] = asyncio.Queue()
    for number in _STOP_SIGNALS:
        if signal.getsignal(number) is not signal.SIG_IGN or number != signal.SIGHUP:  # nohup
            asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, number)
    if stop_with_stdin:
        threading.Thread(target=_terminate_at_end_of_input, daemon=True).start()

    began = time.monotonic()
    store = FileStore(Disk(config.data_dir), config.segment_size, config.min_free_disk)
    broker = Broker(store, config.limits)
    async with broker.running(), listener.serving(broker, listening):
        gc.freeze()  # What start-up made is here to stay, so collections need not look at it.
        log.info(
            "ready",
            url=Address(*listening.getsockname()[:2]).url,
            data_dir=str(config.data_dir),
            queues=len(broker.engine.state.queues),
            messages=broker.engine.state.depth,
            recovery_seconds=round(time.monotonic() - began, 3),
        )
        cause = signal.Signals(await signals.get()).name
        log.info("draining", cause=cause, leases=len(broker.engine.state.leases))
        waits = [broker.drain(config.shutdown_timeout), signals.get()]  # A second signal hurries.
        tasks = [asyncio.ensure_future(wait) for wait in waits]
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for task in tasks:
            task.cancel()
    log.info("stopped")


def _terminate_at_end_of_input() -> None:
    while os.read(0, 4096):
        pass
    os.kill(os.getpid(), signal.SIGTERM)


def _bind(address: Address, allow_anonymous: bool) -> socket.socket:
    try:
        found = socket.getaddrinfo(*address, type=socket.SOCK_STREAM)
        family, *_, resolved = min(found, key=lambda each: each[0] != socket.AF_INET)
        if not (allow_anonymous or ipaddress.ip_address(resolved[0]).is_loopback):
            raise InvalidArgument(
                f"anyone who can reach {address} could read and purge every queue; "
                "listen on 127.0.0.1, or pass --allow-anonymous on a network that you trust"
            )
        listening = socket.create_server(resolved, family=family)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise InvalidArgument(
                f"{address} is already in use; stop what listens there, or choose another "
                "address with --resp-addr"
            ) from None
        raise InvalidArgument(
            f"cannot listen on {address}: {error.strerror}; choose another with --resp-addr"
        ) from None
    keep_alive(listening)
    return listening


def _allow_descriptors(wanted: int) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        with suppress(ValueError, OSError):
            ceiling = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
            resource.setrlimit(resource.RLIMIT_NOFILE, (ceiling, hard))
