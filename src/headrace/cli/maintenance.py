"""Commands that work on a data folder's files. They need no broker and no key."""

from collections.abc import Awaitable, Callable
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from headrace.cli import output
from headrace.cli.options import ConfigFile, DataDir, Json
from headrace.errors import Damaged, InvalidArgument, NotFound
from headrace.wire.units import plural

if TYPE_CHECKING:
    from headrace.journal.disk import Disk
    from headrace.maintenance.inspection import Report
    from headrace.maintenance.verify_backup_repair import Maintenance

commands = typer.Typer()

_PANEL = "Look after the data"
_NewFolder = Annotated[
    Path, typer.Argument(metavar="NEW_FOLDER", help="It must be empty, or not exist yet.")
]


@commands.command(rich_help_panel=_PANEL)
def verify(
    folder: Annotated[
        Path | None, typer.Argument(metavar="[FOLDER]", help="In place of --data-dir.")
    ] = None,
    config: ConfigFile = None,
    data_dir: DataDir = None,
    as_json: Json = False,
) -> None:
    """Check every record and body in a data folder. Its broker may be running."""
    source = source_folder(config, folder or data_dir)
    report = perform("Reading", source, lambda maintenance: maintenance.verify())
    show(report, as_json, f"{source} " + ("still has" if report.damage else "is whole, with"))
    _fail_if_damaged(report, source)


@commands.command(rich_help_panel=_PANEL)
def backup(
    target: _NewFolder, config: ConfigFile = None, data_dir: DataDir = None, as_json: Json = False
) -> None:
    """Copy a data folder as it is at one instant. Its broker may be running."""
    source = source_folder(config, data_dir)
    refuse_import_under_way(source)
    with closing(_new_disk(target, source)) as disk:
        report = perform("Copying", source, lambda maintenance: maintenance.backup(disk))
    show(report, as_json, f"{target} has a copy of")
    _fail_if_damaged(report, source)


@commands.command(rich_help_panel=_PANEL)
def repair(
    target: _NewFolder, config: ConfigFile = None, data_dir: DataDir = None, as_json: Json = False
) -> None:
    """Salvage a damaged data folder into a new one, and list what was lost."""
    source = source_folder(config, data_dir)
    with closing(_new_disk(target, source)) as disk:
        report = perform("Salvaging", source, lambda maintenance: maintenance.repair(disk))
    show(report, as_json, f"{target} is ready to serve, with")


def source_folder(config: Path | None, data_dir: Path | None) -> Path:
    from headrace.maintenance.new_folder import refuse_incomplete
    from headrace.server.config import load

    folder = load(config, {"data_dir": data_dir}).data_dir
    if not folder.is_dir():
        raise NotFound(f"there is no data folder at {folder}; name one with --data-dir")
    refuse_incomplete(folder)
    return folder


def _new_disk(folder: Path, source: Path) -> "Disk":
    from headrace.journal.disk import Disk
    from headrace.maintenance.new_folder import refuse_occupied

    refuse_occupied(folder)  # Before the long read.
    if folder.resolve().is_relative_to(source.resolve()):
        raise InvalidArgument(f"{folder} is inside the data folder; name one outside it")
    return Disk(folder)


def refuse_import_under_way(folder: Path) -> None:
    from headrace.protocols.compat.fsmq.pool_import import is_under_way

    if is_under_way(folder):
        raise InvalidArgument(f"{folder} is in the middle of an import from FSMQ; let it finish")


def perform(
    activity: str, folder: Path, operation: Callable[["Maintenance"], Awaitable["Report"]]
) -> "Report":
    import asyncio
    import secrets

    from headrace.broker.clock import system_clock
    from headrace.journal.disk import Disk
    from headrace.maintenance.verify_backup_repair import Maintenance
    from headrace.protocols.compat.fsmq.pool_import import FILE_NAME as LEDGER
    from headrace.server.config import KEYS_NAME
    from headrace.server.file_limit import allow_descriptors

    async def run() -> "Report":
        companions = [KEYS_NAME, LEDGER, f"{LEDGER}-journal"]
        return await operation(Maintenance(disk, system_clock, secrets.randbits(128), companions))

    with closing(Disk(folder)) as disk, output.progress(f"{activity} {folder}"):
        allow_descriptors(2 * len(disk.names()))
        return asyncio.run(run())


def show(report: "Report", as_json: bool, lead: str) -> None:
    if as_json:
        output.print_json(report)
        return
    for problem in report.damage:
        print(output.printable(f"Damage: {problem}"))
    if report.lost:
        rows = [
            (each.queue, each.count, each.first_id or "?", each.last_id or "?", each.cause)
            for each in report.lost
        ]
        output.print_table(["QUEUE", "LOST", "FIRST ID", "LAST ID", "CAUSE"], rows)
    for note in report.notes:
        print(output.printable(f"Note: {note}"))
    messages = plural(report.messages, "message")
    print(output.printable(f"{lead} {messages} in {plural(report.queues, 'queue')}."))


def _fail_if_damaged(report: "Report", folder: Path) -> None:
    if report.damage:
        raise Damaged(f"{folder} is damaged; `headrace repair` salvages it into a new folder")
