"""Statements against a PostgreSQL that may restart, fail over or fall silent.

Each commits by itself, so a client that freezes holds no lock. Each is safe to repeat, so an
unknown outcome is settled by running it again.
"""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import ExitStack, asynccontextmanager, closing
from typing import Any

import psycopg
import structlog

from headrace.backoff import Backoff
from headrace.journal.postgres import store_url
from headrace.journal.postgres.connection import Connection, Rows, Value
from headrace.journal.store import StoreError

log = structlog.get_logger()

MAX_CONNECTIONS = 16
_BACKOFF = Backoff(first_seconds=0.02, longest_seconds=0.25)

# The classes of SQLSTATE that time can cure: the connection, a server that is now a standby, a
# deadlock, a lack of resources, a lock, a shutdown, and the server's own I/O.
_TRANSIENT = ("08", "25", "40", "53", "55", "57", "58")
_READ_ONLY = "25006"
SET_UP_SESSION = """
SELECT current_setting('fsync'),
    set_config('synchronous_commit', CASE current_setting('synchronous_commit')
        WHEN 'remote_apply' THEN 'remote_apply' ELSE 'on' END, false),
    set_config('default_transaction_isolation', 'read committed', false),
    set_config('client_min_messages', 'warning', false),
    set_config('plan_cache_mode', 'force_generic_plan', false),
    set_config('statement_timeout', '0', false),
    set_config('lock_timeout', '1s', false)
"""
READ_PID = "SELECT pg_backend_pid()"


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
        """`client` names the connections, so that others can find them."""
        given = store_url.parse(url)
        self.client = client
        self.location = store_url.location_of(given)
        self.options: dict[str, Any] = {
            "connect_timeout": 2,
            **given,
            "application_name": f"headrace {client}",
            "target_session_attrs": "read-write",
            "client_encoding": "UTF8",  # Or a database with no encoding would give text as bytes.
        }
        self._timeout_seconds = timeout_seconds
        self._idle: list[Connection] = []
        self._slots = asyncio.Semaphore(MAX_CONNECTIONS)
        self._is_failing = False

    async def run(self, statement: str, values: Sequence[Value] | None = None) -> Rows:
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
        values: Sequence[Value] | None = None,
        timeout_seconds: float | None = None,
    ) -> Rows:
        """One try. Without values it may be several statements, which commit together."""
        try:
            async with self._slots:
                connection = self._idle.pop() if self._idle else await self._open_session()
                try:
                    async with asyncio.timeout(timeout_seconds or self._timeout_seconds):
                        rows = await connection.execute(statement, values)
                finally:
                    self._keep(connection)
        except (TimeoutError, psycopg.Error) as failure:
            raise self._explain(failure) from failure
        if connection.has_skipped_standby:
            raise Interrupted("the database committed without its synchronous standby")
        return rows

    @asynccontextmanager
    async def session(self) -> AsyncIterator[Connection]:
        """A connection for the caller alone, which may hold a transaction open."""
        try:
            with closing(await self._open_session()) as connection:
                yield connection
        except (TimeoutError, psycopg.Error) as failure:
            raise self._explain(failure) from failure

    async def refuse_shared_sessions(self) -> None:
        """A pooler that lends a session for one transaction would lose what is set in it."""
        try:
            async with self._awaiting_session(self._timeout_seconds + 10):
                is_shared = await self._are_sessions_shared()
        except psycopg.Error as failure:
            raise self._explain(failure) from failure
        if is_shared:
            raise Refused(
                f"the pooler at {self.location} shares sessions among its clients, as PgBouncer "
                "does in transaction mode; connect to PostgreSQL itself, or set pool_mode = session"
            )

    def close(self) -> None:
        idle, self._idle = self._idle, []
        for connection in idle:
            connection.close()

    async def connect(self) -> Connection:
        """A bare connection. The simulator replaces this."""
        return await Connection.open(self.options)

    async def _open_session(self) -> Connection:
        with ExitStack() as unless_ready:
            connection = unless_ready.enter_context(closing(await self.connect()))
            async with self._awaiting_session(self._timeout_seconds):
                [(fsync, *_)] = await connection.execute(SET_UP_SESSION)
            if fsync != "on":
                raise Refused(
                    f"the database at {self.location} has fsync = off, so a power cut would lose "
                    "confirmed messages; turn it on"
                )
            unless_ready.pop_all()
        return connection

    @asynccontextmanager
    async def _awaiting_session(self, seconds: float) -> AsyncIterator[None]:
        """A pooler that is full still lets clients in, and then keeps them waiting."""
        try:
            async with asyncio.timeout(seconds):
                yield
        except TimeoutError:
            raise Interrupted(
                f"the database at {self.location} does not answer on a new connection; if it is "
                f"behind a pooler, allow {MAX_CONNECTIONS + 1} sessions for each broker (pool_size)"
            ) from None

    async def _are_sessions_shared(self) -> bool:
        """It changes no setting, since other programs' transactions might get that session."""
        with closing(await self.connect()) as first:
            if await first.execute(READ_PID) == [(first.announced_pid,)]:
                return False
            with closing(await self.connect()) as second:
                # The uneven turns also catch a pooler that lends its sessions in rotation.
                turns = [first, first, second] * 4
                pairs = {(each, *await each.execute(READ_PID)) for each in turns}
        return not len(pairs) == len({pid for _, pid in pairs}) == 2

    def _keep(self, connection: Connection) -> None:
        if connection.is_idle:
            self._idle.append(connection)
        else:
            connection.close()
            self.close()  # Whatever broke this one has probably broken the others.

    def _explain(self, failure: TimeoutError | psycopg.Error) -> StoreError:
        if isinstance(failure, TimeoutError):
            return Interrupted(f"the database at {self.location} does not answer")
        if failure.sqlstate == _READ_ONLY:
            self.close()  # A new connection looks for the server that takes writes now.
        cause = failure.diag.message_primary or str(failure).partition("\n")[0]
        text = f"cannot use the database at {self.location}: {' '.join(cause.split())}"
        if failure.sqlstate is None or failure.sqlstate.startswith(_TRANSIENT):
            return Interrupted(text)
        return Refused(text, failure.sqlstate)
