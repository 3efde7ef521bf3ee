"""Commands for several brokers on one PostgreSQL."""

import asyncio
import signal
import sys
from collections import Counter
from collections.abc import Awaitable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import combinations
from pathlib import Path
from typing import Annotated

import typer

import headrace
from headrace.cli import maintenance, output
from headrace.cli.options import ConfigFile, Json, Shards, Store, Url
from headrace.client.broker_url import BrokerUrl
from headrace.client.operations import administering
from headrace.errors import HeadraceError, InvalidArgument, NotFound, Unavailable
from headrace.wire.address import Address
from headrace.wire.units import format_age, format_size, plural
from headrace.wire.views import Cluster

commands = typer.Typer()
cluster = typer.Typer(
    help="Look at a cluster, back it up, or move data into one.", no_args_is_help=True
)
commands.add_typer(cluster, name="cluster", rich_help_panel="Run")

_STALE_SECONDS = 10  # For a broker of the first release, which does not say `is_stale`.
_ASKING_SECONDS = 1  # So that a frozen broker holds up the status only briefly.


@cluster.command()
def status(url: Url = None, as_json: Json = False) -> None:
    """List the brokers and the shards that each owns. Fails if some shard is not being served."""
    with headrace.connect(url) as client:
        _require_one_cluster(BrokerUrl.parse(url))
        found = client._run(administering.cluster())
    if not found.shards:
        raise NotFound(f"the broker at {client.url} is on its own; a cluster's have a --store")
    if as_json:
        output.print_json(found)
    else:
        rows = [
            (
                *(each.id, each.address, each.state, each.version),
                *((each.messages, format_size(each.stored_bytes)) if found.has_figures else "--"),
                " ".join(map(str, each.shards)) or "-",
            )
            for each in found.brokers
        ]
        headings = ["BROKER", "ADDRESS", "STATE", "VERSION", "MESSAGES", "STORED", "SHARDS"]
        output.print_table(headings, rows)
        for each in found.evicted:
            how = "its process died" if each.cause == "died" else "its lease lapsed"
            print(f"Evicted {format_age(each.age)} ago: {each.id} at {each.address}, since {how}.")
    addresses = Counter(each.address for each in found.brokers if each.state == "up")
    for address in [address for address, count in addresses.items() if count > 1]:
        advice = "give each its own --advertise-addr, or clients cannot reach the owners directly"
        print(f"warning: several brokers advertise {address}; {advice}", file=sys.stderr)
    if _is_stale(found):
        raise Unavailable(f"this is {format_age(found.age)} old: the broker has lost its database")
    if unserved := [each for each in found.shards if each.state != "serving"]:
        states = Counter(each.state for each in unserved)
        summary = " and ".join(f"{count} {state}" for state, count in states.items())
        numbers = " ".join(str(each.number) for each in unserved)
        raise Unavailable(f"of {plural(len(found.shards), 'shard')}, {summary}: {numbers}")
    if not as_json:
        print(f"Every one of {plural(len(found.shards), 'shard')} is being served.")


@cluster.command()
def backup(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A new file, for pg_restore.")],
    store: Store = None,
    config: ConfigFile = None,
) -> None:
    """Copy a cluster as it is at one moment, while its brokers run. It needs pg_dump."""
    from headrace.server.config import load

    url = _store_of(load(config, {"store": store}).store)
    from headrace.maintenance.cluster_backup import back_up

    if warning := asyncio.run(_until_stopped(back_up(url, file))):
        print(f"warning: {warning}", file=sys.stderr)
    print(f"Wrote {file}, of {format_size(file.stat().st_size)}.")


@cluster.command("import")
def import_(
    folder: Annotated[Path, typer.Argument(metavar="FOLDER", help="Of a broker that is stopped.")],
    store: Store = None,
    shards: Shards = None,
    config: ConfigFile = None,
    as_json: Json = False,
) -> None:
    """Make a new cluster from a data folder, with its ids, attempts and claims."""
    from headrace.server.config import load

    settings = load(config, {"store": store, "shards": shards})
    url = _store_of(settings.store)
    from headrace.maintenance.cluster_import import migrate

    source = maintenance.source_folder(config, folder)
    maintenance.refuse_import_under_way(source)
    report = maintenance.perform("Moving", source, lambda work: migrate(work, url, settings.shards))
    maintenance.show(report, as_json, "The cluster is ready for its brokers, with")


def _require_one_cluster(url: BrokerUrl) -> None:
    """A restored cluster has the id of its original, so only their brokers tell the two apart."""
    if len(url.addresses) == 1:
        return
    with ThreadPoolExecutor() as pool:
        answers = zip(
            url.addresses, pool.map(partial(_brokers_at, url), url.addresses), strict=True
        )
    known = {address: ids for address, ids in answers if ids is not None}
    for one, other in combinations(known, 2):
        if known[one].isdisjoint(known[other]):
            raise InvalidArgument(
                f"the brokers at {one} and {other} are not of one cluster, so this URL's clients "
                "divide their messages between them; give every broker the same --store"
            )


def _brokers_at(url: BrokerUrl, address: Address) -> set[str] | None:
    """The ids of the brokers in its cluster, or None if it cannot say."""
    alone = replace(url, addresses=(address,)).url_with_key
    try:
        with headrace.connect(alone, timeout=_ASKING_SECONDS, retry_for=0) as client:
            found = client._run(administering.cluster())
    except HeadraceError:
        return None
    return (
        None if _is_stale(found) else {each.id for each in found.brokers if each.state != "lapsed"}
    )


def _is_stale(found: Cluster) -> bool:
    return found.is_stale or found.age > _STALE_SECONDS


def _store_of(setting: str | None) -> str:
    if setting is None:
        raise InvalidArgument("name the cluster's database with --store postgresql://...")
    return setting


async def _until_stopped(work: Awaitable[str | None]) -> str | None:
    """SIGTERM and SIGHUP cancel the work, as Ctrl-C does, so that it can clean up."""
    task = asyncio.ensure_future(work)
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is signal.SIG_DFL:  # Under nohup it must go on.
            asyncio.get_running_loop().add_signal_handler(number, task.cancel)
    try:
        return await task
    except asyncio.CancelledError:
        raise KeyboardInterrupt from None
