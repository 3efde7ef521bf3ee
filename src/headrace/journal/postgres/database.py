"""Statements against a PostgreSQL that may restart, fail over or fall silent.

Each commits by itself, so a client that freezes holds no lock. Each is safe to repeat, so an
unknown outcome is settled by running it again.
"""

import asyncio
import os
import socket
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import psycopg
import structlog
from psycopg.conninfo import conninfo_to_dict

from headrace.backoff import Backoff
from headrace.errors import InvalidArgument
from headrace.journal.store import StoreError

log = structlog.get_logger()

Rows = list[tuple[Any, ...]]
_Connection = psycopg.AsyncConnection[tuple[Any, ...]]

MAX_CONNECTIONS = 16
_BACKOFF = Backoff(first_seconds=0.02, longest_seconds=0.25)

# The classes of SQLSTATE that time can cure: the connection, a server that is now a standby, a
# deadlock, a lack of resources, a lock, a shutdown, and the server's own I/O.
_TRANSIENT = ("08", "25", "40", "53", "55", "57", "58")
_SESSION = """
SELECT current_setting('fsync'),
    set_config('synchronous_commit', CASE current_setting('synchronous_commit')
        WHEN 'remote_apply' THEN 'remote_apply' ELSE 'on' END, false),
    set_config('default_transaction_isolation', 'read committed', false),
    set_config('client_min_messages', 'warning', false),
    set_config('statement_timeout', '0', false),
    set_config('lock_timeout', '1s', false)
"""


class Interrupted(StoreError):
    """The statement may or may not have taken effect, and another try could work."""


class Refused(StoreError):
    """The statement had no effect, and would be refused again."""

    def __init__(self, text: str, sqlstate: str | None = None) -> None:
        super().__init__(text)
        self.sqlstate = sqlstate


class Database:
    """A pool of connections, which tells failures that time can cure from those that it cannot."""

    def __init__(self, url: str, client: str, timeout_seconds: float) -> None:
        """`client` names the connections, so that others can end them."""
        try:
            given = conninfo_to_dict(url)
        except (psycopg.Error, ValueError):  # Its text may quote the password.
            raise InvalidArgument(
                "the store's URL is malformed; write it like postgresql://user@host:5432/database, "
                "with any special characters percent-encoded"
            ) from None
        self.client = client
        # An @ in a password that is not encoded leaves the rest of it in the host.
        self.location = "{}:{}/{}".format(
            str(given.get("host", "")).rpartition("@")[2],
            given.get("port", 5432),
            given.get("dbname", ""),
        )
        fixed = {"application_name": f"headrace {client}", "target_session_attrs": "read-write"}
        self._options: dict[str, Any] = {"connect_timeout": 2, **given, **fixed}
        self._timeout_seconds = timeout_seconds
        self._idle: list[_Connection] = []
        self._slots = asyncio.Semaphore(MAX_CONNECTIONS)
        self._is_failing = False

    async def run(self, statement: str, values: Sequence[object] | None = None) -> Rows:
        """Repeats the statement until it has succeeded, been refused, or been cancelled."""
        pause_seconds, timeout_seconds = 0.0, self._timeout_seconds
        while True:
            try:
                rows = await self.attempt(statement, values, timeout_seconds)
            except Interrupted as cause:
                if not self._is_failing:
                    log.warning("waiting for the database", cause=str(cause))
                self._is_failing = True
                if isinstance(cause.__cause__, TimeoutError):
                    timeout_seconds *= 2  # It may only be large.
                await asyncio.sleep(pause_seconds := _BACKOFF.after(pause_seconds))
            else:
                self._is_failing = False
                return rows

    async def attempt(
        self,
        statement: str,
        values: Sequence[object] | None = None,
        timeout_seconds: float | None = None,
    ) -> Rows:
        """One try. Without values it may be several statements, which commit together."""
        try:
            async with self._slots:
                connection = self._idle.pop() if self._idle else await self._connect()
                try:
                    return await self._guard(connection, statement, values, timeout_seconds)
                finally:
                    self._keep(connection)
        except TimeoutError as silence:
            raise Interrupted(f"the database at {self.location} does not answer") from silence
        except psycopg.Error as error:
            raise self._explain(error) from error

    def close(self) -> None:
        idle, self._idle = self._idle, []
        for connection in idle:
            connection.pgconn.finish()

    async def _connect(self) -> _Connection:
        if "@" in str(self._options.get("host")):
            raise Refused("the store's URL has an @ in its password; write that as %40")
        connection = await psycopg.AsyncConnection.connect(autocommit=True, **self._options)
        try:
            [(fsync, *_)] = await self._guard(connection, _SESSION, None, None)
            if fsync != "on":
                raise Refused(
                    f"the database at {self.location} has fsync = off, so a power cut would lose "
                    "confirmed messages; turn it on"
                )
        except BaseException:
            connection.pgconn.finish()
            raise
        return connection

    async def _guard(
        self,
        connection: _Connection,
        statement: str,
        values: Sequence[object] | None,
        timeout_seconds: float | None,
    ) -> Rows:
        """If it were cancelled, psycopg would wait for the server, so its socket is cut."""
        running = asyncio.create_task(_execute(connection, statement, values))
        try:
            async with asyncio.timeout(timeout_seconds or self._timeout_seconds):
                return await asyncio.shield(running)
        finally:
            if not running.done():
                _cut(connection)
                await asyncio.gather(running, return_exceptions=True)
                connection.pgconn.finish()

    def _keep(self, connection: _Connection) -> None:
        if connection.pgconn.transaction_status == psycopg.pq.TransactionStatus.IDLE:
            self._idle.append(connection)
        else:
            connection.pgconn.finish()
            self.close()  # Whatever broke this one has probably broken the others.

    def _explain(self, error: psycopg.Error) -> StoreError:
        cause = error.diag.message_primary or str(error).partition("\n")[0]
        text = f"cannot use the database at {self.location}: {' '.join(cause.split())}"
        if error.sqlstate is None or error.sqlstate.startswith(_TRANSIENT):
            return Interrupted(text)
        return Refused(text, error.sqlstate)


async def _execute(
    connection: _Connection, statement: str, values: Sequence[object] | None
) -> Rows:
    sources: list[str | None] = []

    def note(notice: psycopg.errors.Diagnostic) -> None:
        sources.append(notice.source_function)

    connection.add_notice_handler(note)
    try:
        is_plain = values is None
        cursor = await connection.execute(
            statement, values, prepare=False if is_plain else None, binary=not is_plain
        )
    finally:
        connection.remove_notice_handler(note)
    # If its wait for a standby is cancelled, PostgreSQL only warns, and reports success.
    if "SyncRepWaitForLSN" in sources:
        raise Interrupted("the database committed without its synchronous standby")
    return await cursor.fetchall() if cursor.rownumber is not None else []


def _cut(connection: _Connection) -> None:
    with suppress(OSError, psycopg.Error), socket.socket(fileno=os.dup(connection.fileno())) as end:
        end.shutdown(socket.SHUT_RDWR)
