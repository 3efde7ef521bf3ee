"""What each statement of a running broker does to the tables.

A statement is recognised by the constant that it was made from, so a broker's own text decides
which table it names and which fence guards it. test_cluster_tables.py runs the same
statements here and in PostgreSQL, and compares the answers.
"""

import json
import re
from bisect import bisect_right
from functools import cache, lru_cache

import psycopg

from headrace.cluster import membership
from headrace.journal.postgres import (
    database,
    obsolete_tables,
    ownership,
    read_ahead,
    schema,
    snapshots,
    store,
)
from headrace.journal.store import FRAME_HEADER_BYTES

HANDLERS = {}  # By template.
_ABSENT = object()


class _EpochOver(psycopg.Error):
    sqlstate = schema.FENCED


def _handles(template):
    def register(method):
        HANDLERS[template] = method
        return method

    return register


@cache
def _pattern(template):
    literals, names = (parts := re.split(r"\{(\w+)\}", template))[::2], parts[1::2]
    groups = [
        f"(?P={name})" if name in names[:at] else f"(?P<{name}>.*?)"
        for at, name in enumerate(names)
    ]
    pieces = (re.escape(text) + group for text, group in zip(literals, [*groups, ""], strict=True))
    return re.compile("".join(pieces), re.DOTALL)


@lru_cache(4096)
def recognise(statement):
    """Its template, and what was put in each of that template's places."""
    for template in HANDLERS:
        if match := _pattern(template).fullmatch(statement):
            return template, match.groupdict()
    raise NotImplementedError(statement)


class Tables:
    def __init__(self, cluster_id, shard_count, clock):
        self.undo = []  # The changes of the latest statement, as what each one replaced.
        self.session_names = list  # Returns those of the sessions that are open.
        self.end_sessions = lambda name: None
        self.in_a_dump = set()
        self.brokers, self.evictions, self.tables = {}, {}, {}
        self.owners = dict.fromkeys(range(shard_count))
        self.epochs = dict.fromkeys(range(shard_count), 0)
        self.snapshots = dict.fromkeys(range(shard_count))
        self.cluster = {"id": cluster_id, "version": 1}
        self._clock = clock

    def execute(self, statement, values=None):
        self.undo, self._values = [], values or ()
        return self._evaluate(statement, *self._values)

    def roll_back(self, undo):
        for mapping, key, old in reversed(undo):
            if old is _ABSENT:
                mapping.pop(key, None)
            else:
                mapping[key] = old

    def _evaluate(self, text, *values):
        template, places = recognise(text)
        return HANDLERS[template](self, *values, **places)

    def _set(self, mapping, key, value):
        self.undo.append((mapping, key, mapping.get(key, _ABSENT)))
        if value is _ABSENT:
            del mapping[key]
        else:
            mapping[key] = value

    def _table(self, name):
        if name not in self.tables:
            raise psycopg.errors.UndefinedTable(f'relation "{name}" does not exist')
        return self.tables[name]

    # Joining

    @_handles(database.SET_UP_SESSION)
    def _set_up_session(self):
        return [("on",)]

    @_handles(database.READ_PID)
    def _read_pid(self):
        return [(0,)]

    @_handles(schema.HAS_TABLE)
    def _has_table(self, name):
        return [(name in ("headrace.cluster", "headrace.evictions"),)]

    @_handles(schema.MAY_CREATE)
    def _may_create(self):
        return [(True,)]

    @_handles(schema.READ_VERSION)
    def _read_version(self):
        return [(self.cluster["version"],)]

    @_handles(schema.READ_CLUSTER)
    def _read_cluster(self):
        return [(self.cluster["id"], len(self.owners), False)]

    @_handles(schema.RAISE_VERSION)
    def _raise_version(self, version):
        self._set(self.cluster, "version", max(self.cluster["version"], int(version)))
        return []

    # Members

    @_handles(membership.RENEW)
    def _renew(self, id, lease_seconds, card, *_):
        self._set(self.brokers, id, (self._clock() + lease_seconds, json.loads(card)))
        return [(True,)]

    @_handles(membership.VIEW)
    def _view(self):
        now = self._clock()
        view = {
            "members": {id: card for id, (_, card) in self.brokers.items()},
            "leases": {id: until - now for id, (until, _) in self.brokers.items()},
            "owners": list(self.owners.values()),
            "epochs": list(self.epochs.values()),
            "evicted": [
                {"id": id, "address": address, "cause": cause, "age": now - at}
                for (id, at), (address, cause) in reversed(self.evictions.items())
            ],
        }
        return [(json.dumps(view),)]

    @_handles(membership.END_LAPSED_SESSIONS)
    def _end_lapsed_sessions(self):
        for id in filter(self._has_lapsed, self.brokers):
            self.end_sessions(f"headrace {id}")
        return []

    @_handles(membership.EVICT)
    def _evict(self, lapsed, unreachable):
        rows = []
        for id, (_, card) in list(self.brokers.items()):
            has_died = (
                id in json.loads(unreachable) and f"headrace {id}" not in self.session_names()
            )
            if has_died or (id in json.loads(lapsed) and self._has_lapsed(id)):
                rows.append((id, card["address"], "lapsed" if self._has_lapsed(id) else "died"))
                self._set(self.evictions, (id, self._clock()), rows[-1][1:])
                self._resign(id)
        return rows

    @_handles(membership.ASSIGN)
    def _assign(self, moves):
        for move in json.loads(moves):
            if self.owners[move["shard"]] == move["old_owner"]:
                owner = move["new_owner"] if move["new_owner"] in self.brokers else None
                self._set(self.owners, move["shard"], owner)
        return []

    @_handles(membership.RESIGN)
    def _resign(self, id):
        if id in self.brokers:
            self._set(self.brokers, id, _ABSENT)
        for shard in [shard for shard, owner in self.owners.items() if owner == id]:
            self._set(self.owners, shard, None)
        return []

    def _has_lapsed(self, id):
        return self.brokers[id][0] < self._clock()

    # Ownership

    @_handles(ownership.BEGIN_EPOCH)
    def _begin_epoch(self, shard, owner):
        if self.owners[shard] != owner:
            return []
        self._set(self.epochs, shard, self.epochs[shard] + 1)
        return [(self.epochs[shard],)]

    @_handles(ownership.IS_OWNED)
    def _is_owned(self, shard, owner, epoch):
        return [(True,)] if (self.owners[shard], self.epochs[shard]) == (owner, epoch) else []

    @_handles(ownership.FENCE)
    def _fence(self, shard, owner, premise, epoch):
        shard = int(shard)
        holds = all(each == "true" or self._evaluate(each) for each in premise.split(" AND "))
        if not (holds and self.has_right(shard, owner.strip("'"), int(epoch))):
            raise _EpochOver(f"epoch {epoch} of shard {shard} is over")
        self._set(self.epochs, shard, self.epochs[shard])  # Its lock is a write.

    def has_right(self, shard, owner, epoch):
        """The check that `headrace.fence` makes."""
        return bool(self._is_owned(shard, owner, epoch))

    @_handles(store.HAS_FRAME)
    def _has_frame(self, table, address):
        return (self._values[5] if address == "$6" else int(address)) in self._table(table)

    @_handles(snapshots.HAS_CHUNKS)
    def _has_chunks(self, table, count):
        return len(self._table(table)) == int(count)

    @_handles(snapshots.IS_STORED)
    def _has_snapshot(self, shard, sequence):
        return self._snapshot_sequence(int(shard)) >= int(sequence)

    # Tables that come and go

    @_handles(schema.CREATE_EXTENT)
    @_handles(schema.CREATE_SNAPSHOT)
    def _create(self, table):
        if table not in self.tables:
            self._set(self.tables, table, {})
        return []

    @_handles(schema.LIST_TABLES)
    def _list_tables(self, prefix):
        names = (name.removeprefix("headrace.") for name in self.tables)
        return [(name,) for name in names if name.startswith(prefix)]

    @_handles(obsolete_tables.FIND_HELD)
    def _find_held(self, names):
        return [(name, name in self.in_a_dump) for name in json.loads(names) if name in self.tables]

    @_handles(obsolete_tables.DROP)
    def _drop(self, table):
        if table in self.tables and table not in self.in_a_dump:
            self._set(self.tables, table, _ABSENT)
        return [(table not in self.tables,)]

    # The journal

    @_handles(store.INSERT_FRAME)
    def _insert_frame(self, address, sequence, blocks, records, checksum, *_, table, fence):
        rows = self._table(table)
        self._evaluate(fence)
        _, *content = rows.get(address) or (0, bytes(blocks), bytes(records), checksum)
        self._set(rows, address, (sequence, *content))
        return []

    @_handles(store.FIND_END)
    def _find_end(self, table):
        return [
            (address + FRAME_HEADER_BYTES + len(blocks) + len(records),)
            for address, (_, blocks, records, _) in sorted(self._table(table).items())[-1:]
        ]

    @_handles(store.READ_RECORDS)
    def _read_records(self, first, table):
        return [
            (address, sequence, len(blocks), records, checksum)
            for address, (sequence, blocks, records, checksum) in sorted(self._table(table).items())
            if address >= first
        ]

    @_handles(read_ahead.READ_BLOCKS)
    def _read_blocks(self, start, stop, table):
        rows, found = self._table(table), []
        addresses = sorted(rows)
        first = bisect_right(addresses, start) - 1
        for address in addresses[first:] if first >= 0 else ():
            if address < stop:
                at = max(start, base := address + FRAME_HEADER_BYTES)
                found.append((at, rows[address][1][at - base : max(at, stop) - base]))
        return found

    # Snapshots

    @_handles(snapshots.FIND)
    def _find_snapshot(self, shard):
        return [(self.snapshots[shard],)]

    @_handles(snapshots.READ_CHUNK)
    def _read_chunk(self, number, table):
        return [self._table(table)[number]] if number in self._table(table) else []

    @_handles(snapshots.INSERT_CHUNK)
    def _insert_chunk(self, number, count, parts, checksum, table, fence):
        rows = self._table(table)
        self._evaluate(fence)
        self._set(rows, number, rows.get(number, (count, bytes(parts), checksum)))
        return []

    @_handles(snapshots.REPLACE)
    def _replace_snapshot(self, text, shard, sequence, fence):
        if self._snapshot_sequence(shard) <= sequence:
            self._evaluate(fence)
            self._set(self.snapshots, shard, text)
        return []

    def _snapshot_sequence(self, shard):
        return json.loads(self.snapshots[shard])["mark"][1] if self.snapshots[shard] else 0

    @_handles(ownership.ALTER)  # It is the last, since its template fits so much.
    def _alter(self, fence, statements):
        self._evaluate(fence)
        return self._evaluate(statements)
