"""Running a broker until a signal stops it."""

import asyncio
import gc
import os
import signal
import sys
import threading
import time
from contextlib import AsyncExitStack, ExitStack, closing
from pathlib import Path

import structlog
import uvloop

from headrace.broker.broker import Broker
from headrace.broker.node import Node
from headrace.errors import DiskFull
from headrace.journal.disk import Disk
from headrace.journal.file_store import FileStore
from headrace.journal.store import WaitAbandoned
from headrace.maintenance.new_folder import refuse_incomplete
from headrace.malloc_tuning import keep_freed_buffers
from headrace.protocols.compat.fsmq.pool_import import Ledger, import_pool
from headrace.protocols.compat.fsmq.routes import Fsmq
from headrace.protocols.compat.fsmq.webhooks import Webhooks
from headrace.server import keys_file, sockets
from headrace.server.config import Config
from headrace.server.config_sources import Profile
from headrace.server.file_limit import fit_connections
from headrace.server.foreign_data import refuse_foreign_data
from headrace.server.keys_file import KeySource, KeySources
from headrace.server.listeners import Listeners

log = structlog.get_logger()

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
_IMPORT_RETRY_SECONDS = 1
_GC_THRESHOLD = 20_000  # At the default, collections mostly look at requests still in flight.
# A disk thread claims the GIL only after waiting this long without a break. Paced work takes a
# break every few milliseconds and at once takes the GIL back, so at the default it starves syncs.
_SWITCH_SECONDS = 0.0015


def serve(config: Config, profile: Profile, stop_with_stdin: bool = False) -> None:
    """Whatever can be wrong with the settings is found before any data is touched."""
    refuse_foreign_data(config.data_dir)
    refuse_incomplete(config.data_dir)
    if config.tls_files:
        config.tls_files.context()
    own_keys = KeySource(config.keys_path, keys_file.access, required=bool(config.keys_file))
    keys = KeySources([*profile.key_sources, own_keys])
    with ExitStack() as stack:
        claimed = sockets.claim(config, keys.keyring() is not None, bool(profile.name), stack)
        for source in profile.ignored:
            log.warning("ignoring a setting that has no meaning here", setting=source)
        config.max_connections = fit_connections(config.max_connections)
        keep_freed_buffers()
        sys.setswitchinterval(_SWITCH_SECONDS)
        if stop_with_stdin:
            threading.Thread(target=_terminate_at_end_of_input, daemon=True).start()
        broker = _host(config, profile, claimed, stack)
        try:
            uvloop.run(_serve(broker, config, profile, keys, claimed))
        except WaitAbandoned as wait:
            log.warning("stopped waiting; nothing more was confirmed", cause=str(wait))
        log.info("stopped")


def _host(config: Config, profile: Profile, claimed: sockets.Sockets, stack: ExitStack) -> Node:
    if config.store is None:
        store = FileStore(Disk(config.data_dir), config.segment_size, config.min_free_disk)
        return Broker(store, config.limits, config.queue_defaults)
    from headrace.server.cluster_setup import member_of

    _start_collecting()  # Shards come and go, so none of them may be taken to be here to stay.
    return member_of(config, profile, claimed, stack)


def _start_collecting() -> None:
    gc.set_threshold(_GC_THRESHOLD)
    gc.freeze()  # What start-up made is here to stay, so collections need not look at it.
    gc.enable()


async def _serve(
    broker: Node, config: Config, profile: Profile, keys: KeySources, claimed: sockets.Sockets
) -> None:
    signals, began = _catch_signals(broker), time.monotonic()
    ledger, webhooks = Ledger(config.data_dir), Webhooks(profile.fsmq_hooks)
    listeners = Listeners(broker, config, claimed)
    async with AsyncExitStack() as stack:
        enter = stack.enter_async_context
        await enter(listeners.http(Fsmq(ledger, webhooks).routes(profile.fsmq_prefix)))
        await enter(broker.running())
        if profile.fsmq_pool and isinstance(broker, Broker):
            await _import(broker, profile.fsmq_pool, ledger, config.data_dir, signals)
        else:
            ledger.open(create=profile.fsmq_pool is not None)
        broker.keyring, broker.ready = keys.keyring(), True
        stack.callback(asyncio.create_task(keys.watch(broker.use_keys)).cancel)
        await enter(webhooks.running())
        await enter(listeners.others(profile.pong))
        if isinstance(broker, Broker):
            _start_collecting()
        log.info(
            "ready",
            **listeners.locations(),
            data_dir=str(config.data_dir),
            keys=None if broker.keyring is None else len(broker.keyring),
            **broker.summary(),
            recovery_seconds=round(time.monotonic() - began, 3),
        )
        cause = signal.Signals(await signals.get()).name
        listeners.announce_shutdown()
        await _drain(broker, config.shutdown_timeout, cause, signals)


async def _import(
    broker: Broker, pool: Path, ledger: Ledger, data_dir: Path, signals: "asyncio.Queue[int]"
) -> None:
    """On a full disk it waits, and then goes on from where it was."""
    while True:
        try:
            ledger.open(create=True)
            with closing(broker.open_session()) as session:
                await import_pool(pool, session, ledger, data_dir)
        except DiskFull as refusal:
            if not signals.empty():
                raise WaitAbandoned(str(refusal)) from None
            if not broker.awaits_room:
                log.warning("waiting for room to import FSMQ's pool", cause=str(refusal))
            broker.awaits_room = True
            await asyncio.sleep(_IMPORT_RETRY_SECONDS)
        else:
            broker.awaits_room = False
            return


def _catch_signals(broker: Node) -> "asyncio.Queue[int]":
    signals: asyncio.Queue[int] = asyncio.Queue()

    def catch(number: int) -> None:
        signals.put_nowait(number)
        broker.stop_waiting()

    for number in _STOP_SIGNALS:
        if signal.getsignal(number) is not signal.SIG_IGN or number != signal.SIGHUP:  # nohup
            asyncio.get_running_loop().add_signal_handler(number, catch, number)
    return signals


async def _drain(broker: Node, timeout_ms: int, cause: str, signals: "asyncio.Queue[int]") -> None:
    log.info("draining", cause=cause)
    waits = [broker.drain(timeout_ms), signals.get()]  # A second signal hurries.
    tasks = [asyncio.ensure_future(wait) for wait in waits]
    await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    for task in tasks:
        task.cancel()


def _terminate_at_end_of_input() -> None:
    while os.read(0, 4096):
        pass
    os.kill(os.getpid(), signal.SIGTERM)
