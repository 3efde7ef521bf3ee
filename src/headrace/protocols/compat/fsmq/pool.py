"""Importing FSMQ's pool: a folder for each queue, and a file for each job. It is only read.

A batch is in the ledger before it is in the journal. So after a crash only the latest is in doubt,
and the queue itself says whether it arrived.
"""

import asyncio
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, NoReturn

import structlog

from headrace.broker.session import Session
from headrace.core.name_checks import check_name
from headrace.errors import DiskFull, HeadraceError, InvalidArgument, NotFound, TooLarge
from headrace.protocols.compat.fsmq.ledger import Ledger
from headrace.wire.ids import format_ids

log = structlog.get_logger()

LOCKED = "-locked"
_BATCH_JOBS = 1000
_BATCH_BYTES = 8 * 2**20


class _Job(NamedTuple):
    modified_ns: int
    path: Path
    size_bytes: int

    @property
    def id(self) -> str:
        return self.path.name.removesuffix(LOCKED)


async def import_pool(pool: Path, session: Session, ledger: Ledger, data_dir: Path) -> None:
    """Once only. Call it before any client is let in."""
    if ledger.finished:
        return
    number, count = await _resume(session, ledger), 0
    for folder in await asyncio.to_thread(list, _folders(pool, data_dir)):
        queue = folder.relative_to(pool).as_posix()
        try:
            check_name(queue, "its name")
            jobs = await asyncio.to_thread(_jobs, folder, ledger.old_ids(queue), session)
            for batch in _batches(jobs):
                number, count = number + 1, count + len(batch)
                await _store(session, ledger, number, queue, batch)
        except DiskFull:
            raise  # The caller waits for room.
        except HeadraceError as error:
            raise InvalidArgument(f"cannot import {str(folder)!r}: {error}") from None
    ledger.finish()
    log.info("imported FSMQ's pool", pool=str(pool), jobs=count)


async def _resume(session: Session, ledger: Ledger) -> int:
    queue, id, number = ledger.latest() or ("", "", 0)
    if number:
        try:
            await session.peek(queue, id)
        except NotFound:
            ledger.forget(number)
    return number


async def _store(
    session: Session, ledger: Ledger, number: int, queue: str, batch: list[_Job]
) -> None:
    bodies = await asyncio.to_thread(lambda: [job.path.read_bytes() for job in batch])
    # Nothing is awaited until the end, so the jobs and their locks are synced together, and last.
    ids = format_ids(session.publish_now(queue, bodies))
    try:
        ledger.record(number, queue, zip(ids, [job.id for job in batch], strict=True))
    except HeadraceError:
        session.discard(queue, ids)  # In the same sync as the publish, or a retry would double it.
        raise
    for id, job in zip(ids, batch, strict=True):
        if job.path.name.endswith(LOCKED):
            session.lock(queue, id)
    await session.synced()


def _folders(pool: Path, data_dir: Path) -> Iterator[Path]:
    """A queue with `/` in its name is a folder in a folder."""
    for parent, names, _ in (
        os.walk(pool, onerror=_raise, followlinks=True) if pool.exists() else ()
    ):
        names[:] = [
            name
            for name in sorted(names)
            if name != "lost+found" and not Path(parent, name).samefile(data_dir)
        ]
        yield from (Path(parent, name) for name in names)


def _jobs(folder: Path, imported: set[str], session: Session) -> list[_Job]:
    """Those not yet imported, oldest first."""
    jobs: dict[str, _Job] = {}
    for path in folder.iterdir():
        if path.name.startswith(".") or not path.is_file():
            continue
        status = path.stat()
        job = _Job(status.st_mtime_ns, path, status.st_size)
        check_name(job.id, "a job's id")
        if job.size_bytes > session.limits.max_body:
            raise TooLarge(f"{path.name} has {job.size_bytes:,} bytes; raise max_body to take it")
        if jobs.setdefault(job.id, job) is not job:
            raise InvalidArgument(f"it has both {job.id} and {job.id}{LOCKED}; remove one")
    return sorted(job for id, job in jobs.items() if id not in imported)


def _batches(jobs: list[_Job]) -> Iterator[list[_Job]]:
    start = size_bytes = 0
    for stop, job in enumerate(jobs, 1):
        size_bytes += job.size_bytes
        if stop in (len(jobs), start + _BATCH_JOBS) or size_bytes >= _BATCH_BYTES:
            yield jobs[start:stop]
            start, size_bytes = stop, 0


def _raise(error: OSError) -> NoReturn:
    raise error
