"""Importing FSMQ's pool, which has a folder for each queue and a file for each job.

The pool is only read. A ledger records what was imported, so that those jobs keep the ids that
clients know. A batch is in the ledger before it is in the journal. So after a crash only the latest
batch is in doubt, and the queue itself says whether it arrived.
"""

import asyncio
import os
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple, NoReturn

import msgspec
import structlog

from headrace.broker.session import LocalSession
from headrace.errors import (
    Damaged,
    DiskFull,
    HeadraceError,
    InvalidArgument,
    NotFound,
    TooLarge,
    Unavailable,
)
from headrace.wire.ids import format_ids
from headrace.wire.names import check_name

FILE_NAME = "fsmq-import.sqlite"

_SCHEMA = """
CREATE TABLE IF NOT EXISTS jobs (
    id TEXT PRIMARY KEY, queue TEXT, old_id TEXT, batch INTEGER, UNIQUE (queue, old_id)
) WITHOUT ROWID
"""
_FINISHED = 1  # As the file's user_version, which is 0 until then.
_KINDS: dict[int, type[HeadraceError]] = {
    sqlite3.SQLITE_CORRUPT: Damaged,
    sqlite3.SQLITE_NOTADB: Damaged,
    sqlite3.SQLITE_FULL: DiskFull,
}

log = structlog.get_logger()

LOCKED = "-locked"
_BATCH_JOBS = 1000
_BATCH_BYTES = 8 * 2**20


def is_under_way(data_dir: Path) -> bool:
    """Until an import has finished, the file and the journal can disagree."""
    if not (path := data_dir / FILE_NAME).exists():
        return False
    uri = f"{path.absolute().as_uri()}?mode=ro"
    with _explaining(path), closing(sqlite3.connect(uri, uri=True)) as database:
        return not _is_finished(database)


@contextmanager
def _explaining(path: Path) -> Iterator[None]:
    """Only corruption is damage. Any other failure may pass."""
    try:
        yield
    except sqlite3.Error as error:
        kind = _KINDS.get(getattr(error, "sqlite_errorcode", 0) & 0xFF, Unavailable)
        raise kind(f"cannot use {path}: {error}") from None


def _is_finished(database: sqlite3.Connection) -> bool:
    return bool(database.execute("PRAGMA user_version").fetchone()[0] == _FINISHED)


class Ledger:
    """With no file, every id is the broker's own."""

    def __init__(self, data_dir: Path) -> None:
        self._path = data_dir / FILE_NAME
        self._database: sqlite3.Connection | None = None

    def open(self, create: bool) -> None:
        if create or self._path.exists():
            with _explaining(self._path):
                if self._database is None:
                    self._database = sqlite3.connect(self._path, check_same_thread=False)
                self._database.execute("PRAGMA synchronous = EXTRA")
                self._database.execute(_SCHEMA)

    # While serving

    async def own_id(self, queue: str, id: str) -> str:
        found = await self._ask("SELECT old_id, id FROM jobs WHERE queue=? AND old_id=?", queue, id)
        return found.get(id, id)

    async def known_ids(self, ids: list[str]) -> list[str]:
        query = "SELECT id, old_id FROM jobs WHERE id IN (SELECT value FROM json_each(?))"
        found = await self._ask(query, msgspec.json.encode(ids).decode())
        return [found.get(id, id) for id in ids]

    async def _ask(self, query: str, *values: str) -> dict[str, str]:
        if self._database is None:
            return {}
        with _explaining(self._path):
            return await asyncio.to_thread(lambda: dict(self._open.execute(query, values)))

    # While importing

    @property
    def finished(self) -> bool:
        return _is_finished(self._open)

    def finish(self) -> None:
        with _explaining(self._path):
            self._open.execute(f"PRAGMA user_version = {_FINISHED}")

    def old_ids(self, queue: str) -> set[str]:
        return {
            id for (id,) in self._open.execute("SELECT old_id FROM jobs WHERE queue=?", [queue])
        }

    def latest(self) -> tuple[str, str, int] | None:
        """The queue and id of a job in the latest batch, and that batch's number."""
        rows = self._open.execute("SELECT queue, id, batch FROM jobs ORDER BY batch DESC LIMIT 1")
        return next(rows, None)

    def record(self, batch: int, queue: str, pairs: Iterable[tuple[str, str]]) -> None:
        rows = [(id, queue, old_id, batch) for id, old_id in pairs]
        with _explaining(self._path), self._open as database:
            database.executemany("INSERT INTO jobs VALUES (?, ?, ?, ?)", rows)

    def forget(self, batch: int) -> None:
        with _explaining(self._path), self._open as database:
            database.execute("DELETE FROM jobs WHERE batch=?", [batch])

    @property
    def _open(self) -> sqlite3.Connection:
        assert self._database is not None
        return self._database


class _Job(NamedTuple):
    """One file in the pool. Jobs sort oldest first."""

    modified_ns: int
    path: Path
    size_bytes: int

    @property
    def id(self) -> str:
        return self.path.name.removesuffix(LOCKED)


async def import_pool(pool: Path, session: LocalSession, ledger: Ledger, data_dir: Path) -> None:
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


async def _resume(session: LocalSession, ledger: Ledger) -> int:
    queue, id, number = ledger.latest() or ("", "", 0)
    if number:
        try:
            await session.peek(queue, id)
        except NotFound:
            ledger.forget(number)
    return number


async def _store(
    session: LocalSession, ledger: Ledger, number: int, queue: str, batch: list[_Job]
) -> None:
    bodies = await asyncio.to_thread(lambda: [job.path.read_bytes() for job in batch])
    # Nothing is awaited until the end, so the jobs and their locks are synced together, and last.
    ids = format_ids(session.publish_now(queue, bodies))
    try:
        ledger.record(number, queue, zip(ids, [job.id for job in batch], strict=True))
    except HeadraceError:
        # In the same sync as the publish, or a retry would double it.
        session.discard(queue, ids).ignore()
        raise
    locked = [id for id, job in zip(ids, batch, strict=True) if job.path.name.endswith(LOCKED)]
    await asyncio.gather(*[session.lock(queue, id).as_future() for id in locked], session.synced())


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


def _jobs(folder: Path, imported: set[str], session: LocalSession) -> list[_Job]:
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
