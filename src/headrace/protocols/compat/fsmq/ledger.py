"""What was imported from FSMQ's pool, so that those jobs keep the ids that clients know."""

import asyncio
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import msgspec

from headrace.errors import Damaged, DiskFull, HeadraceError, Unavailable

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
