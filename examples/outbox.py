"""Publishing from a database transaction, through an outbox.

A row and its event are written in one transaction, so both exist or neither does. A relay then
publishes each event and marks it as sent. If it dies between the two, the next relay publishes
that event again, and its `dedup_id` makes the broker store nothing.

That holds only within the queue's `dedup_window`, counted from the first publish: 5 minutes unless
you set it. A relay that returns later makes a duplicate, so set it beyond your longest outage.
"""

import multiprocessing
import os
import signal
import sqlite3
import tempfile
import uuid
from contextlib import closing
from datetime import timedelta
from pathlib import Path

import headrace
from headrace.testing import Broker

SCHEMA = """
    CREATE TABLE orders (id TEXT PRIMARY KEY, quantity INTEGER CHECK (quantity > 0));
    CREATE TABLE outbox (event_id TEXT PRIMARY KEY, body TEXT, sent INTEGER DEFAULT 0);
"""
UNSENT = "SELECT event_id, body FROM outbox WHERE NOT sent ORDER BY rowid"


def place_order(database, order_id, quantity):
    try:
        with database:
            database.execute("INSERT INTO outbox VALUES (?, ?, 0)", [str(uuid.uuid4()), order_id])
            database.execute("INSERT INTO orders VALUES (?, ?)", [order_id, quantity])
        print(f"  {order_id} is committed")
    except sqlite3.IntegrityError as error:
        print(f"  {order_id} is rolled back ({error})")


def relay(path, url, die_after=None):
    with closing(sqlite3.connect(path)) as database, headrace.connect(url) as client:
        for event_id, body in database.execute(UNSENT).fetchall():
            message_id = client.publish("orders", body, dedup_id=event_id)
            print(f"  {body} is published as {message_id}", flush=True)
            if body == die_after:
                os.kill(os.getpid(), signal.SIGKILL)
            with database:
                database.execute("UPDATE outbox SET sent = 1 WHERE event_id = ?", [event_id])


def main(path):
    with Broker() as broker, broker.connect() as client, closing(sqlite3.connect(path)) as database:
        settings = client.configure("orders", dedup_window=timedelta(hours=1))
        database.executescript(SCHEMA)

        print("Each order is saved together with its event.")
        for order_id, quantity in [("A1", 2), ("A2", 1), ("A3", 0), ("A4", 5)]:
            place_order(database, order_id, quantity)

        print("A relay process starts on the outbox.", flush=True)
        doomed = multiprocessing.Process(target=relay, args=[path, broker.url, "A2"])
        doomed.start()
        doomed.join()
        cause = signal.Signals(-doomed.exitcode).name
        print(f"It dies by {cause} before it marks that row as sent. Another takes over.")
        relay(path, broker.url)
        print(f"A repeat is dropped only within the dedup_window of {settings.dedup_window:g} s.")

        committed = database.execute("SELECT id FROM orders ORDER BY id")
        queued = client.browse("orders").messages
        print()
        print("Orders in the database:", *(order_id for (order_id,) in committed))
        print("Events in the queue:", *(message.body.decode() for message in queued))
        print("Events left unsent:", len(database.execute(UNSENT).fetchall()))


if __name__ == "__main__":
    multiprocessing.set_start_method("spawn")  # SQLite connections must not cross a fork.
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder) / "shop.db")
