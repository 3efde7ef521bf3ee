"""One broker's hold on one shard, from an epoch's start until it is found to be over."""

from collections.abc import Sequence

from psycopg import sql

from headrace.journal.postgres import schema
from headrace.journal.postgres.database import Database, Refused, Rows
from headrace.journal.store import StoreError


class Deposed(StoreError):
    def __init__(self, shard: int) -> None:
        super().__init__(f"shard {shard} has been taken over")


class Tenure:
    def __init__(self, database: Database, shard: int) -> None:
        self.database = database
        self.shard = shard
        self.epoch = 0
        self.fence = ""  # An expression that fails once the epoch is over.
        self._failure: StoreError | None = None

    async def begin(self) -> None:
        """Being a synchronous write, this also makes durable all that earlier owners wrote."""
        owner = self.database.client
        rows = await self.run(
            "UPDATE headrace.shards SET epoch = epoch + 1 WHERE number = %s AND owner = %s "
            "RETURNING epoch",
            [self.shard, owner],
        )
        if not rows:
            raise Deposed(self.shard)
        [(self.epoch,)] = rows
        self.fence = f"headrace.fence({self.shard}, {sql.quote(owner)}, {self.epoch})"

    async def check(self) -> None:
        query = "SELECT true FROM headrace.shards WHERE number = %s AND owner = %s AND epoch = %s"
        if not await self.run(query, [self.shard, self.database.client, self.epoch]):
            raise Deposed(self.shard)

    async def alter(self, statements: str) -> None:
        await self.run(f"SELECT {self.fence}; {statements}")

    async def run(self, statement: str, values: Sequence[object] | None = None) -> Rows:
        """Once one is refused, all are: a read that fails must stop the next commit."""
        if self._failure is None:
            try:
                return await self.database.run(statement, values)
            except Refused as refusal:
                is_over = refusal.sqlstate == schema.DEPOSED
                self._failure = Deposed(self.shard) if is_over else refusal
        raise self._failure
