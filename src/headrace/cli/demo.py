"""`headrace demo`, which shows the whole product at work, and the made-up orders that it sends."""

import json
import logging
import math
import random
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from datetime import UTC, datetime
from decimal import Decimal
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import headrace
from headrace.cli.options import Conf, Master
from headrace.cli.spark_jobs import spark_job, stop_on_signal
from headrace.errors import HeadraceError
from headrace.spark.session import require_packages
from headrace.testing import Broker
from headrace.wire.names import dead_letter_name

if TYPE_CHECKING:
    from headrace.pipeline import Pipeline

commands = typer.Typer()

_ATTEMPTS = 3
_DRAIN_TIMEOUT_SECONDS = 300

ORDER_SCHEMA = (
    "order_id string, sku string, quantity int, price decimal(10,2), country string, "
    "placed_at timestamp"
)

_PRICES = {"kettle": 24.5, "lamp": 18.99, "mug": 6.25, "notebook": 3.4, "umbrella": 12.0}
_COUNTRIES = ("BR", "DE", "FR", "GB", "IN", "JP", "US")


@commands.command(rich_help_panel="Run")
def demo(
    count: Annotated[int, typer.Option(min=1, max=1_000_000, help="How many orders.")] = 10_000,
    keep_running: Annotated[
        bool, typer.Option("--keep-running", help="Then keep orders flowing, until Ctrl-C.")
    ] = False,
    master: Master = None,
    conf: Conf = None,
) -> None:
    """Send made-up orders through a throw-away broker, to workers and into Parquet."""
    require_packages()
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="headrace-demo-")))
        broker = stack.enter_context(Broker(folder / "data"))
        client = stack.enter_context(broker.connect())
        print(f"Started a broker at {broker.url}, with its dashboard at {broker.http_url}/")

        client.configure("orders", max_attempts=_ATTEMPTS, backoff=0.05, copy_to=["orders-lake"])
        bodies = list(islice(generate_orders(seed=1), count))
        for start in range(0, count, 1000):
            client.publish_many("orders", bodies[start : start + 1000])
        print(f"Published {count:,} orders to `orders`, which copies each to `orders-lake`.")

        print("Workers are charging the orders, and Spark is landing the copies.", flush=True)
        stack.enter_context(_workers(broker.url))
        with spark_job("demo", "landing orders in Parquet", broker.url, master, conf) as job:
            pipeline = _pipeline(folder)
            pipeline.run(broker.url, spark=job.spark, until_empty=True)
            _add_up(client, bodies, folder / "orders")
            if not keep_running:
                print("To watch orders flow in the dashboard: headrace demo --keep-running")
                return
            stop = stop_on_signal()
            print(f"Orders keep flowing until Ctrl-C. Watch at {broker.http_url}/", flush=True)
            job.show("orders are flowing")
            with ThreadPoolExecutor() as threads:
                publishing = threads.submit(_keep_publishing, client, stop)
                try:
                    pipeline.run(broker.url, spark=job.spark, stop=stop)
                finally:
                    stop.set()
                publishing.result()


def _pipeline(folder: Path) -> "Pipeline":
    from headrace.pipeline import Pipeline

    return Pipeline(
        "orders",
        source={"queue": "orders-lake"},
        every=5,
        schema=ORDER_SCHEMA,
        expect={"positive_quantity": "quantity > 0"},
        transform="SELECT *, quantity * price AS total FROM messages",
        sinks=[{"parquet": folder / "orders"}],
        checkpoint=folder / "checkpoint",
    )


def _add_up(client: headrace.Client, bodies: list[bytes], table: Path) -> None:
    from pyarrow import parquet

    deadline = time.monotonic() + _DRAIN_TIMEOUT_SECONDS
    while (work := client.stats("orders")).depth and time.monotonic() < deadline:
        time.sleep(0.05)
    totals = parquet.read_table(table)["total"].to_pylist()
    count, left = len(bodies), work.depth + client.stats("orders-lake").depth
    published = [json.loads(body, parse_float=Decimal) for body in bodies]
    worth = sum(order["quantity"] * order["price"] for order in published)
    print(f"\nWorkers  {count:,} published = {work.acked:,} acked + {work.dead:,} dead-lettered")
    print(f"         {work.retried:,} retries; {left:,} left in the queues")
    for message in client.browse(dead_letter_name("orders"), limit=1).messages:
        print(f"         dead after {_ATTEMPTS} attempts: {message.headers['headrace-error']}")
    print(f"Parquet  {count:,} published = {len(totals):,} rows")
    print(f"         worth {worth:,.2f} when published, and {sum(totals):,.2f} in the table")
    if (work.acked + work.dead, len(totals), sum(totals), left) != (count, count, worth, 0):
        raise HeadraceError("the figures do not add up")
    print("\nThe figures add up.")


def _keep_publishing(client: headrace.Client, stop: threading.Event) -> None:
    """From 50 to 350 orders a second, in a wave, so that the charts have a shape."""
    bodies = generate_orders()
    try:
        while not stop.wait(0.1):
            count = round(20 + 15 * math.sin(time.monotonic() / 8))
            client.publish_many("orders", islice(bodies, count))
    finally:
        stop.set()


def _charge(message: headrace.Message) -> None:
    """About one order in 500 always fails, and one in 50 fails once."""
    luck = int(message.json()["order_id"], 16)
    if luck % 500 == 0:
        raise ValueError("the card was declined")
    if luck % 50 == 0 and message.attempt == 1:
        raise TimeoutError("the bank did not answer")


@contextmanager
def _workers(url: str) -> Iterator[None]:
    logging.getLogger("headrace").setLevel(logging.CRITICAL)  # These failures are meant.
    worker = headrace.Worker(url)
    worker.handler("orders", concurrency=4, prefetch=100)(_charge)
    thread = threading.Thread(target=worker.run)
    thread.start()
    try:
        yield
    finally:
        worker.stop()
        thread.join()


def generate_orders(seed: int | None = None) -> Iterator[bytes]:
    """Made-up order events without end. `headrace publish --orders` sends them too."""
    chance = random.Random(seed)
    while True:
        sku = chance.choice(list(_PRICES))
        order = {
            "order_id": f"{chance.getrandbits(64):016x}",
            "sku": sku,
            "quantity": chance.randint(1, 12),
            "price": _PRICES[sku],
            "country": chance.choice(_COUNTRIES),
            "placed_at": datetime.now(UTC).isoformat(timespec="milliseconds"),
        }
        yield json.dumps(order).encode()
